# mypy: allow-untyped-defs
"""One kernel produces and quantises the rows, and a second multiplies them."""

import torch
import triton
import triton.language as tl

from . import fp8_gemm_rowwise
from ._launch import whole_row
from ._tiling import FEW_ROWS, Tile

CONFIGS = fp8_gemm_rowwise.CONFIGS
EPS = tl.constexpr(1e-5)
FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _quantise(x1, x2, hq, h_scale, k, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    j = tl.arange(0, BLOCK)
    x = tl.load(x1 + row * k + j, j < k, 0.0).to(tl.float32)
    if GATED:
        h = x * tl.sigmoid(x) * tl.load(x2 + row * k + j, j < k, 0.0)
    else:
        h = x * tl.load(x2 + j, j < k, 0.0) * tl.rsqrt(tl.sum(x * x) / k + EPS)
    largest = tl.maximum(tl.max(tl.abs(h)), 1e-12)
    tl.store(hq + row * k + j, (h * (FP8_MAX / largest)).to(tl.float8e4nv), j < k)
    tl.store(h_scale + row, largest / FP8_MAX)


def run(
    x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor, **tiles: Tile
) -> torch.Tensor:
    m, k = x1.shape
    hq, h_scale = wq.new_empty(m, k), w_scale.new_empty(m)
    per_thread = 16 if m <= FEW_ROWS else 32
    _quantise[(m,)](x1, x2, hq, h_scale, k, x2.dim() == 2, **whole_row(k, per_thread))
    return fp8_gemm_rowwise.run(hq, wq, h_scale, w_scale, None, **tiles)
