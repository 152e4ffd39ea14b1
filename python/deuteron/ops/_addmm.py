import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS
from ._products import check_product, check_tensor


@deuteron.kernel(dot_precision="ieee")
def addmm(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `c + a @ b` for `c` [M, N], `a` [M, K] and `b` [K, N].

    All have one dtype. The sum is in float32, and float32 inputs keep their precision.
    """
    check_product(a, b)
    assert a.dtype in FLOATS, f"a must be float16, bfloat16 or float32, not {a.dtype}"
    assert b.dtype == a.dtype, f"a is {a.dtype}, but b is {b.dtype}"
    out = a.new_empty([a.size(0), b.size(1)])
    check_tensor("c", c, list(out.shape), a.dtype)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(a.size(1)):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc + c[i, j].float()
    return out
