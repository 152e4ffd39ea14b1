"""What the benchmark knows of an operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from deuteron import Kernel

from .accuracy import Gate, Judge, Result

SEED = 1337
PYTORCH = ("eager", "torch_compile")
FAMILIES = (*PYTORCH, "triton", "helion")  # Of rivals.
UNTUNED = "untuned"  # The tuning of a rival that runs with its defaults, and enters no mean.

Shape = tuple[int, ...]
CaseKey = tuple[str, str, str, Shape]
"""The operator, variant, mode and shape."""
Args = tuple[Any, ...]
Call = Callable[[], Result]
Setup = Callable[[Args], Call]
"""Does whatever is not timed, and returns what is."""
WithPullback = Callable[..., Callable[[Result], Result]]
"""Runs the forward on the inputs. What it returns takes the result's gradient, and lists theirs."""


@dataclass(frozen=True)
class Autograd:
    """How to time the backward of a Triton rival that is a `torch.autograd.Function`."""

    modes: Sequence[str] = ("bwd", "fwd_bwd")
    """Those in which it does the same work as the others."""
    overwrites_inputs: bool = False
    """If so, it gets copies of those with gradients, which are made once and not timed."""
    note: str = ""
    """In place of the forward's."""


@dataclass(frozen=True)
class Implementation:
    name: str
    candidates: Callable[[str], Mapping[str, Setup]]
    """Its tunings by name, for "cpu" or "cuda"; none where it cannot run. The fastest is timed.

    Each case asks anew, and a setup may keep what it has compiled for that case.
    """
    compiles_slowly: bool = False
    kernel: Kernel | None = None
    """Ours, which takes the operator's inputs."""
    needs: str = ""
    """An optional package, without which it is absent."""
    note: str = ""
    """What a reader of its rows must know, such as how it accumulates."""
    tolerance: float | None = None
    """For a rival that rounds more often than the operator's gate allows."""
    dtype: torch.dtype | None = None
    """Of its result, for a rival that exists only in another dtype."""
    compile_seconds: float | None = None
    """Once its candidates have been compiled for a case, how long that took."""
    pullbacks: Callable[[str], Mapping[str, WithPullback]] | None = None
    """As `candidates`, for a rival whose backward is written by hand."""
    autograd: Autograd | None = None
    """A Triton rival with neither this nor `pullbacks` has no backward."""
    on_request: bool = False
    """Whether it runs only if `--only` names it."""


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: int
    """With each input read once, and each output written once."""


@dataclass(frozen=True)
class Variant:
    name: str
    dtype: torch.dtype
    """Of the result. It sets the tolerance, unless that is given."""
    shapes: Mapping[str, Sequence[Shape]]
    """By set: tiny, aligned, suite and sweep, each from small to large. Any may be absent."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the operator's `inputs` and `cost`."""
    tolerance: float | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Operator` in which this variant differs, such as its implementations."""
    read_bound: Sequence[Shape] = ()
    """Shapes that are also timed beside a plain read of as many bytes."""
    in_means: bool = True
    precision: str = ""
    """What `--precision` has made of it, if anything."""


@dataclass(frozen=True)
class Backward:
    """What it takes to derive the `bwd` and `fwd_bwd` benchmarks from a forward one."""

    wanted: Sequence[int]
    """The positions of the inputs that get gradients."""
    cost: Callable[..., Cost]
    result_shape: Callable[..., Shape | list[Shape]] | None = None
    """Of the forward, from its inputs. By default, that of the first wanted one."""
    draw: Callable[..., torch.Tensor] = torch.randn
    """The gradient of the result, from a shape and `dtype=`."""
    dtype: torch.dtype | None = None
    """Of the gradients, if it is not that of the result."""
    dequantised: Callable[..., Args] | None = None
    """From the inputs, those of the reference: in each wanted place, the real numbers meant."""
    reference: Callable[..., Result] | None = None
    """What autograd differentiates, if not the forward's reference."""
    implementations: Sequence[Implementation] = ()
    """Of the forward, if not the operator's own."""
    explicit: Sequence[Implementation] = ()
    """Backwards for the rivals of these names, in place of autograd's. They take the result's
    gradient, and then the inputs."""
    in_means: bool = True


@dataclass(frozen=True)
class Operator:
    name: str
    axes: str
    """What the numbers of a shape are, as in "M x N"."""
    variants: Sequence[Variant]
    inputs: Callable[..., Args]
    """From (shape, dtype, **options), on the default device, which may be "meta"."""
    reference: Callable[..., Result]
    """From the inputs, in float64 or float32 and in bounded memory."""
    cost: Callable[..., Cost]
    """From (shape, dtype, **options)."""
    implementations: Sequence[Implementation]
    memory_bound: bool = False
    mode: str = "fwd"
    judge: Callable[..., Judge] | None = None
    """From the inputs, in place of the gate, where results are not meant to equal the reference."""
    backward: Backward | None = None
    fixed_formats: bool = False
    """Whether `inputs` takes no other dtype. That of 8-bit inputs never does."""

    def of(self, variant: Variant) -> "Operator":
        return replace(self, **variant.own) if variant.own else self

    def with_implementations(
        self, changed: Callable[[Sequence[Implementation]], Sequence[Implementation]]
    ) -> "Operator":
        """With its list changed so, and those of the variants that have their own."""
        variants = [
            replace(it, own={**it.own, "implementations": changed(it.own["implementations"])})
            if "implementations" in it.own
            else it
            for it in self.variants
        ]
        return replace(self, variants=variants, implementations=changed(self.implementations))


@dataclass(frozen=True)
class Case:
    """One line of the table. Its implementations are timed together."""

    operator: Operator
    variant: Variant
    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "operator", self.operator.of(self.variant))

    @property
    def kernel(self) -> Kernel:
        return next(i.kernel for i in self.operator.implementations if i.kernel is not None)

    def gate(self, args: Args) -> Judge:
        if self.operator.judge:
            return self.operator.judge(*args)
        reference, any_order = self.operator.reference(*args), self.operator.mode != "fwd"
        is_cast = bool(self.variant.precision)
        return Gate(reference, self.variant.dtype, self.variant.tolerance, any_order, is_cast)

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
    op, variant, mode, shape = key
    return " ".join(filter(None, [op, variant, mode * (mode != "fwd"), shape_text(shape)]))


def in_family(name: str, family: str) -> bool:
    """Whether an implementation is `family` or one of its kinds, as eager_cudnn is of eager."""
    return name == family or name.startswith(family + "_")


def is_ours(name: str) -> bool:
    return in_family(name, "deuteron")
