# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from ._launch import ROW_CONFIGS, whole_row

CONFIGS = ROW_CONFIGS


@triton.jit
def _layer_norm(x, weight, bias, out, n, eps, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    i = tl.arange(0, BLOCK)
    values = tl.load(x + first + i, i < n, 0.0).to(tl.float32)
    centered = tl.where(i < n, values - tl.sum(values) / n, 0.0)
    normalized = centered * tl.rsqrt(tl.sum(centered * centered) / n + eps)
    result = normalized * tl.load(weight + i, i < n) + tl.load(bias + i, i < n)
    tl.store(out + first + i, result, i < n)


def run(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float, *, per_thread: int
) -> torch.Tensor:
    m, n = x.shape
    out = torch.empty_like(x)
    _layer_norm[(m,)](x, weight, bias, out, n, eps, **whole_row(n, per_thread))
    return out
