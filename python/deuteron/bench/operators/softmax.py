import torch

from deuteron import ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 37)],
    "aligned": [(70, 520)],
    "suite": [(4096, 256), (4096, 4096), (4096, 12672)],
    "sweep": [(4096, n) for n in range(256, 12672 + 1, 128)],
}
LONG_ROWS: dict[str, list[Shape]] = {
    "aligned": [(3, 40_000)],
    "suite": [(1024, 131072)],
    "sweep": [(1024, 2**i) for i in range(14, 19)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return (torch.randn(shape, dtype=dtype),)


def formula(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, 1)


def reference(x: torch.Tensor) -> torch.Tensor:
    return by_rows(formula, x)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    m, n = shape
    return Cost(5 * m * n, 2 * m * n * dtype.itemsize)


FORWARD = Operator(
    name="softmax",
    axes="M x N",
    variants=[Variant("", torch.float32, SHAPES), Variant("long_fp16", torch.float16, LONG_ROWS)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.softmax),
        eager(formula),
        torch_compile(formula),
        triton("softmax", backward=True),
        liger(
            "softmax", lambda module, x: module.LigerSoftmaxFunction.apply(x), autograd=Autograd()
        ),
    ],
    memory_bound=True,
    backward=Backward((0,), scaled(cost, 0.8, 1.5)),
)
