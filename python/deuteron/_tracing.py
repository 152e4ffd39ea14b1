"""What `torch.compile` sees of a kernel call. It traces all that is not marked constant.

A call is described by constants, which it guards. That gives a `CallSite`, whose key goes to the
custom operators. A call that they cannot make breaks the graph, and so runs as it does eagerly.
"""

import dataclasses
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from . import _custom_ops
from ._call_site import CallSite
from ._errors import Error
from .language import constexpr

_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@torch.compiler.assume_constant_result
def _needs_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(getattr(InstructionTranslator.current_tx(), "one_graph", True))


@torch.compiler.assume_constant_result
def _prepare(kernel_number: int, description: Any) -> tuple[Any, ...]:
    """Why the call cannot be an operator, or else "" and what `call` needs."""
    try:
        site = CallSite(kernel_number, description)
    except Error as error:
        return (str(error),)
    in_place = _custom_ops.in_place_operator(site.result_count) if site.is_in_place else ""
    return "", _custom_ops.register(site), site.written, in_place, site.result


def _break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=f"a Deuteron kernel cannot be part of the graph: {reason}")


def _fixed(number: Any) -> Any:
    # One graph for each value is worse than a graph break, if that is allowed.
    if not has_static_value(number) and not _needs_one_graph():
        _break_graph("a size or a number varies")
    return guard_scalar(number)


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """The inverse of `_call_site.rebuild`. It appends the tensors that it meets."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        shape = tuple([_fixed(size) for size in value.shape])
        strides = tuple([_fixed(stride) for stride in value.stride()])
        is_wanted = value.requires_grad and torch.is_grad_enabled()
        return "tensor", shape, strides, value.dtype, value.device, is_wanted
    if isinstance(value, _NUMBERS):
        return "constant", _fixed(value)
    if value is None or isinstance(value, (str, torch.dtype, torch.device)):
        return "constant", value
    if isinstance(value, (tuple, list)):
        return "sequence", type(value), tuple([_describe(item, tensors) for item in value])
    if isinstance(value, dict):
        return "dict", tuple([(key, _describe(item, tensors)) for key, item in value.items()])
    if isinstance(value, FunctionType):
        if value.__closure__:
            _break_graph("an argument is a function that captures variables")
        return "constant", value
    if isinstance(value, constexpr):  # type: ignore[misc]
        return "constexpr", _describe(value.value, tensors)
    if isinstance(value, SimpleNamespace):
        names = list(value.__dict__)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return _break_graph(f"an argument is a {type(value).__name__}")
    fields = tuple([(name, _describe(getattr(value, name), tensors)) for name in names])
    return "object", type(value), fields


def _build(description: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
    """The inverse of `CallSite.result`."""
    kind, content = description[0], description[1]
    if kind == "input":
        return inputs[content]
    if kind == "output":
        return outputs[content]
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: _build(item, inputs, outputs) for key, item in content}
    items = [_build(item, inputs, outputs) for item in description[2]]
    if kind == "builtin":
        return items if content == "list" else tuple(items)
    return content(*items) if kind == "record" else content(items)


def _root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def call(kernel_number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    prepared = _prepare(guard_scalar(kernel_number), _describe((args, kwargs), tensors))
    if prepared[0]:
        _break_graph(prepared[0])
    _, key, written, in_place, result = prepared
    for place in written:
        if sum([_root(tensors[place]) is _root(it) for it in tensors]) > 1:
            _break_graph("it writes to an argument that shares its memory with another")
    if in_place:
        read = [it for place, it in enumerate(tensors) if place not in written]
        outputs = getattr(torch.ops.deuteron, in_place)(key, read, [tensors[i] for i in written])
        if isinstance(outputs, torch.Tensor):
            outputs = [outputs]
    else:
        outputs = torch.ops.deuteron.call(key, tensors)
        for number, place in enumerate(written):
            tensors[place].copy_(outputs[number])
    return _build(result, tensors, outputs)
