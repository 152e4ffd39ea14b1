# mypy: allow-untyped-defs
"""HSTU attention: SiLU in place of the softmax, over sequences that are packed end to end."""

import torch
import triton
import triton.language as tl

from ._attention import describe, load_tile, tanh

CONFIGS = [
    {"rows": 128, "keys": 32, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4},
]


@triton.jit
def _attend(acc, queries, k, v, begin, end, alpha, APPROXIMATE: tl.constexpr, MASKED: tl.constexpr):
    """Adds the keys [begin, end). The mask also hides those of the next sequence."""
    query, origin, head, rows, history = queries
    KEYS: tl.constexpr = k.block_shape[1]
    for start in range(begin, end, KEYS):
        half = tl.dot(query, load_tile(k, head, origin + start).T) * (alpha / 2)
        weights = half + half * tanh(half, APPROXIMATE)  # SiLU, with no division.
        if MASKED:
            i, j = rows[:, None], start + tl.arange(0, KEYS)[None, :]
            weights = tl.where((j < tl.minimum(i, history)) | (j == i), weights, 0.0)
        values = load_tile(v, head, origin + start)
        acc = tl.dot(weights.to(values.dtype), values, acc)
    return acc


@triton.jit
def _hstu(
    q,
    k,
    v,
    offsets,
    num_targets,
    out,
    alpha,
    factor,
    HEADS: tl.constexpr,
    DV: tl.constexpr,
    APPROXIMATE: tl.constexpr,
):
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = v.block_shape[2]
    head, sequence = tl.program_id(1), tl.program_id(2)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # The longest rows first.
    origin = tl.load(offsets + sequence)
    length = tl.load(offsets + sequence + 1) - origin
    history = length - tl.load(num_targets + sequence)
    if first >= length:
        return
    rows, inner = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    queries = load_tile(q, head, origin + first), origin, head, rows, history
    clear, end = min(first, history) // KEYS * KEYS, min(first + ROWS, length)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    acc = _attend(acc, queries, k, v, 0, clear, alpha, APPROXIMATE, False)
    acc = _attend(acc, queries, k, v, clear, end, alpha, APPROXIMATE, True)
    out += (origin.to(tl.int64) * HEADS + head) * DV
    inside = (rows[:, None] < length) & (inner < DV)
    tl.store(out + rows[:, None] * (HEADS * DV) + inner, acc * factor, inside)


def run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    num_targets: torch.Tensor,
    longest: int,
    *,
    rows: int,
    keys: int,
    stages: int,
    warps: int,
) -> torch.Tensor:
    heads, dv = v.shape[1:]
    out = v.new_empty(v.shape)
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    _hstu[(triton.cdiv(longest, rows), heads, len(num_targets))](
        *(describe(q, rows), describe(k, keys), describe(v, keys), offsets, num_targets, out),
        *(1 / q.size(2), 1 / longest, heads, dv, not q.is_cpu),
        num_stages=stages,
        num_warps=warps,
    )
    return out
