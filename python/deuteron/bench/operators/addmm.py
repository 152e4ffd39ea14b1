import torch

from deuteron import ops

from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from . import gemm

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(19, 23, 37)],
    "aligned": [(264, 280, 200)],
    "suite": [(m, 512, 1536) for m in (15168, 27456, 36032)],
    "sweep": [(m, 512, 1536) for m in (*range(15168, 36032, 512), 36032)],
}


def inputs(shape: Shape, dtype: torch.dtype, layout: str) -> Args:
    return torch.randn(shape[:2], dtype=dtype), *gemm.inputs(shape, dtype, layout)


def reference(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return gemm.reference(a, b, c)


def cost(shape: Shape, dtype: torch.dtype, layout: str) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k + m * n, (m * k + k * n + 2 * m * n) * dtype.itemsize)


def backward_cost(shape: Shape, dtype: torch.dtype, layout: str) -> Cost:
    m, n, k = shape
    return Cost(4 * m * n * k, 2 * (m * k + k * n + m * n) * dtype.itemsize)


FORWARD = Operator(
    name="addmm",
    axes="M x N x K",
    variants=[
        Variant("", torch.float16, SHAPES, {"layout": "tt"}),
        Variant(
            "col_major",
            torch.float16,
            {name: SHAPES[name] for name in ("aligned", "sweep")},
            {"layout": "tn"},
        ),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.addmm),
        eager(torch.addmm),
        torch_compile(torch.addmm),
        triton("addmm", backward=True),
    ],
    backward=Backward((0, 1, 2), backward_cost),
)
