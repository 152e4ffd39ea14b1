"""Running a kernel, or the function that it must agree with, on copies of its arguments."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._kernel import Kernel


def _is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif _is_array(value) or isinstance(value, int | float):
        yield value


def copies_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tensors keep their strides, and those that share memory still do."""
    if "torch" not in sys.modules:
        return copy.deepcopy(values)
    from ._nests import tensors_in

    originals = tensors_in(values)
    copies = copy.deepcopy([tensor.detach() for tensor in originals])
    return copy.deepcopy(values, dict(zip(map(id, originals), copies, strict=True)))


def outputs_of(function: Callable[..., Any], kernel: Kernel, values: tuple[Any, ...]) -> list[Any]:
    """What it returns, and its arguments afterwards. `values` may end in keyword-only ones."""
    code, values = kernel.fn.__code__, copies_of(values)
    count = code.co_argcount
    keywords = dict(zip(code.co_varnames[count:], values[count:], strict=False))
    return list(_leaves([function(*values[:count], **keywords), values]))


def _is_close(found: Any, wanted: Any, absolute: float, relative: float) -> bool:
    if "torch" in sys.modules:
        import torch

        a, b = (torch.as_tensor(it).detach().cpu() for it in (found, wanted))
        if a.shape != b.shape or not a.is_floating_point():
            return a.shape == b.shape and bool((a == b).all())
        return torch.allclose(a.double(), b.double(), relative, absolute, equal_nan=True)
    import numpy as np

    x, y = np.asarray(found), np.asarray(wanted)
    if x.shape != y.shape or x.dtype.kind != "f":
        return np.array_equal(x, y)
    return np.allclose(x, y, relative, absolute, equal_nan=True)


def agree(found: list[Any], wanted: list[Any], absolute: float, relative: float) -> bool:
    return len(found) == len(wanted) and all(
        _is_close(a, b, absolute, relative) for a, b in zip(found, wanted, strict=True)
    )
