import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def softmax(x: torch.Tensor) -> torch.Tensor:
    """Returns the softmax of each row of the matrix `x`."""
    assert x.dim() == 2, f"x must be a matrix, not of shape {x.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    out = x.new_empty(x.size())
    if x.size(1) == 0:
        return out
    for rows in dl.tile(x.size(0)):
        values = x[rows, :].float()
        weights = torch.exp(values - values.amax(1, keepdim=True))
        out[rows, :] = weights / weights.sum(1, keepdim=True)
    return out
