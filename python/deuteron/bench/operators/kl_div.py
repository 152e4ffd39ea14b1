import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..backward import of_loss, scaled
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 101)],
    "aligned": [(70, 520)],
    "suite": [(4096, 4096), (4096, 32768), (4096, 131072)],
    "sweep": [(4096, 2**i) for i in range(12, 18)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return torch.randn(shape, dtype=dtype).log_softmax(1), torch.randn(shape, dtype=dtype).softmax(
        1
    )


def row_losses(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return torch.where(target == 0, 0, target * (target.log() - x)).sum(1)


def reference(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return by_rows(row_losses, x, target).mean()


def library(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.kl_div(x, target, reduction="batchmean")


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    rows, classes = shape
    return Cost(4 * rows * classes, 2 * rows * classes * dtype.itemsize)


FORWARD = Operator(
    name="kl_div",
    axes="R x V",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.kl_div),
        eager(library),
        torch_compile(library),
        triton("kl_div", backward=True),
        liger(
            "kl_div",
            lambda module, *args: module.LigerKLDivLossFunction.apply(*args),
            autograd=Autograd(),
        ),
    ],
    memory_bound=True,
    backward=of_loss((0,), scaled(cost, 0.25, 1)),
)
