"""Attention. Loops end at the last key that a tile can see, and exponentials are in base 2."""

import inspect
import math
from typing import Any

import helion
import helion.language as hl
import torch
from torch import Tensor

from ..accuracy import tensors_in
from ..attention import causal_mask
from ..model import Args
from ..operators.flex_attention import softcap
from .tuned import Tuned

LOG2_E = math.log2(math.e)
MASK_BLOCK = 128


def _added(
    top: Tensor, total: Tensor, acc: Tensor, scores: Tensor, values: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A step of the online softmax of `scale * scores`."""
    new_top = torch.maximum(top, scores.amax(1) * scale)
    shift = torch.where(new_top == float("-inf"), 0.0, new_top)
    rescale = torch.exp2(top - shift)
    weights = torch.exp2(scores * scale - shift.unsqueeze(1))
    acc = hl.dot(weights.to(values.dtype), values, acc=acc * rescale.unsqueeze(1))
    return new_top, total * rescale + weights.sum(1), acc


def _tanh(x: Tensor) -> Tensor:
    """The approximate instruction, which our `fast_math` gives and Helion's does not."""
    return hl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], torch.float32, True, 1)


@helion.kernel(fast_math=True)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: hl.constexpr, prefix: hl.constexpr
) -> None:
    """With a `prefix`, query i sees only that many first keys, and the keys j <= i."""
    heads, queries, d = q.size()
    for i, h in hl.tile([queries, heads], block_size=[None, 1]):
        query = q[h.begin, i, :]
        top, total, acc = hl.full([i], float("-inf")), hl.zeros([i]), hl.zeros([i, d])
        end = k.size(1)
        if prefix is not None:
            # Helion mistakes `i.end` for `i.begin` within an expression.
            end = min(max(i.begin + i.block_size, prefix), end)
        for j in hl.tile(end):
            scores = hl.dot(query, k[h.begin, j, :].T, out_dtype=torch.float32)
            if prefix is not None:
                last = i.index.clamp(min=prefix - 1)
                scores = torch.where(j.index[None, :] <= last[:, None], scores, float("-inf"))
            top, total, acc = _added(top, total, acc, scores, v[h.begin, j, :], scale)
        out[h.begin, i, :] = acc / total[:, None]


def _attend(run: Tuned, qkv: Args, scale: float, prefix: int | None) -> Tensor:
    q = qkv[0]
    out = q.new_empty(q.shape, dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    by_heads = (tensor.flatten(0, 1) for tensor in (*qkv, out))
    run(_attention, run.choice.config(*run.choice.sizes), *by_heads, scale * LOG2_E, prefix)
    return out


def flash_attention(run: Tuned, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _attend(run, (q, k, v), q.size(3) ** -0.5, 0 if causal else None)


fp8_attention = flash_attention


def blackwell_attentions(run: Tuned, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _attend(run, (q, k, v), 1.3, 0 if causal else None)


def template_attention(run: Tuned, q: Tensor, k: Tensor, v: Tensor, bound: int) -> Tensor:
    return _attend(run, (q, k, v), 1.0, min(bound + 1, k.size(2)))


@helion.kernel(fast_math=True)
def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask_mod: Any,
    spans: Tensor | None,
    documents: Tensor | None,
    scale: hl.constexpr,
    factor: hl.constexpr,
) -> Tensor:
    """A `score_mod` sees scores with the `scale`. The `factor` takes the final ones to base 2."""
    batch, heads, queries, d = q.size()
    out = torch.empty_like(q)
    for i, h, b in hl.tile([queries, heads, batch], block_size=[None, 1, 1]):
        query = q[b.begin, h.begin, i, :]
        top, total, acc = hl.full([i], float("-inf")), hl.zeros([i]), hl.zeros([i, d])
        if spans is not None:
            begin, end = spans[i.begin // 128, 0], spans[i.begin // 128, 1]
        else:
            begin, end = 0, k.size(2)  # type: ignore[assignment]
        for j in hl.tile(begin, end):
            scores = hl.dot(query, k[b.begin, h.begin, j, :].T, out_dtype=torch.float32)
            sample, head = hl.full([], b.begin, torch.int32), hl.full([], h.begin, torch.int32)
            row, column = i.index[:, None], j.index[None, :]
            if score_mod is not None:
                scores = score_mod(scores * scale, sample, head, row, column)
            if mask_mod is not None:
                kept = mask_mod(sample, head, row, column)
                if documents is not None:
                    kept = kept & (documents[i][:, None] == documents[j][None, :])
                scores = torch.where(kept, scores, float("-inf"))
            top, total, acc = _added(top, total, acc, scores, v[b.begin, h.begin, j, :], factor)
        out[b.begin, h.begin, i, :] = acc * torch.where(total == 0, 0.0, 1 / total)[:, None]
    return out


def _captured(mod: Any) -> list[Any]:
    return [*inspect.getclosurevars(mod).nonlocals.values()] if mod else []


def flex_attention_prepared(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask_mod: Any, block_mask: object
) -> Args:
    """With the span of the keys that each block of queries sees, in any sample and head.

    A called function cannot index a tensor in Helion. The one mask that does, the causal one within
    documents, is taken apart.
    """
    if any(it is torch.tanh for it in _captured(score_mod)):
        score_mod = softcap(_tanh)
    if mask_mod is None:
        return q, k, v, score_mod, None, None, None
    b, h, i, j = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.size(2)))
    spans = []
    for rows in i.split(MASK_BLOCK):
        kept = mask_mod(b[:, None, None, None], h[:, None, None], rows[:, None], j)
        seen = kept.flatten(0, -2).any(0)
        first = j.where(seen, len(j)).amin() // MASK_BLOCK * MASK_BLOCK
        spans.append(torch.stack([first, (j + 1).where(seen, 0).amax()]))
    if captured := tensors_in(_captured(mask_mod)):
        return q, k, v, score_mod, causal_mask, torch.stack(spans).int(), *captured
    return q, k, v, score_mod, mask_mod, torch.stack(spans).int(), None


def flex_attention(
    run: Tuned, q: Tensor, k: Tensor, v: Tensor, score_mod: Any, *mask: Any
) -> Tensor:
    config, scale = run.choice.config(*run.choice.sizes), q.size(3) ** -0.5
    factor = LOG2_E * (scale if score_mod is None else 1)
    return run(_flex_attention, config, q, k, v, score_mod, *mask, scale, factor)


@helion.kernel(fast_math=True)
def _decode_parts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    out: Tensor,
    group: hl.constexpr,
    scale: hl.constexpr,
) -> Tensor:
    """`out[s]` gets the attention to part s of the keys. Returns each part's logsumexp."""
    splits, batch, heads, count, d = out.size()
    log_sums = q.new_empty([splits, batch, heads, count], dtype=torch.float32)
    for r, s, h, b in hl.tile([count, splits, heads, batch], block_size=[None, 1, 1, 1]):
        query, length = q[b.begin, h.begin, r, :], lengths[b.begin]
        span = (length + (64 * splits - 1)) // (64 * splits) * 64
        last = length - count // group + r.index // group
        top, total, acc = hl.full([r], float("-inf")), hl.zeros([r]), hl.zeros([r, d])
        for j in hl.tile(span * s.begin, torch.minimum(span * (s.begin + 1), length)):
            scores = hl.dot(query, k[b.begin, j, h.begin, :].T, out_dtype=torch.float32)
            scores = torch.where(j.index[None, :] <= last[:, None], scores, float("-inf"))
            top, total, acc = _added(top, total, acc, scores, v[b.begin, j, h.begin, :], scale)
        share = torch.where(total == 0, 0.0, 1 / total)
        out[s.begin, b.begin, h.begin, r, :] = acc * share[:, None]
        log_sums[s.begin, b.begin, h.begin, r] = top + torch.log2(total)
    return log_sums


@helion.kernel(fast_math=True)
def _merged_parts(parts: Tensor, log_sums: Tensor, dtype: torch.dtype) -> Tensor:
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    for row, columns in hl.tile(out.shape, block_size=[1, None]):
        own = log_sums[:, row.begin].clamp(min=-3e38)
        weights = torch.exp2(own - own.amax(0))
        total = (parts[:, row.begin, columns] * weights[:, None]).sum(0)
        out[row.begin, columns] = total / weights.sum(0)
    return out


def decoding_attention(run: Tuned, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    (batch, queries, _, d), heads = q.size(), k.size(2)
    keys, programs = run.choice.sizes
    splits = helion.cdiv(programs, batch * heads)
    packed = q.unflatten(2, (heads, -1)).transpose(1, 2).flatten(2, 3)
    out = q.new_empty([splits, *packed.shape], dtype=q.dtype if splits == 1 else torch.float32)
    config = run.choice.config(max(helion.next_power_of_2(packed.size(2)), 16), keys)
    group, scale = q.size(2) // heads, LOG2_E * d**-0.5
    log_sums = run(_decode_parts, config, packed, k, v, lengths, out, group, scale)
    if splits > 1:
        parts = out.view(splits, -1, d), log_sums.view(splits, -1)
        out = run(_merged_parts, {"block_sizes": [128]}, *parts, q.dtype)
    return out.view(batch, heads, queries, group, d).transpose(1, 2).flatten(2, 3).contiguous()


@helion.kernel(fast_math=True)
def _ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, num_targets: Tensor, max_length: hl.constexpr
) -> Tensor:
    _, heads, width = v.size()
    out = v.new_empty(v.size())
    for i, h, b in hl.tile([max_length, heads, num_targets.size(0)], block_size=[None, 1, 1]):
        start = offsets[b.begin]
        length = offsets[b.begin + 1] - start
        if i.begin < length:
            history = length - num_targets[b.begin]
            row, inside = i.index[:, None], (i.index < length)[:, None]
            query = hl.load(q, [start + i.index, h.begin, slice(None)], extra_mask=inside)
            acc = hl.zeros([i, width])
            for j in hl.tile(length.clamp(max=i.begin + i.block_size)):
                keys = k[start + j.index, h.begin, :]
                half = hl.dot(query, keys.T, out_dtype=torch.float32) * (0.5 / q.size(2))
                column = j.index[None, :]
                kept = (column < torch.minimum(row, history)) | (column == row)
                weights = torch.where(kept, half * _tanh(half) + half, 0.0).to(v.dtype)
                acc = hl.dot(weights, v[start + j.index, h.begin, :], acc=acc)
            acc = acc * (1 / max_length)
            hl.store(out, [start + i.index, h.begin, slice(None)], acc, extra_mask=inside)
    return out


def ragged_attention(run: Tuned, *args: Any) -> Tensor:
    return run(_ragged_attention, run.choice.config(*run.choice.sizes), *args)
