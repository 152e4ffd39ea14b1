# mypy: allow-untyped-defs
"""Attention as most Triton users write it: pointers that advance, and masks on their rows."""

import math

import torch
import triton
import triton.language as tl

from . import flash_attention

CONFIGS = [config for config in flash_attention.CONFIGS if "in_registers" not in config]


@triton.jit
def _attend(state, query, rows, keys, values, begin, end, length, scale, D, KEYS, CAUSAL, MASKED):
    """Folds the keys [begin, end) into the state. Only with MASKED may some be hidden."""
    acc, top, total = state
    keys += begin * D
    values += begin * D
    for start in range(begin, end, KEYS):
        columns = start + tl.arange(0, KEYS)
        if MASKED:
            key = tl.load(keys, columns[None, :] < length, 0.0)
            value = tl.load(values, columns[:, None] < length, 0.0)
            visible = columns[None, :] <= rows[:, None] if CAUSAL else columns[None, :] < length
            scores = tl.where(visible, tl.dot(query, key), float("-inf"))
        else:
            scores = tl.dot(query, tl.load(keys))
            value = tl.load(values)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        alpha = tl.exp2(top - new_top)
        total = total * alpha + tl.sum(weights, 1)
        acc = tl.dot(weights.to(value.dtype), value, acc * alpha[:, None])
        top = new_top
        keys += KEYS * D
        values += KEYS * D
    return acc, top, total


@triton.jit
def _attention(
    q,
    k,
    v,
    out,
    length,
    scale,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
):
    head = tl.program_id(1).to(tl.int64) * length * D
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # The longest causal rows first.
    rows, columns, inner = first + tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, D)
    place = head + rows[:, None] * D + inner[None, :]
    query = tl.load(q + place, rows[:, None] < length, 0.0)
    keys = k + head + columns[None, :] * D + inner[:, None]
    values = v + head + columns[:, None] * D + inner[None, :]
    clear = (first if CAUSAL else length) // KEYS * KEYS
    end = min(first + ROWS, length) if CAUSAL else length
    top = tl.full([ROWS], float("-inf"), tl.float32)
    state = tl.zeros([ROWS, D], tl.float32), top, tl.zeros([ROWS], tl.float32)
    state = _attend(
        state, query, rows, keys, values, 0, clear, length, scale, D, KEYS, CAUSAL, False
    )
    state = _attend(
        state, query, rows, keys, values, clear, end, length, scale, D, KEYS, CAUSAL, True
    )
    acc, top, total = state
    tl.store(out + place, acc / total[:, None], rows[:, None] < length)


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
    """The tensors are contiguous and alike, with a power of two for their last size."""
    batch, heads, length, d = q.shape
    out = torch.empty_like(q)
    _attention[(triton.cdiv(length, rows), batch * heads)](
        *(q, k, v, out, length, math.log2(math.e) / math.sqrt(d), causal, rows, keys, d),
        num_stages=stages,
        num_warps=warps,
    )
    return out
