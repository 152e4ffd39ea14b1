import torch

from deuteron import ops

from ..accuracy import by_rows
from ..implementations import eager, ours, pointers, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(19, 23, 37)],
    "aligned": [(264, 280, 200)],
    "suite": [(256,) * 3, (2048,) * 3, (4096,) * 3],
    "sweep": [(n,) * 3 for n in range(256, 4096 + 1, 128)],
}
# A letter for each operand, as in BLAS: "n" is column-major and "t" is row-major.
LAYOUTS = ["tn", "tt", "nn", "nt"]


def _matrix(rows: int, columns: int, dtype: torch.dtype, order: str) -> torch.Tensor:
    if order == "n":
        return torch.randn(columns, rows, dtype=dtype).T
    return torch.randn(rows, columns, dtype=dtype)


def inputs(shape: Shape, dtype: torch.dtype, layout: str) -> Args:
    m, n, k = shape
    return _matrix(m, k, dtype, layout[0]), _matrix(k, n, dtype, layout[1])


def reference(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    wide = b.double()
    product = by_rows(lambda rows: rows @ wide, a, row_elements=max(b.shape))
    return product if bias is None else product + bias


def cost(shape: Shape, dtype: torch.dtype, layout: str) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, (m * k + k * n + m * n) * dtype.itemsize)


def backward_cost(shape: Shape, dtype: torch.dtype, layout: str) -> Cost:
    m, n, k = shape
    return Cost(4 * m * n * k, (2 * m * k + 2 * k * n + m * n) * dtype.itemsize)


def result_shape(a: torch.Tensor, b: torch.Tensor, *others: object) -> Shape:
    return a.size(0), b.size(1)


def gradients(g: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    """For the rivals with quantised operands, which autograd cannot follow."""
    return [g @ b.T, a.T @ g]


FORWARD = Operator(
    name="gemm",
    axes="M x N x K",
    variants=[Variant(layout, torch.float16, SHAPES, {"layout": layout}) for layout in LAYOUTS],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.gemm),
        eager(torch.mm),
        torch_compile(torch.mm),
        triton("gemm", backward=True),
        pointers("pointer_gemm"),
    ],
    backward=Backward((0, 1), backward_cost, result_shape),
)
