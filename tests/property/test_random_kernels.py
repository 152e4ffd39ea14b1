"""Random kernels agree with PyTorch on every back end.

DEUTERON_TEST_KERNELS sets how many there are, and DEUTERON_TEST_SEED the first one's seed.
"""

import os
import runpy

import pytest
import torch

from .random_kernels import RandomKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_KERNELS", "20"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_random_kernel_agrees_with_pytorch(seed, backend, tmp_path):
    generated = RandomKernel(seed)
    print(generated.source)
    path = tmp_path / "generated.py"
    path.write_text(generated.source)
    functions = runpy.run_path(str(path))

    expected = functions["reference"](*generated.arguments("cpu"))
    found = functions["kernel"](*generated.arguments(backend.device))

    assert found
    for ours, theirs, tolerance in zip(found, expected, generated.tolerances, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=tolerance)
