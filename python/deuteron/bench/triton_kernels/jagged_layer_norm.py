# mypy: allow-untyped-defs
"""Layer norm over all of a sequence, which is too long for the registers of one program."""

import torch
import triton
import triton.language as tl

from ._occupancy import multiprocessors, sharing
from ._peers import all_arrive

# With a `lag`, sequences are split among programs, and the second read follows the first by that
# many MiB: enough that few programs wait, and few enough that it finds the values in L2.
# With `resident`, the programs hold their parts instead, and that many share a multiprocessor.
CONFIGS = [
    {"block": 4096, "warps": 8, "lag": 0},
    {"block": 16384, "warps": 32, "lag": 0},
    {"block": 8192, "warps": 8, "lag": 8},
    {"block": 8192, "warps": 8, "lag": 14},
    {"block": 8192, "warps": 8, "resident": 4},
    {"block": 16384, "warps": 4, "resident": 3},
]
EPS = tl.constexpr(1e-6)


@triton.jit
def _sequence(values, offsets, sequence, m):
    """Its first place, its size, and its first value, from which the moments are taken."""
    first = tl.load(offsets + sequence) * m
    size = tl.load(offsets + sequence + 1) * m - first
    return first, size, tl.load(values + first, size > 0, 0.0).to(tl.float32)


@triton.jit
def _moments(values, n, origin, BLOCK: tl.constexpr):
    total, squares = 0.0, 0.0
    for start in range(0, n, BLOCK):
        i, left = tl.arange(0, BLOCK), tl.minimum(n - start, BLOCK).to(tl.int32)
        shifted = tl.where(i < left, tl.load(values + start + i, i < left) - origin, 0.0)
        total += tl.sum(shifted)
        squares += tl.sum(shifted * shifted)
    return total, squares


@triton.jit
def _mean_and_scale(total, squares, size):
    mean = total / size
    return mean, tl.rsqrt(tl.maximum(squares / size - mean * mean, 0.0) + EPS)


@triton.jit
def _normalize(values, out, n, origin, total, squares, size, BLOCK: tl.constexpr):
    mean, scale = _mean_and_scale(total, squares, size)
    # Backwards, because the end is the likeliest to be in L2 still.
    blocks = tl.cdiv(n, BLOCK)
    for step in range(blocks):
        start = (blocks - 1 - step) * BLOCK
        i, left = tl.arange(0, BLOCK), tl.minimum(n - start, BLOCK).to(tl.int32)
        shifted = tl.load(values + start + i, i < left, eviction_policy="evict_first") - origin
        tl.store(out + start + i, (shifted - mean) * scale, i < left, cache_modifier=".cs")


@triton.jit
def _whole_sequences(values, offsets, out, m, BLOCK: tl.constexpr):
    first, size, origin = _sequence(values, offsets, tl.program_id(0), m)
    total, squares = _moments(values + first, size, origin, BLOCK)
    _normalize(values + first, out + first, size, origin, total, squares, size, BLOCK)


@triton.jit
def _part(size, part, parts):
    """Where it starts within its sequence, and how long it is."""
    most = tl.cdiv(size, parts * 32) * 32  # Whole cache lines.
    return part * most, tl.maximum(tl.minimum(size - part * most, most), 0)


@triton.jit(do_not_specialize=["batch", "parts", "lag"])
def _in_parts(values, offsets, out, sums, counts, m, batch, parts, lag, BLOCK: tl.constexpr):
    """Measures one part of a sequence, and normalises the part that was measured `lag` before.

    A program waits only for lower tickets, whose holders have started and wait for nothing before
    they measure. So any order of the programs will do.
    """
    ticket = tl.atomic_add(counts + batch, 1, sem="relaxed")
    if ticket < batch * parts:
        sequence = ticket // parts
        first, size, origin = _sequence(values, offsets, sequence, m)
        start, n = _part(size, ticket % parts, parts)
        total, squares = _moments(values + first + start, n, origin, BLOCK)
        tl.atomic_add(sums + 2 * sequence, total, sem="relaxed")
        tl.atomic_add(sums + 2 * sequence + 1, squares, sem="relaxed")
        tl.atomic_add(counts + sequence, 1, sem="release")
    if ticket >= lag:
        sequence = (ticket - lag) // parts
        first, size, origin = _sequence(values, offsets, sequence, m)
        start, n = _part(size, (ticket - lag) % parts, parts)
        while tl.atomic_add(counts + sequence, 0, sem="acquire") < parts:
            pass
        total = tl.load(sums + 2 * sequence, volatile=True)
        squares = tl.load(sums + 2 * sequence + 1, volatile=True)
        first += start
        _normalize(values + first, out + first, n, origin, total, squares, size, BLOCK)


@triton.jit(do_not_specialize=["parts"])
def _held(values, offsets, out, sums, counts, m, parts, BLOCK: tl.constexpr):
    """Holds the first block of its part. Only the rest, if there is any, is read twice."""
    STEP: tl.constexpr = BLOCK // 16
    sequence = tl.program_id(0) // parts
    first, size, origin = _sequence(values, offsets, sequence, m)
    peers = tl.minimum(tl.cdiv(size, BLOCK), parts).to(tl.int32)
    if tl.program_id(0) % parts >= peers:
        return
    start, n = _part(size, tl.program_id(0) % parts, peers)
    start += first
    i, held = tl.arange(0, BLOCK), tl.minimum(n, BLOCK).to(tl.int32)
    total, squares = _moments(values + start + held, n - held, origin, STEP)
    shifted = tl.where(i < held, tl.load(values + start + i, i < held) - origin, 0.0)
    tl.atomic_add(sums + 2 * sequence, total + tl.sum(shifted), sem="relaxed")
    tl.atomic_add(sums + 2 * sequence + 1, squares + tl.sum(shifted * shifted), sem="relaxed")
    if all_arrive(counts + sequence, peers):
        total = tl.load(sums + 2 * sequence, volatile=True)
        squares = tl.load(sums + 2 * sequence + 1, volatile=True)
    else:
        total, squares = _moments(values + first, size, origin, STEP)
    mean, scale = _mean_and_scale(total, squares, size)
    tl.store(out + start + i, (shifted - mean) * scale, i < held)
    start += held
    _normalize(values + start, out + start, n - held, origin, total, squares, size, STEP)


def run(
    values: torch.Tensor,
    offsets: torch.Tensor,
    *,
    block: int,
    warps: int,
    lag: int = 0,
    resident: int = 0,
) -> torch.Tensor:
    batch, m = len(offsets) - 1, values.size(1)
    out = torch.empty_like(values)
    if not lag and not resident:
        _whole_sequences[(batch,)](values, offsets, out, m, block, num_warps=warps)
        return out
    # A part is one block, even if its sequence is a third longer than the average.
    parts = triton.cdiv(4 * values.numel(), 3 * batch * block)
    sums = values.new_zeros(batch, 2, dtype=torch.float32)
    counts = values.new_zeros(batch + 1, dtype=torch.int32)
    if resident:
        parts = min(parts, multiprocessors(values.device))  # So that all can run at once.
        _held[(batch * parts,)](
            values, offsets, out, sums, counts, m, parts, block, **sharing(warps, resident)
        )
        return out
    behind = parts + min(lag * 2**20 * batch * parts // values.nbytes, batch * parts)
    _in_parts[(batch * parts + behind,)](
        values, offsets, out, sums, counts, m, batch, parts, behind, block, **sharing(warps, 4)
    )
    return out
