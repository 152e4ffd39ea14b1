"""The Triton kernels that `torch.compile` writes for our operators run on our back ends."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget

import deuteron

FORMULAS = {
    "softmax": lambda x, w, labels: x.softmax(1),
    "rms_norm": lambda x, w, labels: x * (x * x).mean(1, keepdim=True).add(1e-6).rsqrt() * w,
    "layer_norm": lambda x, w, labels: F.layer_norm(x, w.shape, w, w.flip(0)),
    "cross_entropy": lambda x, w, labels: F.cross_entropy(x, labels),
    "embedding": lambda x, w, labels: F.embedding(labels, x),
    "geglu": lambda x, w, labels: F.gelu(x, approximate="tanh") * w,
}


@pytest.fixture
def launched(monkeypatch, backend, tmp_path):
    """Inductor writes Triton for any device, compiles none of it, and launches by `from_triton`."""
    names = []

    def run(self, *args, stream, **kwargs):
        config = self.configs[0]
        args, grid = self._interpret_args_grid(args, config)
        names.append(self.fn.__name__)
        deuteron.from_triton(self.fn)[grid](*args, **config.kwargs, debug=True)

    monkeypatch.setattr(CachingAutotuner, "precompile", lambda *args, **kwargs: None)
    monkeypatch.setattr(CachingAutotuner, "run", run)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    if backend.device == "cpu":
        driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
        monkeypatch.setattr(
            "torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None
        )
        monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    torch._dynamo.reset()
    with torch._inductor.config.patch(
        cpu_backend="triton", compile_threads=1, force_disable_caches=True
    ):
        yield names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["cpu", "cuda"][: 1 + torch.cuda.is_available()], indirect=True)
@pytest.mark.parametrize("columns", [100, 20000])
@pytest.mark.parametrize("name", FORMULAS)
def test_generated_kernels(name, columns, randn, launched):
    x, w = randn(24, columns), randn(columns)
    labels = torch.arange(24, device=x.device) * 7 % 24
    compiled = torch.compile(FORMULAS[name], dynamic=False, fullgraph=True)
    assert_close(compiled(x, w, labels), FORMULAS[name](x, w, labels), atol=1e-5, rtol=1e-4)
    assert launched
