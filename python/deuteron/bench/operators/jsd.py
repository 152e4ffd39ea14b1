from functools import partial
from types import ModuleType

import torch

from deuteron import ops

from ..accuracy import by_rows
from ..backward import GRADIENT_IN_FORWARD, of_loss, scaled
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 101)],
    "aligned": [(70, 520)],
    "suite": [(8192, 4096), (8192, 16384), (8192, 65536)],
    "sweep": [(8192, 2**i) for i in range(12, 18)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return tuple(torch.randn(shape, dtype=dtype).log_softmax(1) for _ in range(2))


def row_losses(log_q: torch.Tensor, log_p: torch.Tensor, beta: float) -> torch.Tensor:
    p, q = log_p.exp(), log_q.exp()
    m = torch.lerp(q, p, beta)
    return (beta * p.xlogy(p) + (1 - beta) * q.xlogy(q) - m.xlogy(m)).sum(1)


def mean_of_kept(losses: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
    kept = losses if labels is None else losses[labels != -100]
    return kept.sum() / max(len(kept), 1)


def reference(
    log_q: torch.Tensor, log_p: torch.Tensor, labels: torch.Tensor | None = None, beta: float = 0.5
) -> torch.Tensor:
    return mean_of_kept(by_rows(partial(row_losses, beta=beta), log_q, log_p), labels)


def formula(log_q: torch.Tensor, log_p: torch.Tensor) -> torch.Tensor:
    """PyTorch has no call for this loss. Beta is 0.5."""
    p, q = log_p.exp(), log_q.exp()
    log_m = torch.lerp(q, p, 0.5).log()
    return 0.5 * torch.addcmul(p * (log_p - log_m), q, log_q - log_m).sum(1).mean()


def with_liger(module: ModuleType, log_q: torch.Tensor, log_p: torch.Tensor) -> torch.Tensor:
    """Names the back end, since Liger would prefer one that is not Triton if that is installed."""
    return module.LigerJSDFunction.apply(log_q, log_p, None, 0.5, -100, "nvidia-triton")


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    rows, classes = shape
    return Cost(12 * rows * classes, 2 * rows * classes * dtype.itemsize)


FORWARD = Operator(
    name="jsd",
    axes="R x V",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.jsd),
        eager(formula),
        torch_compile(formula),
        triton("jsd", backward=True),
        liger(
            "jsd",
            with_liger,
            note="also writes the gradient, and the loss of each element",
            autograd=Autograd(["fwd_bwd"], note=GRADIENT_IN_FORWARD),
        ),
    ],
    memory_bound=True,
    backward=of_loss((0,), scaled(cost, 0.75, 1.5)),
)
