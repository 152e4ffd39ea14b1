# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from ._occupancy import sharing
from .jagged_sum import columns_of_sequence, rows_from

# `together` programs share a multiprocessor, so that some load while others store.
CONFIGS = [
    {"rows": 128, "columns": 16, "warps": 4, "together": 8},
    {"rows": 1024, "columns": 8, "warps": 8, "together": 4},
    {"rows": 1024, "columns": 16, "warps": 16, "together": 2},
    {"rows": 1024, "columns": 32, "warps": 16, "together": 1},
]
STEP = tl.constexpr(128)  # Rows at a time, of those that are read twice.


@triton.jit
def _include(top, total, tile):
    """Adds a tile to each column's maximum and sum of exp(x - maximum), and gives its terms."""
    new_top = tl.maximum(top, tl.max(tile, 0))
    weights = tl.exp(tile - new_top[None, :])
    return new_top, total * tl.exp(top - new_top) + tl.sum(weights, 0), weights


@triton.jit
def _jagged_softmax(
    values, offsets, out, m: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The first `ROWS` of a sequence are read once, and stay in registers.

    With an `m` that is not constant, their addresses would spill.
    """
    _, first, length, j = columns_of_sequence(offsets, m, COLUMNS)
    values += first
    out += first
    top = tl.full([COLUMNS], -3e38, tl.float32)  # Finite, for the columns that are masked.
    total = tl.zeros([COLUMNS], tl.float32)
    for start in range(ROWS, length, STEP):
        at, mask = rows_from(start, length, j, m, STEP)
        top, total, _weights = _include(top, total, tl.load(values + at, mask, float("-inf")))
    head, in_head = rows_from(0, length, j, m, ROWS)
    top, total, weights = _include(top, total, tl.load(values + head, in_head, float("-inf")))
    scale = 1 / total[None, :]
    tl.store(out + head, weights * scale, in_head)
    for start in range(ROWS, length, STEP):
        at, mask = rows_from(start, length, j, m, STEP)
        tl.store(out + at, tl.exp(tl.load(values + at, mask) - top[None, :]) * scale, mask)


def run(
    values: torch.Tensor,
    offsets: torch.Tensor,
    *,
    rows: int,
    columns: int,
    warps: int,
    together: int,
) -> torch.Tensor:
    m = values.size(1)
    out = torch.empty_like(values)
    grid = ((len(offsets) - 1) * triton.cdiv(m, columns),)
    _jagged_softmax[grid](values, offsets, out, m, rows, columns, **sharing(warps, together))
    return out
