import torch
import torch.nn.functional as F

from deuteron import ops

from ..implementations import eager_and_compiled
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from . import _fp8, gemm

EPS = 1e-5


def inputs(shape: Shape, dtype: torch.dtype, gated: bool) -> Args:
    m, n, k = shape
    x1, x2 = torch.randn(m, k, dtype=dtype), torch.randn((m, k) if gated else (k,), dtype=dtype)
    return x1, x2, *_fp8.quantised(_fp8.normal(n, k))


def producer(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    x = x1.float()
    return (F.silu(x) if x2.dim() == 2 else F.rms_norm(x, x2.shape, eps=EPS)) * x2


def reference(
    x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    hq, h_scale = _fp8.quantised(producer(x1, x2))
    return _fp8.exact_product(hq, wq, h_scale, w_scale)


def cost(shape: Shape, dtype: torch.dtype, gated: bool) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, (4 if gated else 2) * m * k + n * k + 2 * m * n)


def formula(
    x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    hq, h_scale = _fp8.quantised(producer(x1, x2))
    return _fp8.rowwise_mm(hq, wq, h_scale, w_scale)


def straight_through(x1: torch.Tensor, x2: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    h = producer(x1, x2)
    hq, h_scale = _fp8.quantised(h.detach())
    return gemm.reference(hq.float() * h_scale[:, None] + (h - h.detach()), w.T)


def gradients(
    g: torch.Tensor, x1: torch.Tensor, x2: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> list[torch.Tensor]:
    h, pullback = torch.func.vjp(producer, x1, x2)[:2]
    hq, h_scale = _fp8.quantised(h)
    dh, dw = _fp8.linear_gradients(g, _fp8.dequantised(hq, h_scale[:, None], g.dtype), wq, w_scale)
    return [*pullback(dh.float()), dw]


def backward_cost(shape: Shape, dtype: torch.dtype, gated: bool) -> Cost:
    m, n, k = shape
    return Cost(4 * m * n * k, (8 if gated else 4) * m * k + 3 * n * k + 2 * m * n)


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
    implementations=_fp8.with_fast_accumulation(
        ops.fp8_fused_quant_gemm_rowwise, formula, "fp8_fused_quant_gemm_rowwise"
    ),
    backward=Backward(
        (0, 1, 2),
        backward_cost,
        lambda x1, x2, wq, w_scale: (len(x1), len(wq)),
        dequantised=lambda x1, x2, wq, w_scale: (x1, x2, wq.float() * w_scale[:, None]),
        reference=straight_through,
        explicit=eager_and_compiled(gradients),
    ),
)
