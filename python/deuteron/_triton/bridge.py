"""What python/binding/python_triton.cpp calls while a kernel is compiled."""

from __future__ import annotations

import importlib
import itertools
import linecache
import re
import sys
from collections.abc import Hashable
from types import FunctionType, ModuleType
from typing import Any

from . import snippets
from .protocol import Argument, Lowered, Refusal, Signature
from .ttir_file import TtirFile

__all__ = ["Argument", "Refusal", "define", "dtype_named", "identity", "lower", "signature"]

_ADAPTER = f"{__package__}.adapter"
_FILE_IN_LOCATION = re.compile(r'"([^"]+)":\d+:\d+')

_identities: dict[Hashable, int] = {}
_unused_identities = itertools.count()
_lowered: dict[Hashable, Lowered] = {}


def _adapter() -> ModuleType:
    try:
        return sys.modules.get(_ADAPTER) or importlib.import_module(_ADAPTER)
    except ImportError as error:
        is_missing = sys.modules.get("triton") is None and str(error.name).startswith("triton")
        state = "is not installed" if is_missing else f"cannot be used: {error}"
        raise Refusal("unsupported", f"Triton {state}", "pip install 'deuteron[triton]'") from None


def _kind_of(candidate: object) -> str | None:
    """Nothing can be Triton's unless someone has imported it."""
    if sys.modules.get("triton") is None:
        return None
    kind: str | None = _adapter().kind_of(candidate)
    return kind


def signature(candidate: Any) -> Signature | None:
    if isinstance(candidate, TtirFile):
        return candidate.signature
    kind = _kind_of(candidate)
    if kind is None:
        return None
    while _kind_of(candidate) != "jit":
        candidate = candidate.fn
    adapter = _adapter()
    parameters = adapter.parameters(candidate)
    return Signature(kind, candidate.__name__, parameters, adapter.launch_options())


def identity(value: Any) -> int:
    """Equal for two objects that give the same TTIR. It runs on each call of a kernel."""
    key: tuple[Any, ...] = (type(value), value)
    if hasattr(value, "used_global_vals"):
        key += _adapter().globals_read(value)
    elif type(value).__name__ == "constexpr":
        key = (type(value), value.value, repr(value))
    try:
        known = _identities.get(key)
    except TypeError:
        problem = f"Triton code cannot take a {type(value).__name__}, which cannot be hashed"
        raise Refusal("type", problem, "pass numbers, tensors or tuples of them") from None
    return _identities.setdefault(key, next(_unused_identities)) if known is None else known


def define(scope: FunctionType, kind: str, text: str, parameters: tuple[str, ...]) -> Any:
    return snippets.define(_adapter(), scope, kind, text, parameters)


def dtype_named(name: str) -> Any:
    return _adapter().dtype_named(name)


def text_of(path: str) -> str:
    return "".join(linecache.getlines(path))


def lower(function: Any, arguments: tuple[Argument, ...], debug: bool) -> Lowered:
    """Triton runs once for each specialisation."""
    if isinstance(function, TtirFile):
        return function.lower(arguments)
    adapter = _adapter()
    arguments = tuple(
        Argument("constant", value=parameter.default) if argument.kind == "default" else argument
        for argument, parameter in zip(arguments, adapter.parameters(function), strict=True)
    )
    key = (identity(function), debug, *map(_key_of, arguments))
    if key not in _lowered:
        text, result = adapter.lower(function, arguments, debug)
        paths = {path for path in _FILE_IN_LOCATION.findall(text) if text_of(path)}
        reached = adapter.functions_reached(function, *_constants_in(arguments))
        paths |= {it.fn.__code__.co_filename for it in reached}
        own = tuple(sorted(path for path in paths if not path.startswith(adapter.FOLDER)))
        may_read_shapes = any(re.search("shape|numel|getattr", it.src) for it in reached)
        path = f"<TTIR of {function.__name__}>"
        _lowered[key] = Lowered(text, path, result, own, may_read_shapes)
    return _lowered[key]


def _constants_in(arguments: tuple[Argument, ...]) -> list[Any]:
    return [value for it in arguments for value in (it.value, *_constants_in(it.items))]


def _key_of(argument: Argument) -> Hashable:
    value = argument.value
    # Its text tells 1 from 1.0 and True, and 0.0 from -0.0.
    constant = repr(value) if isinstance(value, int | float) else identity(value)
    return (*argument[:3], constant, *map(_key_of, argument.items))
