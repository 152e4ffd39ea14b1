import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl

from ._attention import check_dtypes

INTEGERS = (torch.int32, torch.int64)


def _silu(scores: torch.Tensor, alpha: float, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float32:
        return F.silu(scores * alpha)
    # One approximate instruction, whose error is no more than that of rounding to 16 bits.
    half = scores * (alpha / 2)
    return half * torch.tanh(half) + half


@deuteron.kernel(dot_precision="ieee", fast_math=True)
def ragged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    num_targets: torch.Tensor | None,
    max_length: dl.constexpr,
    max_attn_len: dl.constexpr = 0,
    contextual_seq_len: dl.constexpr = 0,
) -> torch.Tensor:
    """HSTU attention, `silu(q @ k.T / Da) / max_length @ v`, within each of B packed sequences.

    `q` and `k` are [L, H, Da], `v` is [L, H, Dv], and `offsets` [B + 1] rises from 0 to L. It is
    causal, but the last `num_targets[b]` tokens see only themselves and the history before them.
    The first `contextual_seq_len` tokens see the whole history. A positive `max_attn_len` limits
    how far back a token sees; there the targets count as one token, and so does the context.
    """
    assert q.dim() == 3 and v.dim() == 3, f"q and v need three axes, not {q.shape} and {v.shape}"
    assert k.shape == q.shape, f"q has shape {q.shape}, but k has {k.shape}"
    assert v.shape[:2] == q.shape[:2], (
        f"q of shape {q.shape} and v of shape {v.shape} may differ in their last axis alone"
    )
    assert q.size(2) > 0, f"q of shape {q.shape} has no features"
    check_dtypes(q, k, v)
    assert offsets.dim() == 1 and offsets.size(0) > 0 and offsets.dtype in INTEGERS, (
        f"offsets must be B + 1 integers, not {offsets.dtype} of shape {offsets.shape}"
    )
    batch = offsets.size(0) - 1
    if num_targets is not None:
        assert num_targets.shape == (batch,) and num_targets.dtype in INTEGERS, (
            f"num_targets must be {batch} integers, not {num_targets.dtype} of {num_targets.shape}"
        )
    assert max_length > 0, f"max_length must be positive, not {max_length}"
    assert max_attn_len >= 0 and contextual_seq_len >= 0, (
        f"max_attn_len and contextual_seq_len are {max_attn_len} and {contextual_seq_len}, below 0"
    )
    tokens, heads, width = v.size()
    alpha = 1 / dl.specialize(q.size(2))
    rows, columns = dl.register_block_size(max_length), dl.register_block_size(max_length)
    out = v.new_empty(v.size())
    for b, h in dl.grid([batch, heads]):
        start, end = offsets[b].clamp(0, tokens), offsets[b + 1].clamp(0, tokens)
        history = end if num_targets is None else end - min(num_targets[b].clamp(0), end - start)
        context = start + contextual_seq_len
        for i in dl.tile(start, end, block_size=rows):
            first, last = start, i.end
            if max_attn_len > 0 and min(i.begin, history) - max_attn_len >= context:
                first = min(i.begin, history) - max_attn_len
            if contextual_seq_len > 0 and i.begin < context:
                last = max(last, history)
            query = q[i, h, :]
            acc = dl.zeros([i, width])
            for j in dl.tile(first, last, block_size=columns):
                weights = _silu(dl.dot(query, k[j, h, :].T), alpha, v.dtype)
                if max_attn_len > 0 or j.end > min(i.begin, history):
                    row, column = i.index[:, None], j.index[None, :]
                    kept = (column < row.clamp(max=history)) | (column == row)
                    if max_attn_len > 0:
                        here, there = (x.clamp(context - 1, history) for x in (row, column))
                        kept &= here - there <= max_attn_len
                    if contextual_seq_len > 0:
                        kept |= (row < context) & (column < history)
                    weights = torch.where(kept, weights, 0.0)
                acc = dl.dot(weights.to(v.dtype), v[j, h, :], acc=acc)
            out[i, h, :] = acc * (1 / max_length)
    return out
