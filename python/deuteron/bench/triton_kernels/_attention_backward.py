# mypy: allow-untyped-defs
"""The gradients of full and causal attention, with the weights recomputed from their log-sum-exp.

One kernel holds queries and walks the keys, and the other holds keys and walks the queries. That
takes seven products in place of five, but no atomics and no float32 copy of a gradient.
"""

import torch
import triton
import triton.language as tl

from ._attention import LOG2_E, describe, load_tile, store_tile
from ._launch import empty_for_tma


@triton.jit
def _over_keys(dq, held, k, v, head, begin, end, last_key, scale, MASKED: tl.constexpr):
    query, incoming, log_total, delta = held
    STEP: tl.constexpr = k.block_shape[1]
    for start in range(begin, end, STEP):
        key = load_tile(k, head, start)
        scores = tl.dot(query, key.T)
        d_weights = tl.dot(incoming, load_tile(v, head, start).T)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_total[:, None])
        if MASKED:
            visible = (start + tl.arange(0, STEP))[None, :] <= last_key[:, None]
            weights = tl.where(visible, weights, 0.0)
        dq = tl.dot((weights * (d_weights - delta[:, None])).to(key.dtype), key, dq)
    return dq


@triton.jit
def _query_gradient(
    q,
    k,
    v,
    out,
    g,
    dq,
    log_totals,
    deltas,
    length,
    scale,
    CAUSAL: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
):
    """Also leaves each query's sum of `out * g` in `deltas`."""
    HELD: tl.constexpr = q.block_shape[1]
    STEP: tl.constexpr = k.block_shape[1]
    head = tl.program_id(1)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * HELD  # The longest causal rows first.
    rows = first + tl.arange(0, HELD)
    incoming = load_tile(g, head, first)
    delta = tl.sum(load_tile(out, head, first).to(tl.float32) * incoming.to(tl.float32), 1)
    tl.store(deltas + head * length + rows, delta, rows < length)
    log_total = tl.load(log_totals + head * length + rows, rows < length, 0.0)
    held = load_tile(q, head, first), incoming, log_total, delta
    if CAUSAL:
        last_key, clear, end = rows, first, min(first + HELD, length)
    else:
        last_key, clear, end = tl.full([HELD], length - 1, tl.int32), length // STEP * STEP, length
    acc = tl.zeros(incoming.shape, tl.float32)
    acc = _over_keys(acc, held, k, v, head, 0, clear, last_key, scale, False)
    if CAUSAL or not WHOLE_TILES:
        acc = _over_keys(acc, held, k, v, head, clear, end, last_key, scale, True)
    store_tile(dq, head, first, acc * scale)


@triton.jit
def _over_queries(sums, held, walked, head, begin, end, length, scale, MASKED: tl.constexpr):
    """The tiles of scores are transposed. Queries past the end load as zeros, and add nothing."""
    dk, dv = sums
    key, value, columns = held
    q, g, log_totals, deltas = walked
    STEP: tl.constexpr = q.block_shape[1]
    for start in range(begin, end, STEP):
        rows = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        query = load_tile(q, head, start)
        scores = tl.dot(key, query.T)
        log_total = tl.load(log_totals + rows, rows < length, 0.0)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_total[None, :])
        if MASKED:
            weights = tl.where(columns[:, None] <= rows[None, :], weights, 0.0)
        incoming = load_tile(g, head, start)
        d_weights = tl.dot(value, incoming.T)
        dv = tl.dot(weights.to(incoming.dtype), incoming, dv)
        delta = tl.load(deltas + rows, rows < length, 0.0)
        dk = tl.dot((weights * (d_weights - delta[None, :])).to(query.dtype), query, dk)
    return dk, dv


@triton.jit
def _key_gradients(q, k, v, g, dk, dv, log_totals, deltas, length, scale, CAUSAL: tl.constexpr):
    HELD: tl.constexpr = k.block_shape[1]
    head, first = tl.program_id(1), tl.program_id(0) * HELD
    key = load_tile(k, head, first)
    held = key, load_tile(v, head, first), first + tl.arange(0, HELD)
    walked = q, g, log_totals + head * length, deltas + head * length
    sums = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    # With a constant count of masked tiles, ptxas would wait after every wgmma.
    clear = min(first + HELD, length) if CAUSAL else 0
    if CAUSAL:
        sums = _over_queries(sums, held, walked, head, first, clear, length, scale, True)
    sums = _over_queries(sums, held, walked, head, clear, length, length, scale, False)
    store_tile(dk, head, first, sums[0] * scale)
    store_tile(dv, head, first, sums[1])


def gradients(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_totals: torch.Tensor,
    g: torch.Tensor,
    *,
    scale: float,
    causal: bool,
    held: int,
    step: int,
    stages: int,
    warps: int,
) -> list[torch.Tensor]:
    """Of q, k and v, which have one shape. `step` divides `held`."""
    batch, heads, length, d = q.shape
    dq, dk, dv = (empty_for_tma(q, batch * heads, length, d) for _ in range(3))
    deltas = torch.empty_like(log_totals)
    grid = triton.cdiv(length, held), batch * heads
    _query_gradient[grid](
        *(describe(q, held), describe(k, step), describe(v, step)),
        *(describe(out, held), describe(g, held), describe(dq, held)),
        *(log_totals, deltas, length, scale, causal, length % step == 0),
        num_stages=stages,
        num_warps=warps,
    )
    _key_gradients[grid](
        *(describe(q, step), describe(k, held), describe(v, held)),
        *(describe(g, step), describe(dk, held), describe(dv, held)),
        *(log_totals, deltas, length, scale, causal),
        num_stages=stages,
        num_warps=warps,
    )
    return [gradient.contiguous().view(q.shape) for gradient in (dq, dk, dv)]
