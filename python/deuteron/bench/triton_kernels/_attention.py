# mypy: allow-untyped-defs
"""The forward kernel that the softmax attentions share, and the steps of which it is made.

A mask gives each query one run of keys, by two jit functions of (query index, parameter):
`first_key` and `last_key`. Neither may fall as the index grows, so the first and last queries of a
tile tell which tiles of keys are empty, and which need no mask.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._launch import empty_for_tma, for_tma

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def diagonal(i, parameter):
    return i


@triton.jit
def prefix_or_diagonal(i, last_of_prefix):
    return tl.maximum(i, last_of_prefix)


@triton.jit
def tanh(x, APPROXIMATE: tl.constexpr):
    """With APPROXIMATE it is one instruction, which only a GPU has."""
    if APPROXIMATE:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = 2 * tl.sigmoid(2 * x) - 1
    return y


@triton.jit
def load_tile(tensor, head, row, column=0):
    return tensor.load([head, row, column]).reshape(tensor.block_shape[1], tensor.block_shape[2])


@triton.jit
def store_tile(tensor, head, row, tile):
    tensor.store([head, row, 0], tile.to(tensor.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def empty_state(ROWS: tl.constexpr, D: tl.constexpr):
    """The weighted values, top score and total weight of queries that have seen no key."""
    top = tl.full([ROWS], -1e30, tl.float32)  # Finite, as a whole tile may be hidden from a query.
    return tl.zeros([ROWS, D], tl.float32), top, tl.zeros([ROWS], tl.float32)


@triton.jit
def weigh(scores, scale, acc, top, total):
    """A step of the online softmax in base 2: the weights, and the state to add their values to."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    alpha = tl.exp2(top - new_top)
    total = total * alpha + tl.sum(weights, 1)
    return weights, acc * alpha[:, None], new_top, total


@triton.jit
def _fold(state, queries, k, v, start, span, scale, SCORE, V_TRANSPOSED, MASKED):
    """Adds a tile of keys. With MASKED, a query sees only its span, which may have no lower end."""
    query, head, heads, rows = queries
    columns = start + tl.arange(0, k.block_shape[1])
    scores = tl.dot(query, load_tile(k, head, start).T)
    factor = scale * LOG2_E
    if SCORE is not None:
        i, j = rows.to(tl.float32)[:, None], columns.to(tl.float32)[None, :]
        scores, factor = SCORE(scores * scale, head % heads, heads, i, j), LOG2_E
    if MASKED:
        visible = columns[None, :] <= span[-1][:, None]
        if len(span) == 2:
            visible &= columns[None, :] >= span[0][:, None]
        scores = tl.where(visible, scores, float("-inf"))
    weights, acc, top, total = weigh(scores, factor, *state)
    values = load_tile(v, head, 0, start).T if V_TRANSPOSED else load_tile(v, head, start)
    return tl.dot(weights.to(values.dtype), values, acc), top, total


@triton.jit
def _attention(
    q,
    k,
    v,
    out,
    log_totals,
    heads,
    length,
    scale,
    parameter,
    FIRST_KEY: tl.constexpr,
    LAST_KEY: tl.constexpr,
    SCORE: tl.constexpr,
    V_TRANSPOSED: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
):
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    head = tl.program_id(1)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # The longest causal rows first.
    rows = first + tl.arange(0, ROWS)
    query = load_tile(q, head, first)
    if IN_REGISTERS:
        query += 0.0  # Triton leaves a loaded operand in shared memory, but not a computed one.
    queries = query, head, heads, rows

    # Some query sees each tile in [begin, end), and all see the whole of [clear, clear_end).
    if LAST_KEY is None:
        last_keys = tl.full([ROWS], length - 1, tl.int32)
        clear_end, end = length // KEYS * KEYS, length
    else:
        last_keys = tl.minimum(LAST_KEY(rows, parameter), length - 1)
        clear_end = min(LAST_KEY(first, parameter) + 1, length) // KEYS * KEYS
        end = min(LAST_KEY(first + ROWS - 1, parameter) + 1, length)
    if FIRST_KEY is None:
        begin, clear = 0, 0
    else:
        first_keys = FIRST_KEY(tl.minimum(rows, length - 1), parameter)
        begin = FIRST_KEY(first, parameter) // KEYS * KEYS
        clear = tl.cdiv(FIRST_KEY(min(first + ROWS, length) - 1, parameter), KEYS) * KEYS
        clear_end = max(clear, clear_end)
    span = (last_keys,) if FIRST_KEY is None else (first_keys, last_keys)

    state = empty_state(ROWS, q.block_shape[2])
    for start in range(clear, clear_end, KEYS):
        state = _fold(state, queries, k, v, start, span, scale, SCORE, V_TRANSPOSED, False)
    if FIRST_KEY is not None or LAST_KEY is not None or not WHOLE_TILES:
        done = clear_end - clear
        for place in range(begin + done, end, KEYS):  # The partial tiles on both sides.
            start = place if FIRST_KEY is None else tl.where(place < clear_end, place - done, place)
            state = _fold(state, queries, k, v, start, span, scale, SCORE, V_TRANSPOSED, True)
    acc, top, total = state
    store_tile(out, head, first, acc * (1 / total)[:, None])
    if log_totals is not None:
        tl.store(log_totals + head * length + rows, top + tl.log2(total), rows < length)


def tile_width(d: int) -> int:
    return max(32, triton.next_power_of_2(d))  # The least depth of a product of fp8.


def describe(tensor: torch.Tensor, rows: int, columns: int | None = None) -> TensorDescriptor:
    """Of tiles within one head, which by default take whole rows."""
    block = [1, rows, columns or tile_width(tensor.size(-1))]
    return TensorDescriptor.from_tensor(for_tma(tensor.flatten(0, -3)), block)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    first_key: Any = None,
    last_key: Any = None,
    parameter: int | torch.Tensor | None = None,
    score: Any = None,
    dtype: torch.dtype | None = None,
    log_totals: torch.Tensor | None = None,
    rows: int,
    keys: int,
    stages: int,
    warps: int,
    in_registers: bool = False,
) -> torch.Tensor:
    """`score(scores, head, heads, i, j)` changes the scaled scores; `i` and `j` are floats.

    `log_totals` receives each query's log-sum-exp, in base 2. Both it and `first_key` need as many
    queries as keys. With `in_registers`, a step does not read the queries from shared memory, whose
    bandwidth a product with 64 keys would otherwise use up. With it, Triton 3.6 gives wrong results
    for 128 keys of width 128.
    """
    batch, heads, queries, d = q.shape
    length, v_transposed = k.size(2), v.stride(3) != 1
    out = empty_for_tma(q.new_empty(0, dtype=dtype), batch * heads, queries, d)
    values = describe(v.mT, tile_width(d), keys) if v_transposed else describe(v, keys)
    _attention[(triton.cdiv(queries, rows), batch * heads)](
        *(describe(q, rows), describe(k, keys), values, describe(out, rows), log_totals),
        *(heads, length, d**-0.5 if scale is None else scale, parameter),
        *(first_key, last_key, score, v_transposed, length % keys == 0, in_registers),
        num_stages=stages,
        num_warps=warps,
    )
    return out.contiguous().view(q.shape)
