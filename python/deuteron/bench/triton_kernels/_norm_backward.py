# mypy: allow-untyped-defs
"""The backward of layer norm, and of RMS norm, which has no `means`.

A few programs share the rows. Each keeps its part of the weight's and the bias's gradients in
registers, and a second kernel adds up the parts. With a `band`, programs share that many rows by
columns instead, so that long rows too are read only once.
"""

import torch
import triton
import triton.language as tl

from . import sum as sums
from ._occupancy import multiprocessors, sharing
from ._peers import all_arrive

# `per_thread` is for the forward. A tile's elements fit in registers beside their sums.
CONFIGS = [
    {"per_thread": 16, "tile": 2048, "warps": 16, "stages": 3},
    {"per_thread": 32, "tile": 4096, "warps": 16, "stages": 4},
    {"per_thread": 32, "tile": 8192, "warps": 16, "stages": 3},
    {"per_thread": 32, "tile": 4096, "warps": 32, "stages": 3},
    {"per_thread": 32, "tile": 8192, "warps": 16, "band": 8},
    {"per_thread": 32, "tile": 4096, "warps": 16, "band": 8},
]
MAX_TILE = 8192  # The elements for which a multiprocessor has registers, at about five each.


@triton.jit
def _statistics(means, scales, row, m):
    mean = 0.0
    if means is not None:
        mean = tl.load(means + row, row < m, 0.0)
    return mean, tl.load(scales + row, row < m, 0.0)


@triton.jit
def _store_part(parts, means, dw, db, i, n):
    if means is None:
        tl.store(parts + tl.program_id(0) * n + i, dw, i < n)
    else:
        tl.store(parts + tl.program_id(0) * 2 * n + i, dw, i < n)
        tl.store(parts + (tl.program_id(0) * 2 + 1) * n + i, db, i < n)


@triton.jit
def _whole_rows(
    g, x, weight, means, scales, dx, parts, m, n,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    i = tl.arange(0, BLOCK)[None, :]
    weights = tl.load(weight + i, i < n, 0.0).to(tl.float32)
    dw, db = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, m, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row.to(tl.int64) * n + i, (row < m) & (i < n)
        incoming = tl.load(g + at, mask, 0.0).to(tl.float32)
        values = tl.load(x + at, mask, 0.0).to(tl.float32)
        mean, scale = _statistics(means, scales, row, m)
        normalized, weighted = (values - mean) * scale, incoming * weights
        dw += incoming * normalized
        db += incoming
        result = weighted - normalized * (tl.sum(weighted * normalized, 1, keep_dims=True) / n)
        if means is not None:
            result -= tl.sum(weighted, 1, keep_dims=True) / n
        tl.store(dx + at, result * scale, mask)
    _store_part(parts, means, tl.sum(dw, 0), tl.sum(db, 0), tl.arange(0, BLOCK), n)


@triton.jit
def _chunk(g, x, weight, first, start, n, BLOCK: tl.constexpr, EVICT: tl.constexpr):
    i = tl.arange(0, BLOCK)
    mask = i < n - start
    incoming = tl.load(g + first + start + i, mask, 0.0, eviction_policy=EVICT).to(tl.float32)
    values = tl.load(x + first + start + i, mask, 0.0, eviction_policy=EVICT).to(tl.float32)
    return incoming, values, incoming * tl.load(weight + start + i, mask, 0.0)


@triton.jit
def _long_rows(
    g, x, weight, means, scales, dx, parts, m,
    N: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The sums leave no registers for a row, so it is read twice, in opposite directions.

    With a length that is not constant, the chunks' masks and addresses would spill.
    """
    i = tl.arange(0, BLOCK)
    dw = (tl.zeros([BLOCK], tl.float32),) * CHUNKS
    db = dw
    for row in range(tl.program_id(0), m, tl.num_programs(0)):
        first = tl.cast(row, tl.int64) * N
        mean, scale = _statistics(means, scales, row, m)
        dot, total = 0.0, 0.0
        for step in tl.static_range(CHUNKS - 1, -1, -1):
            _, values, weighted = _chunk(g, x, weight, first, step * BLOCK, N, BLOCK, "")
            dot += tl.sum(weighted * (values - mean)) * scale / N
            if means is not None:
                total += tl.sum(weighted) / N
        new_dw, new_db = (), ()
        for chunk in tl.static_range(CHUNKS):
            start = chunk * BLOCK
            incoming, values, weighted = _chunk(g, x, weight, first, start, N, BLOCK, "evict_first")
            normalized = (values - mean) * scale
            new_dw += (dw[chunk] + incoming * normalized,)  # type: ignore[assignment]
            new_db += (db[chunk] + incoming,)  # type: ignore[assignment]
            result = (weighted - total - normalized * dot) * scale
            tl.store(dx + first + start + i, result, i < N - start, cache_modifier=".cs")
        dw, db = new_dw, new_db
    for chunk in tl.static_range(CHUNKS):
        _store_part(parts, means, dw[chunk], db[chunk], chunk * BLOCK + i, N)


@triton.jit
def _band_tile(g, x, weight, row, i, mean, scale, m, n):
    at, mask = row.to(tl.int64) * n + i, (row < m) & (i < n)
    incoming = tl.load(g + at, mask, 0.0).to(tl.float32)
    normalized = (tl.load(x + at, mask, 0.0).to(tl.float32) - mean) * scale
    return incoming, normalized, tl.load(weight + i, i < n, 0.0).to(tl.float32)


@triton.jit
def _held(
    g, x, weight, means, scales, dx, dw_db, row_sums, counts, m, n,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Holds some columns of a band of rows, and adds their sums to `dw_db` atomically."""
    peers = tl.cdiv(n, BLOCK)
    band = tl.program_id(0) // peers
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.program_id(0) % peers * BLOCK + tl.arange(0, BLOCK)[None, :]
    mean, scale = _statistics(means, scales, row, m)
    incoming, normalized, weights = _band_tile(g, x, weight, row, i, mean, scale, m, n)
    tl.atomic_add(dw_db + i, tl.sum(incoming * normalized, 0, keep_dims=True), i < n, "relaxed")
    if means is not None:
        tl.atomic_add(dw_db + n + i, tl.sum(incoming, 0, keep_dims=True), i < n, "relaxed")
    weighted = incoming * weights
    dots, totals = row_sums + row, row_sums + m + row
    tl.atomic_add(dots, tl.sum(weighted * normalized, 1, keep_dims=True), row < m, "relaxed")
    if means is not None:
        tl.atomic_add(totals, tl.sum(weighted, 1, keep_dims=True), row < m, "relaxed")
    if all_arrive(counts + band, peers):
        dot, total = tl.load(dots, row < m), tl.load(totals, row < m)
    else:
        dot, total = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for step in range(peers):  # Its own tile comes last, as there are no registers for two.
            j = (tl.program_id(0) + 1 + step) % peers * BLOCK + tl.arange(0, BLOCK)[None, :]
            incoming, normalized, weights = _band_tile(g, x, weight, row, j, mean, scale, m, n)
            weighted = incoming * weights
            dot += tl.sum(weighted * normalized, 1, keep_dims=True)
            total += tl.sum(weighted, 1, keep_dims=True)
    result = weighted - normalized * (dot / n)
    if means is not None:
        result -= total / n
    tl.store(dx + row.to(tl.int64) * n + i, result * scale, (row < m) & (i < n))


def gradients(
    g: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    means: torch.Tensor | None,
    scales: torch.Tensor,
    *,
    tile: int,
    warps: int,
    stages: int = 1,
    band: int = 0,
) -> list[torch.Tensor]:
    """Of `x`, the weight and, with `means`, the bias. `warps` are those of a multiprocessor."""
    m, n = x.shape
    dx = torch.empty_like(x)
    if band:
        block, bands = tile // band, triton.cdiv(m, band)
        sizes = [n if means is None else 2 * n, 2 * m, bands]  # One launch clears them all.
        dw_db, row_sums, counts = scales.new_zeros(sum(sizes)).split(sizes)
        own_warps = block // 128  # A thread has four whole columns, and sums them by itself.
        _held[(bands * triton.cdiv(n, block),)](
            *(g, x, weight, means, scales, dx, dw_db, row_sums, counts.view(torch.int32)),
            *(m, n, band, block),
            **sharing(own_warps, warps // own_warps),
        )
        return [dx, *dw_db.to(weight.dtype).split(n)]
    block = triton.next_power_of_2(n)
    rows = max(tile // block, 1)
    together = max(MAX_TILE // (rows * block), 1)
    programs = min(together * multiprocessors(x.device), triton.cdiv(m, rows))
    parts = scales.new_empty(programs, n if means is None else 2 * n)
    args = g, x, weight, means, scales, dx, parts, m, n
    launch = sharing(warps // together, together)
    if block <= MAX_TILE:
        _whole_rows[(programs,)](*args, rows, block, stages, **launch)
    else:
        _long_rows[(programs,)](*args, triton.cdiv(n, tile), tile, **launch)
    return [dx, *sums.run(parts, 0, block=8192, warps=8).to(weight.dtype).split(n)]
