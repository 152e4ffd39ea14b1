# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from ._launch import ROW_CONFIGS, whole_row

CONFIGS = ROW_CONFIGS


@triton.jit
def _rms_norm(x, weight, out, n, eps, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    i = tl.arange(0, BLOCK)
    values = tl.load(x + first + i, i < n, 0.0).to(tl.float32)
    normalized = values * tl.rsqrt(tl.sum(values * values) / n + eps)
    tl.store(out + first + i, normalized.to(x.dtype.element_ty) * tl.load(weight + i, i < n), i < n)


def run(x: torch.Tensor, weight: torch.Tensor, eps: float, *, per_thread: int) -> torch.Tensor:
    m, n = x.shape
    out = torch.empty_like(x)
    _rms_norm[(m,)](x, weight, out, n, eps, **whole_row(n, per_thread))
    return out
