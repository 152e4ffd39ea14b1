import torch

import deuteron
import deuteron.language as dl


@deuteron.kernel
def vector_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Returns `x + y` for two vectors of one length and dtype."""
    assert x.dim() == 1, f"x must be a vector, not of shape {x.shape}"
    assert x.shape == y.shape, f"x has shape {x.shape}, but y has {y.shape}"
    assert x.dtype == y.dtype, f"x is {x.dtype}, but y is {y.dtype}"
    out = x.new_empty([x.size(0)])
    for i in dl.tile(x.size(0)):
        out[i] = x[i] + y[i]
    return out
