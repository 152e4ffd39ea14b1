# mypy: allow-untyped-defs
"""The sum or the mean of each sequence of a jagged batch."""

import torch
import triton
import triton.language as tl

CONFIGS = [
    {"tile": 2048, "columns": 32, "warps": 4},
    {"tile": 4096, "columns": 64, "warps": 8},
    {"tile": 8192, "columns": 32, "warps": 8},
    {"tile": 4096, "columns": 256, "warps": 4},
]


@triton.jit
def columns_of_sequence(offsets, m, COLUMNS: tl.constexpr):
    """This program's sequence, the place of its first element, its length, and the columns."""
    blocks = tl.cdiv(m, COLUMNS)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    j = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    return sequence, begin * m, (end - begin).to(tl.int32), j


@triton.jit
def rows_from(start, length, j, m, ROWS: tl.constexpr):
    """The places of a tile within its sequence, and its mask."""
    i = start + tl.arange(0, ROWS)[:, None]
    return i.to(tl.int64) * m + j[None, :], (i < length) & (j[None, :] < m)


@triton.jit
def _jagged_sum(
    values, offsets, out, m, MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    sequence, first, length, j = columns_of_sequence(offsets, m, COLUMNS)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, length, ROWS):
        at, mask = rows_from(start, length, j, m, ROWS)
        acc += tl.load(values + first + at, mask, 0.0)
    total = tl.sum(acc, 0)
    if MEAN:
        total /= tl.maximum(length, 1)
    tl.store(out + sequence * m + j, total, j < m)


def run(
    values: torch.Tensor, offsets: torch.Tensor, *, mean: bool, tile: int, columns: int, warps: int
) -> torch.Tensor:
    batch, m = len(offsets) - 1, values.size(1)
    out = values.new_empty(batch, m)
    columns = min(columns, triton.next_power_of_2(m))
    grid = (batch * triton.cdiv(m, columns),)
    _jagged_sum[grid](values, offsets, out, m, mean, tile // columns, columns, num_warps=warps)
    return out
