"""Runs the host expressions that a launch plan cannot express."""

import contextlib
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@functools.lru_cache(maxsize=1024)
def _compile(expression: str) -> CodeType:
    return compile(f"({expression}\n)", "<kernel host code>", "eval")


def evaluate(function: FunctionType, expression: str, local_values: dict[str, Any]) -> Any:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            scope[name] = cell.cell_contents
    return eval(_compile(expression), scope | local_values)


def conform(
    value: object, dtype: torch.dtype, sizes: tuple[int, ...], device: torch.device
) -> torch.Tensor | None:
    """`value`, detached, contiguous and aligned; or None if it is not the tensor described."""
    if not isinstance(value, torch.Tensor):
        return None
    if (value.dtype, value.shape, value.device) != (dtype, sizes, device):
        return None
    tensor = value.detach().resolve_neg().contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _to_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_to_meta(item) for item in value)
    return value.to("meta") if isinstance(value, torch.Tensor) else value


class _WithoutData(TorchFunctionMode):
    """Moves every tensor to the meta device, where any element reads as one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in ("item", "__bool__", "__int__", "__index__", "__float__"):
            return func(torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu"))
        keywords = {name: _to_meta(value) for name, value in (kwargs or {}).items()}
        if "device" in keywords:
            keywords["device"] = "meta"
        return _to_meta(func(*_to_meta(args), **keywords))


def _is_view_of(tensor: torch.Tensor, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_view_of(tensor, item) for item in value)
    return isinstance(value, torch.Tensor) and value.untyped_storage() is tensor.untyped_storage()


def trace(function: FunctionType, expression: str, local_values: dict[str, Any]) -> Any:
    """A value of the type and shape that `evaluate` would give, or None if that cannot be told."""
    try:
        with _WithoutData():
            value = evaluate(function, expression, local_values)
    except Exception:
        return None
    if isinstance(value, torch.Tensor):
        # The plan takes the result for new memory, so it would miss writes through a view.
        return None if _is_view_of(value, list(local_values.values())) else value
    return value if isinstance(value, int | float) else None
