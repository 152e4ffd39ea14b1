"""The accuracy gate, and references that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
CHUNK_ELEMENTS = 2**26

Result = torch.Tensor | Sequence[torch.Tensor]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def mapped(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to the tensors among its nested lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous in some order of its axes."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


class Judge(Protocol):
    def objection(self, result: Any) -> str | None:
        """Why the result is wrong, or None if it is right."""

    def poison_allocator(self) -> None:
        """Leaves NaN where the next result will lie, in place of an earlier, right result."""


@dataclass(frozen=True)
class Gate:
    """Accepts a result if max|result - reference| <= tolerance * max|reference|, for each tensor.

    A bound relative to the largest value, unlike a fixed one, rejects zeros at any scale. Integers,
    infinities and NaN must be matched exactly.
    """

    reference: Result
    dtype: torch.dtype
    tolerance: float | None = None
    """By default, that of the dtype."""
    any_order: bool = False
    """Whether the axes may lie in memory in any order, as those of a gradient follow its input."""
    any_float: bool = False
    """Whether the result may have another float dtype, as under autocast."""
    for_each: tuple[float, float] | None = None
    """An absolute and a relative tolerance for each element, in place of `tolerance`."""

    def objection(self, result: Result) -> str | None:
        results, references = tensors_in(result), tensors_in(self.reference)
        if len(results) != len(references):
            return f"the result has {len(results)} tensors, not {len(references)}"
        for index, pair in enumerate(zip(results, references, strict=True)):
            if objection := self._compare(*pair):
                return f"in tensor {index}, {objection}" if len(results) > 1 else objection
        return None

    def _compare(self, result: torch.Tensor, reference: torch.Tensor) -> str | None:
        if result.shape != reference.shape:
            return f"the shape is {list(result.shape)}, not {list(reference.shape)}"
        if result.dtype != self.dtype and not (self.any_float and result.is_floating_point()):
            return f"the dtype is {result.dtype}, not {self.dtype}"
        if not (is_dense(result) if self.any_order else result.is_contiguous()):
            return "the result is not contiguous"
        if result.numel() == 0:
            return None
        if not result.is_floating_point():
            off = int((result != reference).sum())
            return f"{off} of {result.numel()} elements differ" if off else None
        if not (finite := reference.isfinite()).all():
            if not ((result == reference) | finite | (result.isnan() & reference.isnan())).all():
                return "it differs where the reference is not finite"
            result, reference = result.where(finite, 0), reference.where(finite, 0)
        del finite
        if self.for_each:
            atol, rtol = self.for_each
            off = int((~((result - reference).abs() <= atol + rtol * reference.abs())).sum())
            return f"{off} of {result.numel()} elements are out of tolerance" if off else None
        error = (result - reference).abs_().max().item()
        tolerance = TOLERANCES[self.dtype] if self.tolerance is None else self.tolerance
        bound = tolerance * reference.abs().max().item()
        return None if error <= bound else f"the error is {error:.3g}, over the bound {bound:.3g}"

    def poison_allocator(self) -> None:
        poison = torch.nan if self.dtype.is_floating_point else 85
        _ = [torch.full_like(t, poison, dtype=self.dtype) for t in tensors_in(self.reference)]


class _Recomputed(torch.autograd.Function):
    """Saves only a function's arguments. Tensors that it captures get their gradients directly."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        leaves = [t.detach().requires_grad_(t.requires_grad) for t in ctx.saved_tensors]
        with torch.enable_grad():
            result = ctx.function(*leaves)
        # Every chunk goes through the graphs of the captured tensors.
        result.backward(gradient, retain_graph=True)
        return None, *(leaf.grad for leaf in leaves)


def by_rows(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor, row_elements: int | None = None
) -> torch.Tensor:
    """Applies `function` to chunks of the first axis, with floats widened to float64.

    `row_elements` is the size of the largest temporary for one row; by default, that of a row.
    Under `backward()` too, only one chunk's temporaries exist at a time.
    """

    def widely(*chunk: torch.Tensor) -> torch.Tensor:
        return function(*(t.double() if t.is_floating_point() else t for t in chunk))

    apply: Callable[..., torch.Tensor] = widely
    if any(tensor.requires_grad for tensor in tensors):
        apply = partial(_Recomputed.apply, widely)
    rows = max(1, CHUNK_ELEMENTS // max(1, row_elements or tensors[0].shape[1:].numel()))
    chunks = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat([apply(*chunk) for chunk in chunks])
