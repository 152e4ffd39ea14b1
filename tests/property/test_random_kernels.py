"""Random kernels agree with PyTorch on every back end.

DEUTERON_TEST_KERNELS sets how many there are, and DEUTERON_TEST_SEED the first one's seed.
"""

import os
import random
import runpy

import pytest
import torch

from .random_kernels import RandomKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_KERNELS", "20"))


SEEDS = range(FIRST_SEED, FIRST_SEED + COUNT)
HINTS = {
    "threads": [32, 64, 128, 256, 384],
    "cluster": [1, 2],
    "tensor_cores": [1],
    "max_stages": [1, 2, 3],
    "overlap": [0, 1, 1],
    "persistent": [0, 1],
}


def check(seed, backend, tmp_path, hints):
    generated = RandomKernel(seed, hints)
    print(generated.source)
    path = tmp_path / "generated.py"
    path.write_text(generated.source)
    functions = runpy.run_path(str(path))

    expected = functions["reference"](*generated.arguments("cpu"))
    found = functions["kernel"](*generated.arguments(backend.device))

    assert found
    for ours, theirs, tolerance in zip(found, expected, generated.tolerances, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernel_agrees_with_pytorch(seed, backend, tmp_path):
    check(seed, backend, tmp_path, {})


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernel_agrees_under_a_random_cuda_schedule(seed, backend, tmp_path):
    chance = random.Random(seed)
    check(seed, backend, tmp_path, {name: chance.choice(values) for name, values in HINTS.items()})
