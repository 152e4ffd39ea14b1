# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from . import _norm_backward
from ._launch import ROW_CONFIGS, whole_row
from ._pullback import Pullback

CONFIGS = ROW_CONFIGS
BACKWARD_CONFIGS = _norm_backward.CONFIGS


@triton.jit
def _layer_norm(
    x, weight, bias, out, means, scales, m, n, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    mask = (row < m) & (i < n)
    values = tl.load(x + row * n + i, mask, 0.0).to(tl.float32)
    mean = tl.sum(values, 1, keep_dims=True) / n
    centered = tl.where(i < n, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / n + eps)
    result = centered * scale * tl.load(weight + i, i < n) + tl.load(bias + i, i < n)
    tl.store(out + row * n + i, result, mask)
    if scales is not None:
        tl.store(means + row, mean, row < m)
        tl.store(scales + row, scale, row < m)


def run(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    means: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    *,
    per_thread: int,
    rows: int = 1,
) -> torch.Tensor:
    """Saves each row's mean and factor in `means` and `scales`, if those are given."""
    m, n = x.shape
    out = torch.empty_like(x)
    _layer_norm[(triton.cdiv(m, rows),)](
        x, weight, bias, out, means, scales, m, n, eps, rows, **whole_row(n, per_thread)
    )
    return out


def with_pullback(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    *,
    per_thread: int,
    **config: int,
) -> Pullback:
    means, scales = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
    run(x, weight, bias, eps, means, scales, per_thread=per_thread)
    return lambda g: _norm_backward.gradients(g, x, weight, means, scales, **config)
