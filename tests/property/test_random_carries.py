"""Loops that carry scalars and tiles give the interpreter's values under any schedule.

DEUTERON_TEST_CARRIES sets how many kernels there are, and DEUTERON_TEST_SEED the first one's seed.
"""

import os
import random
import runpy

import pytest
from torch.testing import assert_close

import deuteron

from .carrying_kernels import CarryingKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_CARRIES", "24"))

BLOCK_SIZES = {"r": [1, 1, 2, 4], "k": [1, 16, 64, 128, 256, 512]}
HINTS = {
    "threads": [32, 64, 128, 256],
    "cluster": [1, 2, 4],
    "prefetch": [0, 1, 2],
    "single_trip": [0, 1],
    "tensor_cores": [1],
    "transposed": [0, 1],
    "wgmma": [0, 1],
}


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_random_carries(seed, backend, tmp_path, monkeypatch):
    generated = CarryingKernel(seed)
    path = tmp_path / "generated.py"
    path.write_text(generated.source)
    chance = random.Random(seed)
    config = deuteron.Config(
        block_sizes=[chance.choice(BLOCK_SIZES[axis]) for axis in generated.block_axes],
        **{name: chance.choice(values) for name, values in HINTS.items() if chance.random() < 0.7},
    )
    settings = {"config": config, "static_shapes": chance.random() < 0.8}
    print(generated.source, generated.sizes, settings)
    function = runpy.run_path(str(path))["kernel"]
    found = deuteron.kernel(function, **settings)(*generated.arguments(backend.device))
    monkeypatch.setenv("DEUTERON_INTERPRET", "1")
    expected = deuteron.kernel(function, **settings)(*generated.arguments("cpu"))
    assert_close(found, expected, rtol=0, atol=0, check_device=False)
