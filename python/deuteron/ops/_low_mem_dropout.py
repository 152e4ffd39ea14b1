import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel
def low_mem_dropout(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """Zeroes each element of the vector `x` with probability `p`, and divides the rest by 1 - p.

    No mask is stored: whether an element is kept follows from `seed` and its position alone.
    """
    assert x.dim() == 1, f"x must be a vector, not of shape {x.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert p >= 0 and p <= 1, f"p must be from 0 to 1, not {p}"
    n = x.size(0)
    scale = 1 / (1 - p) if p < 1 else 0.0
    out = x.new_empty([n])
    # The generator makes four numbers at a time. A call for each element would outlast the loads.
    for quad in dl.tile((n + 3) // 4):
        chance = torch.stack(dl.rand4x(seed, quad.index), dim=1)
        i = 4 * quad.index[:, None] + dl.arange(4)[None, :]
        kept = dl.load(x, [i], extra_mask=i < n).float() * scale
        dl.store(out, [i], torch.where(chance >= p, kept, 0.0), extra_mask=i < n)
    return out
