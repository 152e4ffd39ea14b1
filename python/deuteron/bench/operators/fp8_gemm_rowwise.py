import torch

from deuteron import ops

from ..model import Args, Cost, Operator, Shape, Variant
from . import _fp8


def inputs(shape: Shape, dtype: torch.dtype, bias: bool) -> Args:
    m, n, k = shape
    xq, x_scale = _fp8.quantised(_fp8.normal(m, k))
    wq, w_scale = _fp8.quantised(_fp8.normal(n, k))
    return xq, wq, x_scale, w_scale, torch.randn(n, dtype=dtype) if bias else None


def reference(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    product = _fp8.exact_product(xq, wq, x_scale, w_scale)
    return product if bias is None else product.add_(bias)


def cost(shape: Shape, dtype: torch.dtype, bias: bool) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, m * k + n * k + 4 * (m + n) + 2 * m * n)


FORWARD = Operator(
    name="fp8_gemm_rowwise",
    axes="M x N x K",
    variants=[
        Variant("", torch.bfloat16, _fp8.SHAPES, {"bias": False}),
        Variant("bias", torch.bfloat16, _fp8.SHAPES, {"bias": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=_fp8.with_fast_accumulation(ops.fp8_gemm_rowwise, _fp8.rowwise_mm),
)
