"""What the benchmark knows of an operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

SEED = 1337

Shape = tuple[int, ...]
CaseKey = tuple[str, str, str, Shape]
"""The operator, variant, mode and shape."""
Args = tuple[Any, ...]
Call = Callable[[], torch.Tensor]
Setup = Callable[[Args], Call]
"""Does whatever is not timed, and returns what is."""


@dataclass(frozen=True)
class Implementation:
    name: str
    candidates: Callable[[str], Mapping[str, Setup]]
    """Its tunings by name, for "cpu" or "cuda"; none where it cannot run. The fastest is timed."""
    fills_disk_cache: bool = False
    """Whether a call in another process saves this one the compiling."""
    compile: Callable[[Args], object] | None = None
    """Compiles without running, and lets other threads run meanwhile."""


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: int
    """With each input read once, and each output written once."""


@dataclass(frozen=True)
class Variant:
    name: str
    dtype: torch.dtype
    """Of the result. It sets the tolerance."""
    shapes: Mapping[str, Sequence[Shape]]
    """By set: tiny, aligned, suite and sweep, each from small to large. Any may be absent."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the operator's `inputs` and `cost`."""


@dataclass(frozen=True)
class Operator:
    name: str
    axes: str
    """What the numbers of a shape are, as in "M x N"."""
    variants: Sequence[Variant]
    inputs: Callable[..., Args]
    """From (shape, dtype, **options), on the default device."""
    reference: Callable[..., torch.Tensor]
    """From the inputs, in float64 and in bounded memory."""
    cost: Callable[..., Cost]
    """From (shape, dtype, **options)."""
    implementations: Sequence[Implementation]
    memory_bound: bool = False
    mode: str = "fwd"


@dataclass(frozen=True)
class Case:
    """One line of the table. Its implementations are timed together."""

    operator: Operator
    variant: Variant
    shape: Shape

    @property
    def key(self) -> CaseKey:
        return self.operator.name, self.variant.name, self.operator.mode, self.shape

    def __str__(self) -> str:
        return case_text(self.key)

    def inputs(self, device: str) -> Args:
        torch.manual_seed(SEED)
        with torch.device(device):
            return self.operator.inputs(self.shape, self.variant.dtype, **self.variant.options)

    def cost(self) -> Cost:
        return self.operator.cost(self.shape, self.variant.dtype, **self.variant.options)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def case_text(key: CaseKey) -> str:
    op, variant, _, shape = key
    return " ".join(filter(None, [op, variant, shape_text(shape)]))


def in_family(name: str, family: str) -> bool:
    """Whether an implementation is `family` or one of its kinds, as eager_cudnn is of eager."""
    return name == family or name.startswith(family + "_")


def is_ours(name: str) -> bool:
    return in_family(name, "deuteron")
