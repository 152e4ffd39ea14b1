import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import Gate, Result, tensors_in
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(1003,)],
    "aligned": [(10_000,)],
    "suite": [(2**9,), (2**19,), (2**26,)],
    "sweep": [(2**i,) for i in range(5, 20, 2)],
}
MOST_DEVIATIONS = 5


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return torch.randn(shape, dtype=dtype), 0.25, 123


def formula(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    return F.dropout(x, p)


def reference(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """One right result among many."""
    generator = torch.Generator(x.device).manual_seed(seed)
    return x.double() / (1 - p) * (torch.rand(x.shape, generator=generator, device=x.device) >= p)


@dataclass(frozen=True)
class DropoutJudge:
    """Each implementation draws other numbers, so only the kept values and their rate count."""

    x: torch.Tensor
    p: float
    seed: int

    def objection(self, result: Result) -> str | None:
        scaled, dropped = self.x.double() / (1 - self.p), tensors_in(result)[0] == 0
        expected = scaled.masked_fill(dropped, 0) if dropped.shape == scaled.shape else scaled
        if objection := Gate(expected, self.x.dtype).objection(result):
            return objection
        n, count = dropped.numel(), dropped.sum().item()
        if abs(count - n * self.p) > MOST_DEVIATIONS * math.sqrt(n * self.p * (1 - self.p)):
            return f"it drops {count} of {n} elements, not about {n * self.p:.0f}"
        return None

    def poison_allocator(self) -> None:
        torch.full_like(self.x, torch.nan)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    (n,) = shape
    return Cost(2 * n, 2 * n * dtype.itemsize)


FORWARD = Operator(
    name="low_mem_dropout",
    axes="N",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    judge=DropoutJudge,
    cost=cost,
    implementations=[
        ours(ops.low_mem_dropout),
        eager(formula),
        torch_compile(formula),
        triton("low_mem_dropout"),
    ],
    memory_bound=True,
)
