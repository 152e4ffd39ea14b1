"""Keeps autograd from losing a gradient at a kernel, which has no backward."""

import copy
from typing import Any, NoReturn

import torch

from ._errors import Error


class KernelWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, error: Error, *sources: torch.Tensor) -> Any:
        ctx.error = error
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise copy.copy(ctx.error)


def refuse_backward(tensor: torch.Tensor, sources: list[torch.Tensor], error: Error) -> None:
    """Records that a kernel wrote `tensor` from `sources`. A backward through it raises `error`."""
    if tensor.is_floating_point():
        KernelWithoutBackward.apply(tensor, error, *sources)


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Whether autograd forbids changing `tensor` in place."""
    base = tensor if tensor._base is None else tensor._base
    return any(each.requires_grad and each.is_leaf for each in (tensor, base))


def has_tangent(tensor: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
