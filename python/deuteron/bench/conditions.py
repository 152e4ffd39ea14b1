"""How the cases of a run are checked and timed, and the precisions that they can run in."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from deuteron import Kernel

from .accuracy import TOLERANCES, tensors_in
from .model import Case, CaseKey, Operator, Variant

CASTS = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
AUTOCASTS = {"amp": torch.float16, "amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}
PRECISIONS = ("bypass", *CASTS, "fp8", *AUTOCASTS)


@dataclass(frozen=True)
class Conditions:
    cuda_graphs: bool = False
    no_grad: bool = False
    baseline: str = "eager"
    """The implementation, or the family, that `speedup` refers to."""
    tolerance: tuple[float, float] | None = None
    """Absolute and relative, for each element, in place of the operator's gate."""
    tunings: Mapping[tuple[CaseKey, str], str] = field(default_factory=dict)
    """The candidate that won in an earlier run, by case and implementation."""


USUAL = Conditions()


def input_dtypes(operator: Operator, variant: Variant) -> set[torch.dtype]:
    shape = next(shape for shapes in variant.shapes.values() for shape in shapes)
    return {tensor.dtype for tensor in tensors_in(Case(operator, variant, shape).inputs("meta"))}


def has_fp8(dtypes: set[torch.dtype]) -> bool:
    return any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes)


def in_precision(operator: Operator, variant: Variant, precision: str) -> Variant | None:
    """None if the operator's formats are fixed, and other ones."""
    if precision == "bypass":
        return variant
    own = input_dtypes(operator, variant)
    if precision == "fp8":
        return variant if has_fp8(own) else None
    if operator.fixed_formats or any(dtype.itemsize == 1 for dtype in own):
        return None
    rounding = (CASTS | AUTOCASTS | {"tf32": torch.float16})[precision]
    dtype = CASTS.get(precision, variant.dtype)
    tolerance = max(TOLERANCES[rounding], TOLERANCES[dtype])
    name = f"{variant.name}+{precision}"
    return replace(variant, name=name, dtype=dtype, tolerance=tolerance, precision=precision)


@contextlib.contextmanager
def _with_tf32(kernel: Kernel | None) -> Iterator[None]:
    before = torch.get_float32_matmul_precision(), kernel and kernel.settings.dot_precision
    torch.set_float32_matmul_precision("high")
    if kernel:
        kernel.settings.dot_precision = "tf32"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        if kernel:
            kernel.settings.dot_precision = str(before[1])


@contextlib.contextmanager
def under(conditions: Conditions, case: Case, device: str) -> Iterator[None]:
    """Round all that the implementations of a case do."""
    precision = case.variant.precision
    with contextlib.ExitStack() as stack:
        if conditions.no_grad:
            stack.enter_context(torch.no_grad())
        if precision in AUTOCASTS:
            stack.enter_context(torch.autocast(device, AUTOCASTS[precision]))
        if precision == "tf32":
            kernels = (it.kernel for it in case.operator.implementations if it.kernel)
            stack.enter_context(_with_tf32(next(kernels, None)))
        if conditions.cuda_graphs:
            # A backward runs on the stream of its forward, and the default one cannot be captured.
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            stack.callback(torch.cuda.synchronize)
        yield
