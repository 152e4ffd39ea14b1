# mypy: allow-untyped-defs
"""Programs split each cache by its length on the device, and a second kernel merges their parts.

All the queries that share a cache head form one tile, so each entry is read once.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._attention import LOG2_E, empty_state, tile_width, weigh
from ._launch import for_tma
from ._occupancy import H100_MULTIPROCESSORS, multiprocessors

# The tile of queries is padded to at least `rows`; wgmma needs 64.
CONFIGS = [
    {"rows": 64, "keys": 128, "stages": 3, "warps": 4, "resident": 1},
    {"rows": 16, "keys": 64, "stages": 3, "warps": 4, "resident": 2},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4, "resident": 2},
]


@triton.jit
def _normalised(acc, total):
    return acc / tl.where(total > 0, total, 1.0)  # A query that sees no key gets zeros.


@triton.jit
def _decode(
    q,
    k,
    v,
    lengths,
    out,
    parts,
    tops,
    totals,
    scale,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
):
    KEYS: tl.constexpr = k.block_shape[2]
    WIDTH: tl.constexpr = k.block_shape[3]
    split, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits, length = tl.num_programs(0), tl.load(lengths + batch)
    packed, inner = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    rows = ((batch * QUERIES + packed // GROUP) * KEY_HEADS + head) * GROUP + packed % GROUP
    is_query = packed < QUERIES * GROUP
    inside = is_query[:, None] & (inner < D)
    query = tl.load(q + rows[:, None] * D + inner, inside, 0.0)
    last_key = (length - QUERIES + packed // GROUP)[:, None]

    # Tiles count back from the length, so that what lies beyond it, even NaN, is never read.
    share = tl.cdiv(tl.cdiv(length, KEYS), splits) * KEYS
    end = length - split * share
    begin = end - min(share, tl.cdiv(end, KEYS) * KEYS)
    acc, top, total = empty_state(ROWS, WIDTH)
    for start in range(begin, end, KEYS):
        columns = start + tl.arange(0, KEYS)[None, :]
        scores = tl.dot(query, k.load([batch, head, start, 0]).reshape(KEYS, WIDTH).T)
        scores = tl.where((columns >= 0) & (columns <= last_key), scores, float("-inf"))
        weights, acc, top, total = weigh(scores, scale * LOG2_E, acc, top, total)
        values = v.load([batch, head, start, 0]).reshape(KEYS, WIDTH)
        acc = tl.dot(weights.to(values.dtype), values, acc)

    if parts is None:
        tl.store(out + rows[:, None] * D + inner, _normalised(acc, total[:, None]), inside)
    else:
        slots = rows * splits + split
        tl.store(parts + slots[:, None] * D + inner, acc, inside)
        tl.store(tops + slots, top, is_query)
        tl.store(totals + slots, total, is_query)


@triton.jit
def _merge(
    out, parts, tops, totals, splits, D: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr
):
    row, split, inner = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    slots, is_split = row * splits + split, split < splits
    top = tl.load(tops + slots, is_split, float("-inf"))
    total = tl.load(totals + slots, is_split, 0.0)
    acc = tl.load(parts + slots[:, None] * D + inner, is_split[:, None] & (inner < D), 0.0)
    alpha = tl.exp2(top - tl.max(top))
    merged = _normalised(tl.sum(acc * alpha[:, None], 0), tl.sum(total * alpha))
    tl.store(out + row * D + inner, merged, inner < D)


def run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor,
    *,
    rows: int,
    keys: int,
    stages: int,
    warps: int,
    resident: int,
) -> torch.Tensor:
    (batch, queries, heads, d), (capacity, key_heads) = q.shape, k.shape[1:3]
    group, width, all_rows = heads // key_heads, tile_width(d), batch * queries * heads
    in_one_wave = resident * multiprocessors(q.device, H100_MULTIPROCESSORS) // (batch * key_heads)
    splits = max(1, min(in_one_wave, triton.cdiv(capacity, keys)))
    out = q.new_empty(q.shape)
    partial_states = [
        q.new_empty(all_rows, splits, size, dtype=torch.float32) if splits > 1 else None
        for size in (d, 1, 1)
    ]
    block = [1, 1, keys, width]
    caches = (TensorDescriptor.from_tensor(for_tma(t.transpose(1, 2)), block) for t in (k, v))
    _decode[(splits, key_heads, batch)](
        *(q.contiguous(), *caches, lengths, out, *partial_states, d**-0.5),
        *(queries, group, key_heads, d, max(rows, triton.next_power_of_2(queries * group))),
        num_stages=stages,
        num_warps=warps,
    )
    if splits > 1:
        _merge[(all_rows,)](
            out, *partial_states, splits, d, triton.next_power_of_2(splits), width, num_warps=1
        )
    return out
