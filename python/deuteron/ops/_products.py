"""Checks of arguments that the matrix products share."""

import torch


def check_product(a: torch.Tensor, b: torch.Tensor, b_axis: int = 0, packing: int = 1) -> None:
    """`b_axis` of `b` is summed over, and holds `packing` numbers in each element."""
    assert a.dim() == 2 and b.dim() == 2, f"operands must be matrices, not {a.shape} and {b.shape}"
    assert a.size(1) == packing * b.size(b_axis), (
        f"K is {a.size(1)} in the left operand, but {packing * b.size(b_axis)} in the right one"
    )


def check_tensor(name: str, tensor: torch.Tensor, shape: list[int], dtype: torch.dtype) -> None:
    assert list(tensor.shape) == shape, f"{name} must have the shape {shape}, not {tensor.shape}"
    assert tensor.dtype == dtype, f"{name} must be {dtype}, not {tensor.dtype}"
