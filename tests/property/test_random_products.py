"""Reductions, scans and masks on the results of dots give the interpreter's values.

DEUTERON_TEST_PRODUCTS sets how many kernels there are, and DEUTERON_TEST_SEED the first one's seed.
"""

import os
import random
import runpy

import pytest
from torch.testing import assert_close

import deuteron

from .product_kernels import ProductKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_PRODUCTS", "16"))

BLOCK_SIZES = {"h": [1], "i": [16, 64, 128, 192], "j": [16, 48, 64, 128], "k": [16, 32, 64]}
SWITCHES = ["transposed", "persistent", "producers", "multicast", "overlap"]
HINTS = {
    **{name: [0, 1] for name in SWITCHES},
    "threads": [128, 256, 384],
    "cluster": [1, 2],
    "max_stages": [1, 2],
    "wgmma": [0, 1, 1],
    "tma": [0, 1, 1],
}


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_random_products(seed, backend, all_but_two_sms, tmp_path, monkeypatch):
    generated = ProductKernel(seed)
    path = tmp_path / "generated.py"
    path.write_text(generated.source)
    chance = random.Random(seed)
    config = deuteron.Config(
        block_sizes=[chance.choice(BLOCK_SIZES[axis]) for axis in generated.block_axes],
        tensor_cores=1,
        **{name: chance.choice(values) for name, values in HINTS.items() if chance.random() < 0.5},
    )
    settings = {"config": config, "persistent_reserved_sms": chance.choice([0, all_but_two_sms])}
    print(generated.source, generated.dtype, settings)
    function = runpy.run_path(str(path))["kernel"]
    found = deuteron.kernel(function, **settings)(*generated.arguments(backend.device))
    monkeypatch.setenv("DEUTERON_INTERPRET", "1")
    expected = deuteron.kernel(function, **settings)(*generated.arguments("cpu"))
    assert_close(found, expected, rtol=0, atol=0, check_device=False)
