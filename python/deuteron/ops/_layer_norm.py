import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5
) -> torch.Tensor:
    """Brings each row of `x` [M, N] to mean 0 and variance 1, then applies `weight` and `bias` [N].

    The variance is the biased one. The result has the dtype of `x`.
    """
    assert x.dim() == 2, f"x must be a matrix, not of shape {x.shape}"
    m, n = x.size()
    assert weight.dim() == 1 and weight.size(0) == n, f"weight must be [{n}], not {weight.shape}"
    assert bias.shape == weight.shape, f"bias must be [{n}], not {bias.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert weight.dtype == x.dtype or weight.dtype == torch.float32, (
        f"weight must be float32 or, like x, {x.dtype}, not {weight.dtype}"
    )
    assert bias.dtype == weight.dtype, f"weight is {weight.dtype}, but bias is {bias.dtype}"
    out = x.new_empty([m, n])
    for rows in dl.tile(m):
        values = x[rows, :].float()
        centered = values - values.mean(1, keepdim=True)
        scale = torch.rsqrt((centered * centered).mean(1, keepdim=True) + eps)
        out[rows, :] = centered * scale * weight[None, :].float() + bias[None, :].float()
    return out
