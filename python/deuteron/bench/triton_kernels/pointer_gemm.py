# mypy: allow-untyped-defs
"""A GEMM as most Triton users write one: pointers that advance, and rows that wrap round."""

import torch
import triton
import triton.language as tl

CONFIGS = [
    {"rows": 128, "columns": 256, "stages": 3, "warps": 8},
    {"rows": 128, "columns": 256, "stages": 4, "warps": 8},
    {"rows": 128, "columns": 128, "stages": 4, "warps": 4},
    {"rows": 64, "columns": 64, "stages": 4, "warps": 4},
]
DEPTH = 64
BAND = 8  # Rows of tiles that advance together, and so share their columns of b in L2.


@triton.jit
def _gemm(
    a,
    b,
    out,
    m,
    n,
    k,
    a_row,
    a_column,
    b_row,
    b_column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    band_tiles = BAND * tl.cdiv(n, COLUMNS)
    first_row = tl.program_id(0) // band_tiles * BAND
    height = min(tl.cdiv(m, ROWS) - first_row, BAND)
    within = tl.program_id(0) % band_tiles
    i = (first_row + within % height) * ROWS + tl.arange(0, ROWS)
    j = within // height * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, DEPTH)
    left = a + (i % m)[:, None] * a_row + inner[None, :] * a_column
    right = b + inner[:, None] * b_row + (j % n)[None, :] * b_column
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        inside = inner < k - step * DEPTH
        acc = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), acc)
        left += DEPTH * a_column
        right += DEPTH * b_row
    tl.store(out + i[:, None] * n + j[None, :], acc, (i[:, None] < m) & (j[None, :] < n))


def run(
    a: torch.Tensor, b: torch.Tensor, *, rows: int, columns: int, stages: int, warps: int
) -> torch.Tensor:
    (m, k), n = a.shape, b.size(1)
    out = a.new_empty(m, n)
    _gemm[(triton.cdiv(m, rows) * triton.cdiv(n, columns),)](
        *(a, b, out, m, n, k, *a.stride(), *b.stride(), rows, columns, DEPTH, BAND),
        num_stages=stages,
        num_warps=warps,
    )
    return out
