"""Dense and causal attention, and the operators that differ from it in a scale, dtype or mask."""

import math
from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._attention import check_dtypes, check_shapes, empty_average


def _attend(
    query: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tiles: tuple[Any, Any, Any],
    scale: float,
    causal: bool,
) -> torch.Tensor:
    """The result for one tile of queries."""
    b, h, i = tiles
    average = empty_average(i, v.size(3))
    for j in dl.tile(min(i.end, k.size(2)) if causal else k.size(2)):
        scores = dl.dot(query, k[b.begin, h.begin, j, :].T) * scale
        if causal:
            scores = torch.where(i.index[:, None] >= j.index[None, :], scores, -math.inf)
        average = average.add(scores, v[b.begin, h.begin, j, :])
    return average.result()


@deuteron.kernel(dot_precision="ieee")
def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: dl.constexpr = False
) -> torch.Tensor:
    """Returns `softmax(q @ k.mT / sqrt(D)) @ v` for `q` [B, H, Sq, D] and `k`, `v` [B, H, Sk, D].

    With `causal`, query i sees the keys j <= i. The score matrix never reaches memory.
    """
    check_shapes(q, k, v)
    check_dtypes(q, k, v)
    scale = 1 / math.sqrt(dl.specialize(q.size(3)))
    out = q.new_empty(q.size())
    for b, h, i in dl.tile(q.shape[:3], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        out[b.begin, h.begin, i, :] = _attend(query, k, v, (b, h, i), scale, causal)
    return out


@deuteron.kernel(dot_precision="ieee")
def blackwell_attentions(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: dl.constexpr = False,
    scale: dl.constexpr = 1.3,
) -> torch.Tensor:
    """`flash_attention` with a given `scale` in place of `1 / sqrt(D)`.

    The name is TritonBench's. No instruction of Blackwell's own is used.
    """
    check_shapes(q, k, v)
    check_dtypes(q, k, v)
    out = q.new_empty(q.size())
    for b, h, i in dl.tile(q.shape[:3], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        out[b.begin, h.begin, i, :] = _attend(query, k, v, (b, h, i), scale, causal)
    return out


@deuteron.kernel(fast_math=True)  # Lets the tensor cores keep the sums of fp8 products.
def fp8_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: dl.constexpr = False
) -> torch.Tensor:
    """`flash_attention` of `float8_e4m3fn` tensors without scales. Returns bfloat16.

    The softmax's weights are rounded to fp8 too. It is fastest if `v` is contiguous along Sk.
    """
    check_shapes(q, k, v)
    assert q.dtype == torch.float8_e4m3fn and k.dtype == q.dtype and v.dtype == q.dtype, (
        f"q, k and v must be float8_e4m3fn, not {q.dtype}, {k.dtype} and {v.dtype}"
    )
    scale = 1 / math.sqrt(dl.specialize(q.size(3)))
    out = q.new_empty(q.size(), dtype=torch.bfloat16)
    for b, h, i in dl.tile(q.shape[:3], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        out[b.begin, h.begin, i, :] = _attend(query, k, v, (b, h, i), scale, causal)
    return out


@deuteron.kernel(dot_precision="ieee")
def template_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bound: dl.constexpr = 1024
) -> torch.Tensor:
    """Returns `softmax(q @ k.mT) @ v`, unscaled, for `q` [B, H, Sq, D] and `k`, `v` [B, H, Sk, D].

    Query i sees the keys j <= i, and the tokens up to and including `bound` all see each other.
    """
    check_shapes(q, k, v)
    check_dtypes(q, k, v)
    out = q.new_empty(q.size())
    for b, h, i in dl.tile(q.shape[:3], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        average = empty_average(i, v.size(3))
        for j in dl.tile(k.size(2)):
            scores = dl.dot(query, k[b.begin, h.begin, j, :].T)
            # Every query sees the prefix: those after it do so by the causal rule.
            kept = (j.index[None, :] <= i.index[:, None]) | (j.index[None, :] <= bound)
            average = average.add(torch.where(kept, scores, -math.inf), v[b.begin, h.begin, j, :])
        out[b.begin, h.begin, i, :] = average.result()
    return out
