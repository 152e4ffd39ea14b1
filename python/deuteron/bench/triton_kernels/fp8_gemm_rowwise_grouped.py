# mypy: allow-untyped-defs
"""Each group starts a new row of tiles, and the programs find the groups from the counts."""

import torch
import triton
import triton.language as tl

from ._tiling import Tile, describe, origin

CONFIGS = [
    {"tile": Tile(128, 256, 128, stages=3, warps=8)},
    {"tile": Tile(128, 256, 128, stages=4, warps=8)},
    {"tile": Tile(128, 128, 128, stages=3, warps=4, resident=2)},
    {"tile": Tile(64, 128, 128, stages=4, warps=4, resident=2)},
]


@triton.jit
def _locate(tile, counts, padded_m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile's group, its first row and column, and the row at which the group ends."""
    i, j = origin(tile, padded_m, n, ROWS, COLUMNS)
    group, padding, end, padded_end = 0, 0, counts[0], tl.cdiv(counts[0], ROWS) * ROWS
    for later in tl.static_range(1, len(counts)):
        is_reached = i >= padded_end
        group = tl.where(is_reached, later, group)
        padding = tl.where(is_reached, padded_end - end, padding)
        end += tl.where(is_reached, counts[later], 0)
        padded_end += tl.cdiv(counts[later], ROWS) * ROWS
    return group, i - padding, j, end


@triton.jit
def _grouped(
    a,
    b,
    out,
    m_sizes,
    a_scale,
    b_scale,
    n,
    k,
    GROUPS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    counts, padded_m = (), 0
    for index in tl.static_range(GROUPS):
        counts += (tl.load(m_sizes + index),)  # type: ignore[assignment]
        padded_m += tl.cdiv(counts[index], ROWS) * ROWS
    tiles = padded_m // ROWS * tl.cdiv(n, COLUMNS)
    stored_tile = tl.program_id(0) - PROGRAMS  # As in `_product`.
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        group, i, j, end = _locate(tile, counts, padded_m, n, ROWS, COLUMNS)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            acc = tl.dot(a.load([i, step * DEPTH]), b.load([group * n + j, step * DEPTH]).T, acc)
        stored_tile += PROGRAMS
        group, i, j, end = _locate(stored_tile, counts, padded_m, n, ROWS, COLUMNS)
        rows, columns = i + tl.arange(0, ROWS), j + tl.arange(0, COLUMNS)
        acc *= tl.load(a_scale + rows, rows < end)[:, None]
        acc *= tl.load(b_scale + group * n + columns, columns < n)[None, :]
        # A descriptor would write on into the next group's rows.
        inside = (rows < end)[:, None] & (columns < n)[None, :]
        tl.store(out + rows[:, None].to(tl.int64) * n + columns[None, :], acc, inside)


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    m_sizes: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    *,
    tile: Tile,
) -> torch.Tensor:
    (m, k), groups = a.shape, len(m_sizes)
    n, programs = len(b) // groups, tile.programs(a.device)
    out = a.new_empty(m, n, dtype=torch.bfloat16)
    most_tiles = tile.covering(m + (groups - 1) * (tile.rows - 1), n)
    _grouped[(min(most_tiles, programs),)](
        *(describe(a, tile.rows, tile.depth), describe(b, tile.columns, tile.depth), out),
        *(m_sizes, a_scale, b_scale, n, k, groups, programs),
        **tile.keywords(),
    )
    return out
