import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# The longest part of a row that is summarised at once. A row within it is loaded only once.
CHUNK = 8192


@deuteron.kernel
def welford(
    weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor, eps: float = 1e-5
) -> torch.Tensor:
    """Layer norm of the rows of `x` [S, D], with `weight` and `bias` [D].

    The mean and the biased variance come from one pass, by Welford's update for each chunk.
    """
    assert x.dim() == 2, f"x must be a matrix, not of shape {x.shape}"
    s, d = x.size()
    assert weight.shape == (d,), f"weight must be [{d}], not {weight.shape}"
    assert bias.shape == (d,), f"bias must be [{d}], not {bias.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert weight.dtype in (x.dtype, torch.float32), (
        f"weight must be float32 or, like x, {x.dtype}, not {weight.dtype}"
    )
    assert bias.dtype == weight.dtype, f"weight is {weight.dtype}, but bias is {bias.dtype}"
    chunk = max(1, min(d, CHUNK))
    out = x.new_empty([s, d])
    for rows in dl.tile(s):
        mean = dl.zeros([rows], dtype=torch.float32)
        squares = dl.zeros([rows], dtype=torch.float32)
        for j in dl.tile(d, block_size=chunk):
            values = x[rows, j].float()
            count = j.end - j.begin
            chunk_mean = values.sum(1) / count
            centered, step = values - chunk_mean[:, None], chunk_mean - mean
            share = count / j.end
            mean = mean + step * share
            squares = squares + (centered * centered).sum(1) + step * step * (j.begin * share)
        scale = torch.rsqrt(squares / d + eps)
        for j in dl.tile(d, block_size=chunk):
            normal = (x[rows, j].float() - mean[:, None]) * scale[:, None]
            out[rows, j] = normal * weight[None, j].float() + bias[None, j].float()
    return out
