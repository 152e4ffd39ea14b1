from collections.abc import Sequence

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS
from ._products import check_product, check_tensor


@deuteron.kernel(dot_precision="ieee")
def grouped_gemm(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns each `a[g] @ b[g]` from one launch, for `a[g]` [M_g, K] and `b[g]` [K, N].

    All have one dtype, and a group may be empty. Products accumulate in float32. Each group has
    code of its own, so compiling takes longer the more there are.
    """
    assert len(a) == len(b), f"a has {len(a)} matrices, but b has {len(b)}"
    assert len(a) > 0, "there must be at least one group"
    assert a[0].dtype in FLOATS, f"a must be float16, bfloat16 or float32, not {a[0].dtype}"
    for left, right in zip(a, b, strict=True):
        check_product(left, right)
        check_tensor("each b", right, list(b[0].shape), a[0].dtype)
        assert left.dtype == a[0].dtype, f"a holds both {a[0].dtype} and {left.dtype}"
    depth, n = b[0].size()
    outs = [left.new_empty([left.size(0), n]) for left in a]
    tallest = max(left.size(0) for left in a)
    for group, i, j in dl.tile([len(a), tallest, n], block_size=[1, None, None]):
        for g, out in enumerate(outs):
            if group.begin == g and i.begin < out.size(0):
                inside = (i.index < out.size(0))[:, None]
                acc = dl.zeros([i, j], dtype=torch.float32)
                for k in dl.tile(depth):
                    acc = dl.dot(dl.load(a[g], [i, k], extra_mask=inside), b[g][k, j], acc=acc)
                dl.store(out, [i, j], acc, extra_mask=inside)
    return outs
