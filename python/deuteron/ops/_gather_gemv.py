import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# Rows are read in runs that are long enough for memory to stream, even if they are of bytes.
RUN = 1024


@deuteron.kernel
def gather_gemv(w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Returns `w[idx] @ x` [J, R] for `w` [E, R, C], `idx` [J] and `x` [C], in the dtype of `x`.

    `w` is int8 or like `x`. A negative index counts from the end; one out of range gives NaN.
    """
    assert w.dim() == 3, f"w must have three axes, not the shape {w.shape}"
    count, r, c = w.size()
    assert idx.dim() == 1, f"idx must be a vector, not of shape {idx.shape}"
    assert idx.dtype in (torch.int64, torch.int32), f"idx must be int64 or int32, not {idx.dtype}"
    assert x.shape == (c,), f"x must be [{c}], not {x.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert w.dtype in (torch.int8, x.dtype), f"w must be int8 or, like x, {x.dtype}, not {w.dtype}"
    assert count > 0, "w has no matrix to choose"
    out = x.new_empty([idx.size(0), r])
    for j, rows in dl.tile(out.size(), block_size=[1, None]):
        chosen = idx[j.begin]
        exists = (chosen >= -count) & (chosen < count)
        matrix = torch.where(exists, chosen, 0).int() % count
        total = dl.zeros([rows], dtype=torch.float32)
        for k in dl.tile(c, block_size=max(1, min(c, RUN))):
            total = total + (w[matrix, rows, k].float() * x[None, k].float()).sum(1)
        out[j.begin, rows] = torch.where(exists, total, float("nan"))
    return out
