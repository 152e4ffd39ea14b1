"""Random kernels with wide tiles give the interpreter's values under random schedules.

DEUTERON_TEST_CARRIES and DEUTERON_TEST_PRODUCTS set how many there are of each kind, and
DEUTERON_TEST_SEED the first one's seed.
"""

import os
import random
import runpy

import pytest
from torch.testing import assert_close

import deuteron

from .carrying_kernels import CarryingKernel
from .product_kernels import ProductKernel

COMPILED = ["cpu", "emulator", *["cuda"] * (os.environ.get("DEUTERON_TEST_DEVICE") == "cuda")]

CARRY_BLOCKS = {"r": [1, 1, 2, 4], "k": [1, 16, 64, 128, 256, 512]}
CARRY_HINTS = {
    "threads": [32, 64, 128, 256],
    "cluster": [1, 2, 4],
    "prefetch": [0, 1, 2],
    "single_trip": [0, 1],
    "tensor_cores": [1],
    "transposed": [0, 1],
    "wgmma": [0, 1],
}

PRODUCT_BLOCKS = {"h": [1], "i": [16, 64, 128, 192], "j": [16, 48, 64, 128], "k": [16, 32, 64]}
SWITCHES = ["transposed", "persistent", "producers", "multicast", "overlap"]
PRODUCT_HINTS = {
    **{name: [0, 1] for name in SWITCHES},
    "threads": [128, 256, 384],
    "cluster": [1, 2],
    "max_stages": [1, 2],
    "wgmma": [0, 1, 1],
    "tma": [0, 1, 1],
}


def seeds(variable, count):
    first = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
    return range(first, first + int(os.environ.get(variable, count)))


def random_config(chance, generated, blocks, hints, share, **fixed):
    """It has about `share` of the hints."""
    return deuteron.Config(
        block_sizes=[chance.choice(blocks[axis]) for axis in generated.block_axes],
        **{name: chance.choice(it) for name, it in hints.items() if chance.random() < share},
        **fixed,
    )


@pytest.fixture
def check(backend, tmp_path, monkeypatch):
    def compare(generated, **settings):
        print(generated.source, generated.sizes, settings)
        path = tmp_path / "generated.py"
        path.write_text(generated.source)
        function = runpy.run_path(str(path))["kernel"]
        found = deuteron.kernel(function, **settings)(*generated.arguments(backend.device))
        monkeypatch.setenv("DEUTERON_INTERPRET", "1")
        expected = deuteron.kernel(function, **settings)(*generated.arguments("cpu"))
        assert_close(found, expected, rtol=0, atol=0, check_device=False)

    return compare


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_CARRIES", 24))
def test_loops_that_carry_scalars_and_tiles(seed, check):
    generated, chance = CarryingKernel(seed), random.Random(seed)
    config = random_config(chance, generated, CARRY_BLOCKS, CARRY_HINTS, 0.7)
    check(generated, config=config, static_shapes=chance.random() < 0.8)


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_PRODUCTS", 16))
def test_steps_on_the_results_of_dots(seed, check, all_but_two_sms):
    generated, chance = ProductKernel(seed), random.Random(seed)
    config = random_config(chance, generated, PRODUCT_BLOCKS, PRODUCT_HINTS, 0.5, tensor_cores=1)
    check(generated, config=config, persistent_reserved_sms=chance.choice([0, all_but_two_sms]))
