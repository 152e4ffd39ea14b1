"""Running a kernel, or the function that it must agree with, on copies of its arguments."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ._errors import make_error

if TYPE_CHECKING:
    from ._kernel import Kernel

# Up to this absolute tolerance, which small values all meet, the whole must be close too.
_USUAL_TOLERANCE = 1e-2


def _is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def _leaves(value: Any) -> Iterator[Any]:
    if hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, SimpleNamespace):
        value = list(vars(value).values())
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif _is_array(value) or isinstance(value, int | float):
        yield value


def copies_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tensors keep their strides, and those that share memory still do."""
    made: dict[int, Any] = {id(module): module for module in list(sys.modules.values())}
    if "torch" in sys.modules:
        from ._nests import tensors_in

        originals = tensors_in(values)
        copies = copy.deepcopy([tensor.detach() for tensor in originals])
        made.update(zip(map(id, originals), copies, strict=True))
    try:
        return copy.deepcopy(values, made)
    except (TypeError, RuntimeError) as error:
        problem = f"tuning needs copies of the arguments, but one cannot be copied: {error}"
        raise make_error("argument", problem, "pass only the tensors and numbers in it") from None


@contextlib.contextmanager
def restoring(tensors: Sequence[Any]) -> Iterator[None]:
    """For the tensors that a kernel writes. It may capture them, and then no copy can stand in."""
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, contents in zip(tensors, before, strict=True):
            tensor.data.copy_(contents)


def outputs_of(function: Callable[..., Any], kernel: Kernel, values: tuple[Any, ...]) -> list[Any]:
    """What it returns, and afterwards its arguments and whatever else the kernel writes.

    `values` may end in keyword-only ones.
    """
    code, values = kernel.fn.__code__, copies_of(values)
    count = code.co_argcount
    args, keywords = (
        values[:count],
        dict(zip(code.co_varnames[count:], values[count:], strict=False)),
    )
    passed = set(map(id, _leaves(values)))
    others = [it for it in kernel._footprint(args, keywords)[1] if id(it) not in passed]
    with restoring(others):
        leaves = _leaves([function(*args, **keywords), values, others])
        return [it.detach().clone() if others and hasattr(it, "detach") else it for it in leaves]


def _is_close(found: Any, wanted: Any, absolute: float, relative: float) -> bool:
    """By the rules of src/tuner/referee.cpp."""
    library: Any = sys.modules.get("torch") or importlib.import_module("numpy")
    if "torch" in sys.modules:
        a, b = (library.as_tensor(it).detach().cpu() for it in (found, wanted))
        is_float = a.is_floating_point()
    else:
        a, b = library.asarray(found), library.asarray(wanted)
        is_float = a.dtype.kind == "f"
    if a.shape != b.shape or not is_float:
        return a.shape == b.shape and bool((a == b).all())
    a, b = (library.asarray(it, dtype=library.float64) for it in (a, b))
    if not library.allclose(a, b, relative, absolute, equal_nan=True):
        return False
    finite = library.isfinite(b)
    error, size = (float((it**2).sum()) for it in (a[finite] - b[finite], b[finite]))
    return absolute > _USUAL_TOLERANCE or error <= max(relative, _USUAL_TOLERANCE) ** 2 * size


def agree(found: list[Any], wanted: list[Any], absolute: float, relative: float) -> bool:
    return len(found) == len(wanted) and all(
        _is_close(a, b, absolute, relative) for a, b in zip(found, wanted, strict=True)
    )
