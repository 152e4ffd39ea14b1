import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# Wide rows are copied this many columns at a time, so that a repeated one is still in the cache.
RUN = 256


@deuteron.kernel
def embedding(idx: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns the rows of `weight` [V, D] that `idx` names, in the shape `[*idx.shape, D]`.

    An index outside [0, V) gives a row of NaN.
    """
    assert idx.dtype in (torch.int64, torch.int32), f"idx must be int64 or int32, not {idx.dtype}"
    assert weight.dim() == 2, f"weight must be a matrix, not of shape {weight.shape}"
    assert weight.dtype in FLOATS, (
        f"weight must be float16, bfloat16 or float32, not {weight.dtype}"
    )
    v, d = weight.size()
    tokens = idx.flatten()
    out = weight.new_empty([tokens.size(0), d])
    run = RUN if d >= 2 * RUN else max(d, 1)
    for j, i in dl.tile([d, tokens.size(0)], block_size=[run, None]):
        row = tokens[i]
        exists = ((row >= 0) & (row < v))[:, None]
        out[i, j] = torch.where(exists, dl.load(weight, [row, j], extra_mask=exists), float("nan"))
    return out.view([*idx.shape, d])
