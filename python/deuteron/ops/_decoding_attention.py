import math

import torch

import deuteron
import deuteron.language as dl

from ._attention import check_dtypes, empty_average, group_size


@deuteron.kernel(dot_precision="ieee")
def decoding_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache_seqlens: torch.Tensor
) -> torch.Tensor:
    """Attention of the last tokens, `q` [B, Sq, Hq, D], to the caches `k`, `v` [B, Smax, Hkv, D].

    Sequence b has `n = cache_seqlens[b]` entries, at most Smax, and those past them may hold
    anything. Query i sees the keys j <= n - Sq + i, or gets zeros if there are none. Head h reads
    the cache head `h // (Hq / Hkv)`.
    """
    group = group_size(q, k, v, head_axis=2)
    check_dtypes(q, k, v)
    batch, queries, _, d = q.size()
    assert cache_seqlens.shape == (batch,), (
        f"cache_seqlens must be [{batch}], not {cache_seqlens.shape}"
    )
    assert cache_seqlens.dtype in (torch.int32, torch.int64), (
        f"cache_seqlens must be int32 or int64, not {cache_seqlens.dtype}"
    )
    scale = 1 / math.sqrt(dl.specialize(d))
    out = q.new_empty([*q.shape[:3], v.size(3)])
    # All the queries that read one cache head are the rows of one product, so it is read once.
    for b, h, r in dl.tile([batch, k.size(2), queries * group], block_size=[1, 1, None]):
        i = r.index[:, None] // group
        head = h.begin * group + r.index[:, None] % group
        query = q[b.begin, i, head, dl.arange(d)[None, :]]
        length = cache_seqlens[b.begin].clamp(0, k.size(1)).to(i.dtype)
        average = empty_average(r, v.size(3))
        for j in dl.tile(length):
            scores = dl.dot(query, k[b.begin, j, h.begin, :].T) * scale
            if j.end > length - queries + 1:
                scores = torch.where(j.index[None, :] <= length - queries + i, scores, -math.inf)
            average = average.add(scores, v[b.begin, j, h.begin, :])
        out[b.begin, i, head, dl.arange(v.size(3))[None, :]] = average.result_or_zeros()
    return out
