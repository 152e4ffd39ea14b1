"""Products of 8-bit floats.

`fast_math` leaves a sum over K in Hopper's tensor cores, which keep about 14 bits of it. That is
`use_fast_accum` of `torch._scaled_mm`.
"""

from typing import Any

import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS
from ._products import check_product, check_tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128


def check_operands(a: torch.Tensor, b: torch.Tensor, b_axis: int) -> None:
    check_product(a, b, b_axis)
    assert a.dtype == FP8 and b.dtype == FP8, (
        f"the operands must be float8_e4m3fn, not {a.dtype} and {b.dtype}"
    )


def _dequantised(q: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Its gradient goes to `q` as it is, and none to the scale."""
    return dl.straight_through((q.float() * scale).to(dtype), q.to(dtype))


def _scaled_product(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    tiles: tuple[Any, Any],
    dtype: torch.dtype,
) -> torch.Tensor:
    """A tile of `x @ w.T`, with a scale for each row of each, or with one for all.

    It has the gradient of the product of operands that are dequantised to `dtype`. That product
    itself is never computed.
    """

    def of_rows(scale: torch.Tensor, rows: Any) -> torch.Tensor:
        return scale[rows][:, None] if scale.dim() else dl.load(scale, [])

    i, j = tiles
    acc = like = dl.zeros([i, j], dtype=torch.float32)
    for k in dl.tile(x.size(1)):
        left, right = x[i, k], w[j, k]
        acc = dl.dot(left, right.T, acc=acc)
        left = _dequantised(left, of_rows(x_scale, i), dtype)
        right = _dequantised(right, of_rows(w_scale, j), dtype)
        like = dl.dot(left, right.T, acc=like)
    if x_scale.dim():
        return dl.straight_through(acc * x_scale[i][:, None] * w_scale[j][None, :], like)
    return dl.straight_through(acc * (dl.load(x_scale, []) * dl.load(w_scale, [])), like)


@deuteron.kernel(fast_math=True)
def fp8_gemm(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> torch.Tensor:
    """Returns `scale_a * scale_b * (a @ b)` for e4m3 `a` [M, K] and `b` [K, N].

    The scales are float32. With one number in each, the result is float16; with the shapes [M, 1]
    and [1, N] it is bfloat16. Accumulation is fast, and `b` is best column-major.
    """
    check_operands(a, b, 0)
    m, n = a.size(0), b.size(1)
    by_rows = scale_a.dim() == 2
    check_tensor("scale_a", scale_a, [m, 1] if by_rows else [], torch.float32)
    check_tensor("scale_b", scale_b, [1, n] if by_rows else [], torch.float32)
    w, scales = b.T, (scale_a[:, 0], scale_b[0]) if by_rows else (scale_a, scale_b)
    out = a.new_empty([m, n], dtype=torch.bfloat16 if by_rows else torch.float16)
    for i, j in dl.tile([m, n]):
        out[i, j] = _scaled_product(a, w, *scales, (i, j), out.dtype)
    return out


@deuteron.kernel(fast_math=True)
def fp8_gemm_rowwise(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `x @ w.T + bias` in bfloat16, for e4m3 `xq` [M, K] and `wq` [N, K].

    Their rows are multiplied by the float32 `x_scale` [M] and `w_scale` [N]. The optional `bias`
    [N] is bfloat16. Accumulation is fast.
    """
    check_operands(xq, wq, 1)
    m, n = xq.size(0), wq.size(0)
    check_tensor("x_scale", x_scale, [m], torch.float32)
    check_tensor("w_scale", w_scale, [n], torch.float32)
    if bias is not None:
        check_tensor("bias", bias, [n], torch.bfloat16)
    out = xq.new_empty([m, n], dtype=torch.bfloat16)
    for i, j in dl.tile([m, n]):
        acc = _scaled_product(xq, wq, x_scale, w_scale, (i, j), out.dtype)
        if bias is not None:
            acc = acc + bias[j].float()[None, :]
        out[i, j] = acc
    return out


@deuteron.kernel
def fp8_gemm_blockwise(
    xq: torch.Tensor, wq: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    """Returns `x @ w.T` in bfloat16, for e4m3 `xq` [M, K] and `wq` [N, K].

    Each block of 128 x 128 is multiplied by its element of the float32 `x_scale` or `w_scale`;
    blocks at the edges may be partial. The blocks' products are summed in float32.
    """
    check_operands(xq, wq, 1)
    m, n, depth = xq.size(0), wq.size(0), xq.size(1)
    blocks = deuteron.cdiv(depth, BLOCK)
    check_tensor("x_scale", x_scale, [deuteron.cdiv(m, BLOCK), blocks], torch.float32)
    check_tensor("w_scale", w_scale, [deuteron.cdiv(n, BLOCK), blocks], torch.float32)
    out = xq.new_empty([m, n], dtype=torch.bfloat16)
    for i, j in dl.tile([m, n], block_size=[None, BLOCK]):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(depth, block_size=BLOCK):
            # These loads are in flight while the dot runs.
            left, right = x_scale[i.index // BLOCK, k.id], w_scale[j.id, k.id]
            acc = acc + dl.dot(xq[i, k], wq[j, k].T) * (left * right)[:, None]
        out[i, j] = acc
    return out


@deuteron.kernel(fast_math=True)
def fp8_gemm_rowwise_grouped(
    a: torch.Tensor,
    b: torch.Tensor,
    m_sizes: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
) -> torch.Tensor:
    """Returns `fp8_gemm_rowwise` of each group of rows with its own weight, as bfloat16 [M, N].

    `a` [M, K] holds the groups in order, and `b` [G * N, K] their weights. The int32 `m_sizes` [G]
    counts each group's rows, and is read on the device alone. The counts should add up to M: rows
    beyond their sum are left unset, rows beyond M are dropped, and a negative count means 0.
    """
    check_operands(a, b, 1)
    m, groups = a.size(0), m_sizes.numel()
    check_tensor("m_sizes", m_sizes, [groups], torch.int32)
    assert groups > 0, "there must be at least one group"
    assert b.size(0) % groups == 0, f"{groups} groups cannot share the {b.size(0)} rows of b"
    check_tensor("a_scale", a_scale, [m], torch.float32)
    check_tensor("b_scale", b_scale, [b.size(0)], torch.float32)
    n = b.size(0) // groups
    weights, scales = b.view(groups, n, b.size(1)), b_scale.view(groups, n)
    out = a.new_empty([m, n], dtype=torch.bfloat16)
    for g in dl.grid(groups):
        start = end = 0
        for earlier in range(g + 1):
            start = end
            end += min(max(int(m_sizes[earlier]), 0), m - end)
        for i, j in dl.tile([start, 0], [end, n]):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(a.size(1)):
                acc = dl.dot(a[i, k], weights[g, j, k].T, acc=acc)
            out[i, j] = acc * a_scale[i][:, None] * scales[g, j][None, :]
    return out


@deuteron.kernel(fast_math=True)
def fp8_fused_quant_gemm_rowwise(
    x1: torch.Tensor,
    x2: torch.Tensor,
    wq: torch.Tensor,
    w_scale: torch.Tensor,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Computes `h` from `x1` [M, K], quantises its rows, and returns their `fp8_gemm_rowwise`.

    If `x2` is a weight [K], then `h = rms_norm(x1, eps) * x2`; if it is [M, K], then
    `h = silu(x1) * x2`. `h` is float32, and each row is scaled to a largest magnitude of 448.
    """
    check_product(x1, wq, 1)
    (m, depth), n = x1.size(), wq.size(0)
    assert depth > 0, "rows without elements cannot be quantised"
    assert x1.dtype in FLOATS, f"x1 must be float16, bfloat16 or float32, not {x1.dtype}"
    assert wq.dtype == FP8, f"wq must be float8_e4m3fn, not {wq.dtype}"
    check_tensor("x2", x2, [depth] if x2.dim() == 1 else [m, depth], x1.dtype)
    check_tensor("w_scale", w_scale, [n], torch.float32)
    hq, h_scale = wq.new_empty([m, depth]), w_scale.new_empty([m])
    out = wq.new_empty([m, n], dtype=torch.bfloat16)
    for i in dl.tile(m):
        x = x1[i, :].float()
        if x2.dim() == 1:
            h = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * x2[None, :].float()
        else:
            h = F.silu(x) * x2[i, :].float()
        largest = h.abs().amax(-1).clamp(min=1e-12)
        hq[i, :] = dl.straight_through(h * (FP8_MAX / largest)[:, None], h)
        h_scale[i] = largest / FP8_MAX
    dl.barrier()
    for i, j in dl.tile([m, n]):
        out[i, j] = _scaled_product(hq, wq, h_scale, w_scale, (i, j), out.dtype)
    return out
