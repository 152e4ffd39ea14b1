"""The accuracy gate, and references that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
CHUNK_ELEMENTS = 2**26

Result = torch.Tensor | Sequence[torch.Tensor]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors among nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Judge(Protocol):
    def objection(self, result: Any) -> str | None:
        """Why the result is wrong, or None if it is right."""

    def poison_allocator(self) -> None:
        """Leaves NaN where the next result will lie, in place of an earlier, right result."""


@dataclass(frozen=True)
class Gate:
    """Accepts a result if max|result - reference| <= tolerance * max|reference|, for each tensor.

    A bound relative to the largest value, unlike a fixed one, rejects zeros at any scale.
    """

    reference: Result
    dtype: torch.dtype
    tolerance: float | None = None
    """By default, that of the dtype."""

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
        if result.dtype != self.dtype:
            return f"the dtype is {result.dtype}, not {self.dtype}"
        if not result.is_contiguous():
            return "the result is not contiguous"
        if result.numel() == 0:
            return None
        error = (result - reference).abs_().max().item()
        bound = (self.tolerance or TOLERANCES[self.dtype]) * reference.abs().max().item()
        return None if error <= bound else f"the error is {error:.3g}, over the bound {bound:.3g}"

    def poison_allocator(self) -> None:
        _ = [torch.full_like(t, torch.nan, dtype=self.dtype) for t in tensors_in(self.reference)]


def by_rows(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor, row_elements: int | None = None
) -> torch.Tensor:
    """Applies `function` to chunks of the first axis, with floats widened to float64.

    `row_elements` is the size of the largest temporary for one row; by default, that of a row.
    """
    rows = max(1, CHUNK_ELEMENTS // max(1, row_elements or tensors[0].shape[1:].numel()))
    chunks = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat(
        [function(*(t.double() if t.is_floating_point() else t for t in chunk)) for chunk in chunks]
    )
