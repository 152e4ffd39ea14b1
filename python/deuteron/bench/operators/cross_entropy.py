import math
from functools import partial

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..backward import GRADIENT_IN_FORWARD, of_loss
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 101)],
    "aligned": [(70, 520)],
    "suite": [(16384, 4096), (16384, 16384), (16384, 65536)],
    "sweep": [(16384, 2**i) for i in range(12, 18)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    rows, classes = shape
    return torch.randn(shape, dtype=dtype), torch.randint(classes, [rows])


def reference(logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100) -> torch.Tensor:
    row_losses = partial(F.cross_entropy, reduction="none", ignore_index=ignore_index)
    return by_rows(row_losses, logits, target.long()).sum() / (target != ignore_index).sum()


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    rows, classes = shape
    return Cost(4 * rows * classes, rows * classes * dtype.itemsize + 8 * rows)


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    return Cost(3 * math.prod(shape), 2 * math.prod(shape) * dtype.itemsize)


FORWARD = Operator(
    name="cross_entropy",
    axes="R x V",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.cross_entropy),
        eager(F.cross_entropy),
        torch_compile(F.cross_entropy),
        triton("cross_entropy", backward=True),
        # Liger leaves the logits alone as long as they need no gradient.
        liger(
            "cross_entropy",
            lambda module, *args: module.LigerCrossEntropyFunction.apply(*args, None)[0],
            note="waits for the device three times, to count and to check the targets",
            autograd=Autograd(
                ["fwd_bwd"],
                overwrites_inputs=True,
                note=f"{GRADIENT_IN_FORWARD}, over its own copy of the logits",
            ),
        ),
    ],
    memory_bound=True,
    backward=of_loss((0,), backward_cost),
)
