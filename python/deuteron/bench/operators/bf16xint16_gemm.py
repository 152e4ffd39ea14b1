import torch

from deuteron import ops

from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant
from . import _packed, gemm

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(19, 23, 37)],
    "aligned": [(136, 280, 200)],
    "suite": [(1, 1280, 8192), (1024, 7168, 8192), (65536, 1280, 8192)],
    "sweep": [(4**i, *layer) for i in range(9) for layer in _packed.LAYERS],
}


def inputs(shape: Shape, dtype: torch.dtype, transpose: bool) -> Args:
    m, n, k = shape
    if transpose:
        return _integers(m, k), torch.randn(k, n, dtype=dtype)
    return torch.randn(m, k, dtype=dtype), _integers(k, n)


def _integers(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def reference(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return gemm.reference(x.bfloat16(), w.bfloat16())


def cost(shape: Shape, dtype: torch.dtype, transpose: bool) -> Cost:
    return gemm.cost(shape, dtype, "tt")


def formula(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x.bfloat16() @ w.bfloat16()


FORWARD = Operator(
    name="bf16xint16_gemm",
    axes="M x N x K",
    variants=[
        Variant("", torch.bfloat16, SHAPES, {"transpose": False}),
        Variant("transpose", torch.bfloat16, {**SHAPES, "suite": []}, {"transpose": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.bf16xint16_gemm),
        eager(formula),
        torch_compile(formula),
        triton("bf16xint16_gemm"),
    ],
    fixed_formats=True,
)
