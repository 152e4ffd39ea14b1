"""Tensors that are nested in tuples, lists, dicts, dataclasses and simple namespaces."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ._errors import make_error

_PLAIN = (int, float, str, type(None))
_UNCHANGED = object()


class _Hole:
    """Stands where a tensor stood."""


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and the items of a container, and nothing for anything else."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if hasattr(type(value), "__dataclass_fields__"):
        names = [
            *(field.name for field in dataclasses.fields(value)),
            *getattr(value, "__dict__", ()),
        ]
        return {name: getattr(value, name, None) for name in names}.items()
    return ()


def _with_parts(model: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(model, tuple):
        return getattr(type(model), "_make", type(model))(parts.values())
    made = copy.copy(model)
    for key, item in parts.items():
        if isinstance(model, list | dict):
            made[key] = item
        else:
            object.__setattr__(made, key, item)
    return made


def tensors_in(value: Any, outer: tuple[int, ...] = ()) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    if id(value) not in outer:
        for _, item in _parts(value):
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif not isinstance(item, _PLAIN):
                found += tensors_in(item, (*outer, id(value)))
    return found


def _refilled(value: Any, items: Iterator[Any], keeps_rest: bool, outer: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor) or value is _Hole:
        return next(items)
    if isinstance(value, _PLAIN) or id(value) in outer:
        return _UNCHANGED
    parts, is_changed = {}, False
    for key, old in _parts(value):
        new = _refilled(old, items, keeps_rest, (*outer, id(value)))
        is_changed |= new is not _UNCHANGED
        parts[key] = new if new is not _UNCHANGED else old if keeps_rest else None
    return _with_parts(value, parts) if is_changed else _UNCHANGED


def replaced(value: Any, items: Iterable[Any], keeps_rest: bool = True) -> Any:
    """`value` with `items` for its tensors or holes, in order. The rest stays, or becomes None."""
    made = _refilled(value, iter(items), keeps_rest, ())
    return made if made is not _UNCHANGED else value if keeps_rest else None


def mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return replaced(value, map(change, tensors_in(value)))


def hollowed(value: Any) -> Any:
    """`value` without its tensors, for `replaced` to put others in."""
    return mapped(lambda tensor: _Hole, value)


def aligned(model: Any, given: Any, name: str) -> list[torch.Tensor | None]:
    """What `given`, which errors call `name`, has in the place of each of `model`'s tensors."""
    if isinstance(model, torch.Tensor) and isinstance(given, torch.Tensor | None):
        return [given]
    count = len(tensors_in(model))
    if given is None or (count == 0 and not tensors_in(given)):
        return [None] * count
    parts, others = (
        dict(_parts(model)),
        dict(given.items() if isinstance(given, Mapping) else _parts(given)),
    )
    if count == 0 or not parts or parts.keys() != others.keys():
        wanted = "None" if count == 0 else _outline(model)
        problem = f"{name} is {_outline(given)}, but should be {wanted}"
        raise make_error(
            "gradient", problem, "nest gradients as their tensors are, with None for none"
        )
    return [it for key in parts for it in aligned(parts[key], others[key], f"{name}[{key!r}]")]


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    kind = f"a {type(value).__name__}"
    if isinstance(value, tuple | list):
        return f"{kind} of {len(value)} items"
    keys = [key for key, _ in _parts(value)]
    return f"{kind} with {', '.join(map(str, keys))}" if keys else kind
