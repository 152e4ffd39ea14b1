import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def vector_exp(x: torch.Tensor) -> torch.Tensor:
    """Returns `exp(x)` for a vector."""
    assert x.dim() == 1, f"x must be a vector, not of shape {x.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    out = x.new_empty([x.size(0)])
    for i in dl.tile(x.size(0)):
        out[i] = torch.exp(x[i])
    return out
