import torch
import torch.nn.functional as F

from deuteron import ops

from ..model import Args, Cost, Operator, Shape, Variant
from . import _fp8

EPS = 1e-5


def inputs(shape: Shape, dtype: torch.dtype, gated: bool) -> Args:
    m, n, k = shape
    x1, x2 = torch.randn(m, k, dtype=dtype), torch.randn((m, k) if gated else (k,), dtype=dtype)
    return x1, x2, *_fp8.quantised(_fp8.normal(n, k))


def produced(x1: torch.Tensor, x2: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The quantised rows, and their scales."""
    x = x1.float()
    return _fp8.quantised((F.silu(x) if x2.dim() == 2 else F.rms_norm(x, x2.shape, eps=EPS)) * x2)


def reference(
    x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    hq, h_scale = produced(x1, x2)
    return _fp8.exact_product(hq, wq, h_scale, w_scale)


def cost(shape: Shape, dtype: torch.dtype, gated: bool) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, (4 if gated else 2) * m * k + n * k + 2 * m * n)


def formula(
    x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    hq, h_scale = produced(x1, x2)
    return _fp8.rowwise_mm(hq, wq, h_scale, w_scale)


FORWARD = Operator(
    name="fp8_fused_quant_gemm_rowwise",
    axes="M x N x K",
    variants=[
        Variant("rms_norm", torch.bfloat16, _fp8.SHAPES, {"gated": False}),
        Variant("silu_mul", torch.bfloat16, _fp8.SHAPES, {"gated": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=_fp8.with_fast_accumulation(ops.fp8_fused_quant_gemm_rowwise, formula),
)
