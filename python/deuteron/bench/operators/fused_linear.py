"""The two losses that start from a linear layer's inputs, in bfloat16."""

from functools import partial

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..backward import of_loss
from ..implementations import eager, ours, torch_compile
from ..model import Args, Cost, Operator, Shape, Variant
from . import jsd

DTYPE = torch.bfloat16
HIDDEN, CLASSES = 4096, 128256
TOLERANCE = 1e-3


def variants(*suite_rows: int) -> list[Variant]:
    shapes: dict[str, list[Shape]] = {
        "tiny": [(13, 24, 101)],
        "aligned": [(136, 136, 520)],
        "suite": [(rows, HIDDEN, CLASSES) for rows in suite_rows],
        "sweep": [(suite_rows[-1] >> i, HIDDEN, CLASSES) for i in range(4, -1, -1)],
    }
    return [Variant("", torch.float32, shapes, tolerance=TOLERANCE)]


def layer(shape: Shape) -> Args:
    rows, hidden, classes = shape
    weight = torch.randn(classes, hidden, dtype=DTYPE).mul_(hidden**-0.5)
    return torch.randn(rows, hidden, dtype=DTYPE), weight


def cost(shape: Shape, dtype: torch.dtype, layers: int) -> Cost:
    rows, hidden, classes = shape
    return Cost(
        2 * layers * rows * hidden * classes, layers * (rows + classes) * hidden * DTYPE.itemsize
    )


def backward_cost(shape: Shape, dtype: torch.dtype, layers: int) -> Cost:
    """Two products and two gradients, without what is computed again."""
    return Cost(cost(shape, dtype, 2).flops, cost(shape, dtype, layers + 1).bytes)


def exact_cross_entropy(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int = -100
) -> torch.Tensor:
    weight = weight.double()

    def row_losses(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(x @ weight.T, target, reduction="none", ignore_index=ignore_index)

    losses = by_rows(row_losses, x, target.long(), row_elements=len(weight))
    return losses.sum() / (target != ignore_index).sum()


def exact_jsd(
    student_x: torch.Tensor,
    student_weight: torch.Tensor,
    teacher_x: torch.Tensor,
    teacher_weight: torch.Tensor,
    labels: torch.Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
) -> torch.Tensor:
    weights = student_weight.double(), teacher_weight.double()

    def row_losses(*xs: torch.Tensor) -> torch.Tensor:
        log_q, log_p = (
            (x @ weight.T / temperature).log_softmax(1)
            for x, weight in zip(xs, weights, strict=True)
        )
        return jsd.row_losses(log_q, log_p, beta)

    losses = by_rows(row_losses, student_x, teacher_x, row_elements=len(student_weight))
    return jsd.mean_of_kept(losses, labels)


def linear_cross_entropy(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def linear_jsd(
    student_x: torch.Tensor,
    student_weight: torch.Tensor,
    teacher_x: torch.Tensor,
    teacher_weight: torch.Tensor,
) -> torch.Tensor:
    return jsd.formula(
        F.linear(student_x, student_weight).log_softmax(1, dtype=torch.float32),
        F.linear(teacher_x, teacher_weight).log_softmax(1, dtype=torch.float32),
    )


CROSS_ENTROPY = Operator(
    name="fused_linear_cross_entropy",
    axes="R x H x V",
    variants=variants(1024, 4096, 8192),
    inputs=lambda shape, dtype: (*layer(shape), torch.randint(shape[2], shape[:1])),
    reference=exact_cross_entropy,
    cost=partial(cost, layers=1),
    implementations=[
        ours(ops.fused_linear_cross_entropy),
        eager(linear_cross_entropy),
        torch_compile(linear_cross_entropy),
    ],
    backward=of_loss((0, 1), partial(backward_cost, layers=1), dtype=DTYPE, in_means=False),
    fixed_formats=True,
)
JSD = Operator(
    name="fused_linear_jsd",
    axes="R x H x V",
    variants=variants(1024, 2048, 4096),
    inputs=lambda shape, dtype: (*layer(shape), *layer(shape)),
    reference=exact_jsd,
    cost=partial(cost, layers=2),
    implementations=[ours(ops.fused_linear_jsd), eager(linear_jsd), torch_compile(linear_jsd)],
    backward=of_loss((0, 1), partial(backward_cost, layers=2), dtype=DTYPE),
    fixed_formats=True,
)
