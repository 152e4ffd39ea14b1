import torch

from deuteron import ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from .vector_add import SHAPES


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return (torch.rand(shape, dtype=dtype),)


def reference(x: torch.Tensor) -> torch.Tensor:
    return by_rows(torch.exp, x)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    (n,) = shape
    return Cost(n, 2 * n * dtype.itemsize)


FORWARD = Operator(
    name="vector_exp",
    axes="N",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.vector_exp),
        eager(torch.exp),
        torch_compile(torch.exp),
        triton("vector_exp"),
    ],
    memory_bound=True,
    backward=Backward((0,), scaled(cost, 1, 1.5)),
)
