# mypy: allow-untyped-defs
import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._launch import empty_for_tma, for_tma

CONFIGS = [
    {"rows": 128, "keys": 128, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 128, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4},
]


@triton.jit
def _attend(
    state, query, k, v, head, begin, end, last_key, scale, KEYS: tl.constexpr, MASKED: tl.constexpr
):
    """Folds the keys [begin, end) into the state. With MASKED, a query sees up to `last_key`."""
    acc, top, total = state
    for start in range(begin, end, KEYS):
        start = tl.multiple_of(start, KEYS)
        scores = tl.dot(query, k.load([head, start, 0]).reshape(KEYS, query.shape[1]).T)
        if MASKED:
            visible = (start + tl.arange(0, KEYS))[None, :] <= last_key[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        alpha = tl.exp2(top - new_top)
        total = total * alpha + tl.sum(weights, 1)
        values = v.load([head, start, 0]).reshape(KEYS, query.shape[1])
        acc = tl.dot(weights.to(values.dtype), values, acc * alpha[:, None])
        top = new_top
    return acc, top, total


@triton.jit
def _attention(
    q,
    k,
    v,
    out,
    scale,
    LENGTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
):
    head = tl.program_id(1)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # The longest causal rows first.
    query = q.load([head, first, 0]).reshape(ROWS, D)
    if CAUSAL:
        last_key = tl.minimum(first + tl.arange(0, ROWS), LENGTH - 1)
        clear, end = min(first, LENGTH) // KEYS * KEYS, min(first + ROWS, LENGTH)
    else:
        last_key = tl.full([ROWS], LENGTH - 1, tl.int32)
        clear, end = LENGTH // KEYS * KEYS, LENGTH
    top = tl.full([ROWS], float("-inf"), tl.float32)
    state = tl.zeros([ROWS, D], tl.float32), top, tl.zeros([ROWS], tl.float32)
    state = _attend(state, query, k, v, head, 0, clear, last_key, scale, KEYS, False)
    if CAUSAL or LENGTH % KEYS != 0:
        state = _attend(state, query, k, v, head, clear, end, last_key, scale, KEYS, True)
    acc, top, total = state
    out.store([head, first, 0], (acc / total[:, None]).to(out.dtype).reshape(1, ROWS, D))


def run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    *,
    rows: int,
    keys: int,
    stages: int,
    warps: int,
) -> torch.Tensor:
    batch, heads, queries, d = q.shape
    width = max(16, triton.next_power_of_2(d))
    out = empty_for_tma(q, batch * heads, queries, d)

    def describe(tensor: torch.Tensor, length: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(for_tma(tensor.flatten(0, -3)), [1, length, width])

    _attention[(triton.cdiv(queries, rows), batch * heads)](
        *(describe(q, rows), describe(k, keys), describe(v, keys), describe(out, rows)),
        *(math.log2(math.e) / math.sqrt(d), k.size(2), causal, rows, keys, width),
        num_stages=stages,
        num_warps=warps,
    )
    return out.contiguous().view(q.shape)
