"""The two losses that start from a linear layer's inputs, in bfloat16."""

import inspect
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..backward import GRADIENT_IN_FORWARD, of_loss
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Cost, Operator, Shape, Variant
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


def liger_cross_entropy(module: ModuleType, *args: torch.Tensor, chunk_memory: int) -> torch.Tensor:
    """A chunk of logits may be `chunk_memory` times as large as the input."""
    function = module.LigerFusedLinearCrossEntropyFunction
    # `apply` takes no keywords, and the size of a chunk comes last.
    parameters = list(inspect.signature(function.forward).parameters.values())[1 + len(args) :]
    options = {it.name: it.default for it in parameters} | {"chunk_mem_const": chunk_memory}
    return function.apply(*args, *options.values())[0]


def liger_jsd(module: ModuleType, *args: torch.Tensor, sums: torch.dtype | None) -> torch.Tensor:
    """`sums` is the dtype in which the chunks add up the weight's gradient, if not its own."""
    return module.LigerFusedLinearJSDFunction.apply(*args, None, 0.5, -100, 1.0, sums)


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
        liger(
            "fused_linear_cross_entropy",
            liger_cross_entropy,
            configs=[{"chunk_memory": n} for n in (1, 8, 32)],
            note="leaves the products to cuBLAS; at chunk_memory=32 it holds all the logits",
            autograd=Autograd(["fwd_bwd"], note=GRADIENT_IN_FORWARD),
        ),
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
    implementations=[
        ours(ops.fused_linear_jsd),
        eager(linear_jsd),
        torch_compile(linear_jsd),
        triton(
            "fused_linear_jsd",
            backward=True,
            note="leaves the products to cuBLAS, and holds all the logits",
        ),
        liger(
            "fused_linear_jsd",
            liger_jsd,
            configs=[{"sums": None}, {"sums": torch.float32}],
            note="works in 32 chunks of rows, and also computes the input's gradient",
            autograd=Autograd(
                ["fwd_bwd"], note=f"works in 32 chunks of rows; {GRADIENT_IN_FORWARD}"
            ),
        ),
    ],
    backward=of_loss((0, 1), partial(backward_cost, layers=2), dtype=DTYPE),
    fixed_formats=True,
)
