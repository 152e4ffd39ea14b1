import torch

from deuteron import ops

from ..accuracy import TOLERANCES
from ..implementations import eager_and_compiled
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from . import _fp8, gemm

SHAPES: dict[str, list[Shape]] = {
    **_fp8.SHAPES,
    "suite": [(n,) * 3 for n in (1024, 4096, 12288)],
    "sweep": [(quarters << i,) * 3 for i in range(8, 13) for quarters in range(4, 8)],
}


def inputs(shape: Shape, dtype: torch.dtype, rowwise: bool) -> Args:
    m, n, k = shape
    scales = [torch.ones(size if rowwise else ()) for size in [(m, 1), (1, n)]]
    return torch.randn(m, k).to(_fp8.FP8), torch.randn(n, k).to(_fp8.FP8).T, *scales


def reference(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> torch.Tensor:
    scales = scale_a.flatten().expand(a.size(0)), scale_b.flatten().expand(b.size(1))
    return _fp8.exact_product(a, b.T, *scales)


def cost(shape: Shape, dtype: torch.dtype, rowwise: bool) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, m * k + k * n + 2 * m * n)


def gradients(
    g: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> list[torch.Tensor]:
    return gemm.gradients(
        g, _fp8.dequantised(a, scale_a, g.dtype), _fp8.dequantised(b, scale_b, g.dtype)
    )


FORWARD = Operator(
    name="fp8_gemm",
    axes="M x N x K",
    variants=[
        Variant(
            "tensorwise", torch.float16, SHAPES, {"rowwise": False}, TOLERANCES[torch.bfloat16]
        ),
        Variant("rowwise", torch.bfloat16, SHAPES, {"rowwise": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=_fp8.with_fast_accumulation(ops.fp8_gemm, _fp8.scaled_mm, "fp8_gemm"),
    backward=Backward(
        (0, 1),
        _fp8.backward_cost,
        gemm.result_shape,
        dequantised=lambda a, b, scale_a, scale_b: (a.float() * scale_a, b.float() * scale_b),
        reference=gemm.reference,
        explicit=eager_and_compiled(gradients),
    ),
)
