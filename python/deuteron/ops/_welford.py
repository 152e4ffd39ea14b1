import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# The part of a row that is summarised at once. The first stays on chip; the rest are loaded again.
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
    first = min(d, CHUNK)
    out = x.new_empty([s, d])
    for rows in dl.tile(s):
        values = x[rows, :first].float()
        mean = values.mean(1, keepdim=True)
        centered = values - mean
        squares = (centered * centered).sum(1, keepdim=True)
        for j in dl.tile(first, d, block_size=CHUNK):
            chunk, count = x[rows, j].float(), j.end - j.begin
            chunk_mean = chunk.sum(1, keepdim=True) / count
            step, share = chunk_mean - mean, count / j.end
            mean = mean + step * share
            squares = squares + (chunk - chunk_mean).square().sum(1, keepdim=True)
            squares = squares + step * step * (j.begin * share)
        scale = torch.rsqrt(squares / d + eps)
        normal = (values - mean) * scale
        out[rows, :first] = normal * weight[None, :first].float() + bias[None, :first].float()
        for j in dl.tile(first, d, block_size=CHUNK):
            rest = (x[rows, j].float() - mean) * scale
            out[rows, j] = rest * weight[None, j].float() + bias[None, j].float()
    return out
