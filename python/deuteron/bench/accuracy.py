"""The accuracy gate, and references that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Gate:
    """Accepts a result if max|result - reference| <= tolerance * max|reference|.

    A bound relative to the largest value, unlike a fixed one, rejects zeros at any scale.
    """

    reference: torch.Tensor
    dtype: torch.dtype

    def objection(self, result: torch.Tensor) -> str | None:
        """Why the result is wrong, or None if it is right."""
        if result.shape != self.reference.shape:
            return f"the shape is {list(result.shape)}, not {list(self.reference.shape)}"
        if result.dtype != self.dtype:
            return f"the dtype is {result.dtype}, not {self.dtype}"
        if not result.is_contiguous():
            return "the result is not contiguous"
        if result.numel() == 0:
            return None
        error = (result - self.reference).abs_().max().item()
        bound = TOLERANCES[self.dtype] * self.reference.abs().max().item()
        return None if error <= bound else f"the error is {error:.3g}, over the bound {bound:.3g}"

    def poison_allocator(self) -> None:
        """Leaves NaN where the next result will lie, in place of an earlier, right result."""
        torch.full_like(self.reference, torch.nan, dtype=self.dtype)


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
