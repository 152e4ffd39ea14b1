import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates `q` [B, Hq, T, D] and `k` [B, Hk, T, D] by the tables `cos` and `sin` [B or 1, T, D].

    The halves a and b of the last axis become a * cos - b * sin and b * cos + a * sin.
    """
    assert q.dim() == 4 and k.dim() == 4, f"q and k need four axes, not {q.shape} and {k.shape}"
    batch, _, length, d = q.size()
    assert k.size(0) == batch and k.size(2) == length and k.size(3) == d, (
        f"q and k may differ in their heads alone, but are {q.shape} and {k.shape}"
    )
    assert d % 2 == 0, f"the last axis must have an even size, not {d}"
    assert cos.shape in ((1, length, d), (batch, length, d)), (
        f"cos must be [{batch} or 1, {length}, {d}], not {cos.shape}"
    )
    assert sin.shape == cos.shape, f"cos has shape {cos.shape}, but sin has {sin.shape}"
    assert q.dtype in FLOATS, f"q must be float16, bfloat16 or float32, not {q.dtype}"
    assert k.dtype == q.dtype, f"q is {q.dtype}, but k is {k.dtype}"
    assert cos.dtype in FLOATS and sin.dtype in FLOATS, (
        f"cos and sin must be float16, bfloat16 or float32, not {cos.dtype} and {sin.dtype}"
    )
    half = d // 2
    cos, sin = cos.expand(batch, length, d), sin.expand(batch, length, d)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    for n, t, i in dl.tile([batch, length, half]):
        # All the heads share one load of the tables, and all loads are in flight together.
        cos_a, cos_b = cos[n, None, t, i].float(), cos[n, None, t, i + half].float()
        sin_a, sin_b = sin[n, None, t, i].float(), sin[n, None, t, i + half].float()
        halves = [(x[n, :, t, i].float(), x[n, :, t, i + half].float()) for x in (q, k)]
        for (a, b), out in zip(halves, (q_out, k_out), strict=True):
            out[n, :, t, i] = a * cos_a - b * sin_a
            out[n, :, t, i + half] = b * cos_b + a * sin_b
    return q_out, k_out
