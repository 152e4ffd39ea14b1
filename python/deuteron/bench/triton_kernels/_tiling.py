# mypy: allow-untyped-defs
"""How the products cut their result into tiles, and K into splits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._launch import empty_for_tma, for_tma
from ._occupancy import multiprocessors

BAND = tl.constexpr(8)  # Rows of tiles that advance together, and so share their columns in L2.
FEW_ROWS = 64  # Up to here, a product takes as long as reading its right operand.
LONG_K = 2048  # Below this, the launch that sums the splits costs more than they save.
SHORTEST_SPLIT = 512
SUM_BLOCK = 512


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int
    resident: int = 1
    """How many programs are to share a multiprocessor."""
    persistent: bool = False
    """Whether a program goes on to further tiles."""

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}x{self.depth}"
        return f"{size}/s{self.stages}w{self.warps}r{self.resident}" + "p" * self.persistent

    def covering(self, m: int, n: int) -> int:
        """How many cover a result of that size."""
        return int(triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns))

    def programs(self, device: torch.device) -> int:
        """How many run at once."""
        return multiprocessors(device) * self.resident

    def keywords(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_stages": self.stages, "num_warps": self.warps}


def for_height(m: int, large: Tile, small: Tile) -> Tile:
    return small if m <= FEW_ROWS else large


def split_k(tile: Tile, m: int, n: int, k: int, device: torch.device) -> tuple[int, int]:
    """How many splits of K it takes to fill the GPU, and the steps in each."""
    wanted = min(tile.programs(device) // tile.covering(m, n), k // SHORTEST_SPLIT)
    all_steps = triton.cdiv(k, tile.depth)
    steps = triton.cdiv(all_steps, max(wanted, 1) if k >= LONG_K else 1)
    return triton.cdiv(all_steps, steps), steps


def describe(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(for_tma(matrix), [rows, columns])


def empty_result(
    like: torch.Tensor, dtype: torch.dtype, splits: int, m: int, n: int
) -> torch.Tensor:
    """The result itself, or a float32 matrix for each split."""
    if splits == 1:
        return empty_for_tma(like.new_empty(0, dtype=dtype), m, n)
    return empty_for_tma(like.new_empty(0, dtype=torch.float32), splits, m, n)


def describe_result(out: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(out, [1, rows, columns][-out.dim() :])


def finished(out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The contiguous result, from what `empty_result` gave."""
    out = out.contiguous()
    if out.dim() == 2:
        return out
    total = out.new_empty(out.shape[1:], dtype=dtype)
    size = total.numel()
    _sum_splits[(triton.cdiv(size, SUM_BLOCK),)](out, total, size, len(out), SUM_BLOCK)
    return total


@triton.jit
def _sum_splits(parts, out, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + i, i < size)
    tl.store(out + i, total, i < size)


@triton.jit
def origin(tile, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    band_tiles = BAND * tl.cdiv(n, COLUMNS)
    first_row = tile // band_tiles * BAND
    height = min(tl.cdiv(m, ROWS) - first_row, BAND)
    within = tile % band_tiles
    return (first_row + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def steps_of_split(split_steps, k, DEPTH: tl.constexpr):
    """The bounds of this program's loop over K. The grid's second axis counts the splits."""
    first = tl.program_id(1) * split_steps
    last = min(first + split_steps, tl.cdiv(k, DEPTH))
    tl.assume(first < last)  # If the loop may be empty, ptxas waits for each wgmma in turn.
    return first, last


@triton.jit
def halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def store_result(out, i, j, tile):
    """Through what `describe_result` gave."""
    if len(out.block_shape) == 3:
        out.store([tl.program_id(1), i, j], tile[None, :, :])
    else:
        out.store([i, j], tile.to(out.dtype))
