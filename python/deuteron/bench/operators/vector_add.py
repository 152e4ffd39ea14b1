import torch

from deuteron import ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(1003,)],
    "aligned": [(10_000,)],
    "suite": [(2**12,), (2**20,), (2**27,)],
    "sweep": [(2**i,) for i in range(12, 28)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return torch.rand(shape, dtype=dtype), torch.rand(shape, dtype=dtype)


def reference(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return by_rows(torch.add, x, y)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    (n,) = shape
    return Cost(n, 3 * n * dtype.itemsize)


FORWARD = Operator(
    name="vector_add",
    axes="N",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.vector_add),
        eager(torch.add),
        torch_compile(torch.add),
        triton("vector_add"),
    ],
    memory_bound=True,
    backward=Backward((0, 1), scaled(cost, 0, 1)),
)
