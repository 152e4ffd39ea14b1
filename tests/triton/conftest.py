import pytest
from triton.runtime import KernelInterface

import deuteron


@pytest.fixture
def routed(monkeypatch):
    """Sends every `kernel[grid](...)` through `from_triton`, and lists the kernels' names."""
    launched = []

    def launcher(kernel, grid):
        launched.append(getattr(kernel, "base_fn", kernel).__name__)
        return deuteron.from_triton(kernel)[grid]

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    return launched
