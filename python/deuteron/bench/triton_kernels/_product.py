# mypy: allow-untyped-defs
"""The product of two dense matrices, with the scales and addends that the operators bring."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._tiling import (
    Tile,
    describe,
    describe_result,
    empty_result,
    finished,
    halves,
    origin,
    split_k,
    steps_of_split,
    store_result,
)

SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def _load(matrix, row, column, TRANSPOSED: tl.constexpr):
    return matrix.load([column, row]).T if TRANSPOSED else matrix.load([row, column])


@triton.jit
def _accumulate(
    a,
    b,
    a_scale,
    b_scale,
    i,
    j,
    k,
    first_step,
    last_step,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    SCALING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(first_step, last_step):
        left = _load(a, i, step * DEPTH, A_TRANSPOSED).to(b.dtype)
        right = _load(b, step * DEPTH, j, B_TRANSPOSED)
        if SCALING == "block":
            tl.static_assert(max(ROWS, COLUMNS) <= SCALE_BLOCK and DEPTH == SCALE_BLOCK)
            blocks = tl.cdiv(k, SCALE_BLOCK)
            left_scale = tl.load(a_scale + i // SCALE_BLOCK * blocks + step)
            right_scale = tl.load(b_scale + j // SCALE_BLOCK * blocks + step)
            acc += tl.dot(left, right) * (left_scale * right_scale)
        else:
            acc = tl.dot(left, right, acc)
    return acc


@triton.jit
def _finish(acc, out, a_scale, b_scale, bias, addend, i, j, m, n, SCALING: tl.constexpr):
    rows, columns = i + tl.arange(0, acc.shape[0]), j + tl.arange(0, acc.shape[1])
    if SCALING == "tensor":
        acc *= tl.load(a_scale) * tl.load(b_scale)
    if SCALING == "row":
        acc *= tl.load(a_scale + rows, rows < m)[:, None]
        acc *= tl.load(b_scale + columns, columns < n)[None, :]
    if bias is not None:
        is_first_split = tl.program_id(1) == 0
        acc += tl.load(bias + columns, (columns < n) & is_first_split, 0.0)[None, :]
    WIDTH: tl.constexpr = out.block_shape[-1]
    parts = (acc,) if acc.shape[1] == WIDTH else halves(acc)
    for index in tl.static_range(len(parts)):
        part = parts[index]
        if addend is not None:
            part += addend.load([i, j + index * WIDTH])
        store_result(out, i, j + index * WIDTH, part)


@triton.jit(do_not_specialize=["m", "split_steps"])
def _product(
    a,
    b,
    out,
    a_scale,
    b_scale,
    bias,
    addend,
    m,
    n,
    k,
    split_steps,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    SCALING: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Persistent if there is a number of `PROGRAMS`; else each has one split of one tile."""
    if PROGRAMS is None:
        i, j = origin(tl.program_id(0), m, n, ROWS, COLUMNS)
        first, last = steps_of_split(split_steps, k, DEPTH)
        acc = _accumulate(
            *(a, b, a_scale, b_scale, i, j, k, first, last),
            *(A_TRANSPOSED, B_TRANSPOSED, SCALING, ROWS, COLUMNS, DEPTH),
        )
        _finish(acc, out, a_scale, b_scale, bias, addend, i, j, m, n, SCALING)
    else:
        tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
        # A counter of its own frees the stores from the loads, which the pipeliner moves ahead.
        stored_tile = tl.program_id(0) - PROGRAMS
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            i, j = origin(tile, m, n, ROWS, COLUMNS)
            acc = _accumulate(
                *(a, b, a_scale, b_scale, i, j, k, 0, tl.cdiv(k, DEPTH)),
                *(A_TRANSPOSED, B_TRANSPOSED, SCALING, ROWS, COLUMNS, DEPTH),
            )
            stored_tile += PROGRAMS
            i, j = origin(stored_tile, m, n, ROWS, COLUMNS)
            _finish(acc, out, a_scale, b_scale, bias, addend, i, j, m, n, SCALING)


def _operand(matrix: torch.Tensor, rows: int, columns: int) -> tuple[TensorDescriptor, bool]:
    if matrix.stride(1) == 1:
        return describe(matrix, rows, columns), False
    return describe(matrix.T, columns, rows), True


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    tile: Tile,
    dtype: torch.dtype | None = None,
    *,
    scaling: str | None = None,
    scales: tuple[torch.Tensor, torch.Tensor] | tuple[None, None] = (None, None),
    bias: torch.Tensor | None = None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a` [M, K], cast to the dtype of `b` [K, N], times `b`; plus `bias` [N] and `addend` [M, N].

    The `scales` of `a` and `b.T` have one number for each "tensor", "row" or "block".
    """
    (m, k), n, dtype = a.shape, b.size(1), dtype or b.dtype
    splits, steps = split_k(tile, m, n, k, a.device)
    if addend is not None:  # Every split would add it.
        splits, steps = 1, triton.cdiv(k, tile.depth)
    out = empty_result(a, dtype, splits, m, n)
    left, a_transposed = _operand(a, tile.rows, tile.depth)
    right, b_transposed = _operand(b, tile.depth, tile.columns)
    tiles, programs = tile.covering(m, n), tile.programs(a.device)
    persists = tile.persistent and tiles > programs
    # A persistent program cannot store from its stages. By halves, there is room for one more.
    stored = tile.rows, tile.columns // 2 if persists else tile.columns
    _product[(programs if persists else tiles, splits)](
        *(left, right, describe_result(out, *stored), *scales, bias),
        None if addend is None else describe(addend, *stored),
        *(m, n, k, steps, a_transposed, b_transposed, scaling, programs if persists else None),
        **tile.keywords(),
    )
    return finished(out, dtype)
