import math

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel(dot_precision="ieee")
def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: dl.constexpr = False
) -> torch.Tensor:
    """Returns `softmax(q @ k.mT / sqrt(D)) @ v` for `q` [B, H, Sq, D] and `k`, `v` [B, H, Sk, D].

    With `causal`, query i sees the keys j <= i. The score matrix never reaches memory.
    """
    assert q.dim() == 4 and k.dim() == 4, f"q and k need four axes, not {q.shape} and {k.shape}"
    batch, heads, queries, _ = q.size()
    keys = k.size(2)
    d = dl.specialize(q.size(3))
    assert k.size(0) == batch and k.size(1) == heads and k.size(3) == d, (
        f"q of shape {q.shape} and k of shape {k.shape} may differ in length alone"
    )
    assert v.shape == k.shape, f"k has shape {k.shape}, but v has {v.shape}"
    assert keys > 0 and d > 0, f"k of shape {k.shape} has nothing to attend to"
    assert q.dtype in FLOATS, f"q must be float16, bfloat16 or float32, not {q.dtype}"
    assert k.dtype == q.dtype and v.dtype == q.dtype, (
        f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
    )
    scale = 1 / math.sqrt(d)
    out = q.new_empty(q.size())
    for b, h, i in dl.tile([batch, heads, queries], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        top = dl.full([i], float("-inf"), dtype=torch.float32)
        total = dl.zeros([i], dtype=torch.float32)
        acc = dl.zeros([i, d], dtype=torch.float32)
        visible = keys
        if causal:
            visible = min(i.end, keys)
        for j in dl.tile(visible):
            scores = dl.dot(query, k[b.begin, h.begin, j, :].T) * scale
            if causal:
                scores = torch.where(i.index[:, None] >= j.index[None, :], scores, float("-inf"))
            new_top = torch.maximum(top, scores.amax(1))
            alpha = torch.exp(top - new_top)
            weights = torch.exp(scores - new_top[:, None])
            total = total * alpha + weights.sum(1)
            acc = dl.dot(weights.to(v.dtype), v[b.begin, h.begin, j, :], acc=acc * alpha[:, None])
            top = new_top
        out[b.begin, h.begin, i, :] = acc / total[:, None]
    return out
