# mypy: allow-untyped-defs
"""The matrices are arguments of the one launch, so that no table of them goes to the GPU first.

They are pointers, since Triton 3.6 cannot launch with a tuple of descriptors.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ._tiling import Tile, origin

CONFIGS = [
    {"tile": Tile(128, 256, 64, stages=4, warps=8)},
    {"tile": Tile(128, 128, 64, stages=3, warps=4)},
    {"tile": Tile(64, 128, 64, stages=6, warps=4)},
    {"tile": Tile(64, 32, 128, stages=3, warps=4)},
]


@triton.jit
def _multiply(a, b, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    top, left = origin(tl.program_id(0), m, n, ROWS, COLUMNS)
    i, j = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        inner = step * DEPTH + tl.arange(0, DEPTH)
        x = tl.load(a + i * k + inner[None, :], (i < m) & (inner[None, :] < k), 0.0)
        w = tl.load(b + inner[:, None] * n + j, (inner[:, None] < k) & (j < n), 0.0)
        acc = tl.dot(x, w, acc)
    tl.store(out + i * n + j, acc, (i < m) & (j < n))


@triton.jit
def _grouped(
    a, b, out, heights, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    for group in tl.static_range(len(a)):
        tiles = tl.cdiv(heights[group], ROWS) * tl.cdiv(n, COLUMNS)
        if (tl.program_id(1) == group) & (tl.program_id(0) < tiles):
            _multiply(a[group], b[group], out[group], heights[group], n, k, ROWS, COLUMNS, DEPTH)


def run(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], *, tile: Tile) -> list[torch.Tensor]:
    (k, n), heights = b[0].shape, tuple(map(len, a))
    out = [left.new_empty(len(left), n) for left in a]
    _grouped[(tile.covering(max(heights), n), len(a))](
        tuple(a), tuple(b), tuple(out), heights, n, k, **tile.keywords()
    )
    return out
