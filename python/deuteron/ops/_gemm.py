import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


@deuteron.kernel(dot_precision="ieee")
def gemm(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns `a @ b + bias` for `a` [M, K], `b` [K, N] and an optional `bias` [N].

    All have one dtype. Products accumulate in float32, and float32 inputs keep their precision.
    """
    assert a.dim() == 2 and b.dim() == 2, f"a and b must be matrices, not {a.shape} and {b.shape}"
    m, depth = a.size()
    n = b.size(1)
    assert b.size(0) == depth, f"a has {depth} columns, but b has {b.size(0)} rows"
    assert a.dtype in FLOATS, f"a must be float16, bfloat16 or float32, not {a.dtype}"
    assert b.dtype == a.dtype, f"a is {a.dtype}, but b is {b.dtype}"
    if bias is not None:
        assert bias.dim() == 1 and bias.size(0) == n, f"bias must be [{n}], not {bias.shape}"
        assert bias.dtype == a.dtype, f"a is {a.dtype}, but bias is {bias.dtype}"
    out = a.new_empty([m, n])
    for i, j in dl.tile([m, n]):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(depth):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        if bias is not None:
            acc = acc + bias[None, j].float()
        out[i, j] = acc
    return out
