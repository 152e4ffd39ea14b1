import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Divides each row of `x` [M, H] by its root mean square, and scales it by `weight` [H].

    As in Llama, the row is rounded to the dtype of `x` before it meets the weight, and the result
    has the wider of their dtypes.
    """
    assert x.dim() == 2, f"x must be a matrix, not of shape {x.shape}"
    m, h = x.size()
    assert weight.dim() == 1 and weight.size(0) == h, f"weight must be [{h}], not {weight.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert weight.dtype == x.dtype or weight.dtype == torch.float32, (
        f"weight must be float32 or, like x, {x.dtype}, not {weight.dtype}"
    )
    out = torch.empty([m, h], dtype=weight.dtype, device=x.device)
    for rows in dl.tile(m):
        values = x[rows, :].float()
        scale = torch.rsqrt((values * values).mean(1, keepdim=True) + eps)
        out[rows, :] = (values * scale).to(x.dtype) * weight[None, :]
    return out
