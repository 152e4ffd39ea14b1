"""The state of the user's Python objects, to put back what a trial of host code has changed."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

_MOST_OBJECTS = 20_000
_PLAIN = (int, float, str, bytes, type(None))
_LIBRARIES = sys.stdlib_module_names | {"deuteron", "numpy", "torch", "triton"}
_MEMOISED = type(functools.lru_cache(print))
_ABSENT = object()


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it names, also in nested functions."""
    inner = [name for it in code.co_consts if isinstance(it, CodeType) for name in names_in(it)]
    return [*code.co_names, *inner]


def contents_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, old: list[Any]) -> None:
    if list(map(id, contents_of(container))) == list(map(id, old)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(old, old[len(old) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)


def _reset_entry(scope: dict[str, Any], name: str, old: Any) -> None:
    if old is _ABSENT:
        scope.pop(name, None)
    else:
        scope[name] = old


def _attribute(owner: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError, KeyError, ValueError):  # The last is an empty cell's.
        return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    return _ABSENT


def _reset_attribute(owner: Any, name: str, old: Any) -> None:
    if _attribute(owner, name) is old:
        return
    if old is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, old)


class Snapshot:
    """Holds what `roots` lead to through containers, attributes, closures and named globals."""

    def __init__(self, roots: Iterable[Any], is_tensor: Callable[[object], bool]) -> None:
        self.tensors: dict[int, Any] = {}
        self.memoised: set[CodeType] = set()  # Of the functions in `functools` caches.
        self._resets: list[tuple[Any, ...]] = []
        seen: dict[int, Any] = {}
        queue = collections.deque(roots)
        while queue and len(seen) < _MOST_OBJECTS:
            value = queue.popleft()
            if isinstance(value, _PLAIN) or id(value) in seen:
                continue
            seen[id(value)] = value
            if is_tensor(value):
                self.tensors[id(value)] = value
            else:
                queue.extend(self._visit(value))

    def restore(self) -> None:
        for reset, *arguments in self._resets:
            reset(*arguments)

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict | list | set | collections.deque):
            self._resets.append((_refill, value, contents_of(value)))
            yield from self._resets[-1][-1]
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, _MEMOISED):
            if isinstance(value.__wrapped__, FunctionType):
                self.memoised.add(value.__wrapped__.__code__)
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            if _package_of(value.__module__) not in _LIBRARIES:
                yield from (self._hold(value, name) for name in list(vars(value)))
                yield from value.__bases__
        else:
            yield from self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        if _package_of(function.__globals__.get("__name__")) in _LIBRARIES:
            return
        yield from (self._hold(cell, "cell_contents") for cell in function.__closure__ or ())
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        names = set(names_in(function.__code__))
        named = [function.__globals__.get(name) for name in names]
        modules = [it for it in named if isinstance(it, ModuleType)]
        scopes = [vars(it) for it in modules if _package_of(it.__name__) not in _LIBRARIES]
        for scope in (function.__globals__, *scopes):
            for name in names:
                self._resets.append((_reset_entry, scope, name, scope.get(name, _ABSENT)))
                yield scope.get(name)

    def _visit_instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        package = _package_of(kind.__module__)
        if package in _LIBRARIES and kind is not SimpleNamespace and not hasattr(kind, "forward"):
            return  # Of a library's objects, only PyTorch's layers hold the user's state.
        yield from (kind, getattr(value, "__dict__", None))
        for name, member in vars(kind).items():
            if isinstance(member, MemberDescriptorType) and hasattr(kind, "__slots__"):
                yield self._hold(value, name)

    def _hold(self, owner: Any, name: str) -> Any:
        old = _attribute(owner, name)
        self._resets.append((_reset_attribute, owner, name, old))
        return old
