# mypy: allow-untyped-defs
"""The product of bfloat16 rows with integer weights of 2, 4 or 16 bits."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._launch import empty_for_tma
from ._product import product
from ._tiling import (
    FEW_ROWS,
    Tile,
    describe,
    describe_result,
    empty_result,
    finished,
    origin,
    split_k,
    steps_of_split,
    store_result,
)

GROUP = tl.constexpr(128)  # Along K, of the weights that share a scale and a zero.
SHORTEST_TILE = 16
EXPANDED = tl.constexpr(128)  # The side of the square of weights that one program writes out.


@triton.jit
def _pairs(codes, BITS: tl.constexpr):
    """From [N, K / 2] unsigned bytes, whose low bits hold two weights, to bfloat16 [N, K].

    A small integer in the mantissa of 128.0 is added to it, which saves the slow conversion.
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    # Flipping the sign bit of a nibble makes it an excess code, as those of 2 bits already are.
    BASE: tl.constexpr = 0x4300 | (MIDDLE if BITS == 4 else 0)
    both = (codes * (1 + (1 << (16 - BITS))) & MASK * 0x10001) ^ BASE * 0x10001
    joined = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    biased = joined.reshape(codes.shape[0], 2 * codes.shape[1]).to(tl.bfloat16, bitcast=True)
    return biased - (128 + MIDDLE)


@triton.jit
def _rounded(integers):
    """From int16 to bfloat16 in the same way, through the mantissa of a float32."""
    biased = (integers.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)
    return (biased - 1.5 * 2**23).to(tl.bfloat16)


@triton.jit
def _of_group(table, group, j):
    # With `.T`, Triton sends the weights through shared memory once more.
    return table.load([group, j]).reshape(table.block_shape[1])[:, None]


@triton.jit
def _weights(w, scales, zeros, j, step, BITS: tl.constexpr):
    """The bfloat16 tile of the transposed weights, [N, K], from row `j`, for a step along K."""
    if BITS == 16:
        tile = _rounded(w.load([step * w.block_shape[0], j]).T)
    elif BITS == 4:
        tile = _pairs(w.load([step * w.block_shape[0], j]).T.to(tl.int32) & 0xFF, BITS)
    else:
        packed = w.load([j, step * w.block_shape[1]]).to(tl.int32) & 0xFF
        nibbles = packed[:, :, None] >> (4 * tl.arange(0, 2))[None, None, :]
        tile = _pairs(nibbles.reshape(packed.shape[0], 2 * packed.shape[1]), BITS)
    group = step * tile.shape[1] // GROUP
    if zeros is not None:
        tile = tl.fma(tile, _of_group(scales, group, j), _of_group(zeros, group, j))
    elif scales is not None:
        tile *= _of_group(scales, group, j)
    return tile


@triton.jit(do_not_specialize=["m", "split_steps"])
def _fused(
    x,
    w,
    scales,
    zeros,
    out,
    m,
    n,
    k,
    split_steps,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Sums the transposed product: wgmma takes only its left operand from registers."""
    i, j = origin(tl.program_id(0), m, n, ROWS, COLUMNS)
    first, last = steps_of_split(split_steps, k, DEPTH)
    acc = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(first, last):
        weights = _weights(w, scales, zeros, j, step, BITS)
        acc = tl.dot(weights, x.load([i, step * DEPTH]).T, acc)
    store_result(out, i, j, acc.T)


@triton.jit
def _expand(w, scales, zeros, out, BITS: tl.constexpr):
    """Keeps the order of the axes that `w` has."""
    j, start = tl.program_id(0) * EXPANDED, tl.program_id(1) * EXPANDED
    weights = _weights(w, scales, zeros, j, tl.program_id(1), BITS)
    if BITS == 2:
        out.store([j, start], weights)
    else:
        out.store([start, j], weights.T)


def _described(
    w: torch.Tensor, tables: tuple[torch.Tensor, ...], bits: int, columns: int, depth: int
) -> list[TensorDescriptor | None]:
    """The weights, the scales and the zeros."""
    depth = depth * bits // (8 * w.itemsize)
    codes = describe(w, columns, depth) if bits == 2 else describe(w, depth, columns)
    return [codes, *(describe(table, 1, columns) for table in tables), None, None][:3]


def _expanded(
    x: torch.Tensor, w: torch.Tensor, tables: tuple[torch.Tensor, ...], bits: int, n: int
) -> torch.Tensor:
    k, side = x.size(1), EXPANDED.value
    out = empty_for_tma(x, n, k) if bits == 2 else empty_for_tma(x, k, n)
    _expand[(triton.cdiv(n, side), triton.cdiv(k, side))](
        *_described(w, tables, bits, side, side), describe(out, side, side), bits, num_warps=8
    )
    return out.T if bits == 2 else out


def packed_product(
    x: torch.Tensor,
    w: torch.Tensor,
    *tables: torch.Tensor,
    bits: int,
    large: Tile,
    small: Tile,
    expand: bool,
) -> torch.Tensor:
    """`w` is [N, K / 4] for 2 bits, [K / 2, N] for 4 and [K, N] for 16. `tables`: scales, zeros.

    With `expand`, many rows are multiplied by weights that a first kernel writes out in bfloat16.
    """
    (m, k), n = x.shape, w.size(0 if bits == 2 else 1)
    if m <= FEW_ROWS:
        tile = small._replace(rows=max(triton.next_power_of_2(m), SHORTEST_TILE))
    elif expand:
        return product(x, _expanded(x, w, tables, bits, n), large)
    else:
        tile = large
    if tables:
        tile = tile._replace(depth=min(tile.depth, GROUP.value))
    splits, steps = split_k(tile, m, n, k, x.device)
    out = empty_result(x, x.dtype, splits, m, n)
    _fused[(tile.covering(m, n), splits)](
        describe(x, tile.rows, tile.depth),
        *_described(w, tables, bits, tile.columns, tile.depth),
        *(describe_result(out, tile.rows, tile.columns), m, n, k, steps, bits),
        **tile.keywords(),
    )
    return finished(out, x.dtype)
