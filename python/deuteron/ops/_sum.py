import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# A long vector is summed in parts of this size, by all of the device. Unlike atomic additions, a
# second loop over the parts gives the same bits on each call.
PART = 8192


@deuteron.kernel
def sum(x: torch.Tensor, dim: dl.constexpr = -1) -> torch.Tensor:
    """Sums `x` over the axis `dim`, which the result lacks.

    `x` is a vector, a matrix (either axis), or has three axes (the middle one).
    """
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert dim >= -x.dim() and dim < x.dim(), f"x of shape {x.shape} has no axis {dim}"
    axis = dim % x.dim()
    if x.dim() == 1 and x.size(0) > 16 * PART:
        parts = torch.empty([(x.size(0) + PART - 1) // PART], dtype=torch.float32, device=x.device)
        out = x.new_empty([])
        for part in dl.tile(x.size(0), block_size=PART):
            parts[part.id] = x[part].float().sum(0)
        for _ in dl.grid(1):
            dl.store(out, [], parts[:].sum(0))
    elif x.dim() == 1:
        out = x.new_empty([])
        for _ in dl.grid(1):
            dl.store(out, [], x[:].sum(0))
    elif x.dim() == 2 and axis == 0:
        out = x.new_empty([x.size(1)])
        for columns in dl.tile(x.size(1)):
            out[columns] = x[:, columns].sum(0)
    elif x.dim() == 2:
        out = x.new_empty([x.size(0)])
        for rows in dl.tile(x.size(0)):
            out[rows] = x[rows, :].sum(1)
    else:
        assert x.dim() == 3 and axis == 1, "beyond two axes, only the middle of three is summed"
        out = x.new_empty([x.size(0), x.size(2)])
        for rows, columns in dl.tile(out.size()):
            out[rows, columns] = x[rows, :, columns].sum(1)
    return out
