import torch

from deuteron import ops

from ..implementations import eager_and_compiled
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from . import _fp8, gemm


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


def dequantised(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> Args:
    return xq.float() * x_scale[:, None], wq.float() * w_scale[:, None], None, None, bias


def gradients(
    g: torch.Tensor,
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None,
) -> list[torch.Tensor]:
    found = _fp8.linear_gradients(g, _fp8.dequantised(xq, x_scale[:, None], g.dtype), wq, w_scale)
    return found if bias is None else [*found, g.sum(0)]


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
    implementations=_fp8.with_fast_accumulation(
        ops.fp8_gemm_rowwise, _fp8.rowwise_mm, "fp8_gemm_rowwise"
    ),
    backward=Backward(
        (0, 1, 4),
        _fp8.backward_cost,
        lambda xq, wq, *_: (len(xq), len(wq)),
        dequantised=dequantised,
        reference=lambda x, w, x_scale, w_scale, bias: gemm.reference(x, w.T, bias),
        explicit=eager_and_compiled(gradients),
    ),
)
