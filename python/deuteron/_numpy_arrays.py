"""NumPy as the maker of a kernel's results, and as a `_host_code.Library`.

Strides and offsets count elements.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._errors import make_error
from ._host_code import PATTERNS, VECTOR_BYTES, Trial
from ._snapshot import Snapshot


def dtype_called(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        advice = "allocate the kernel's tensors with PyTorch"
        raise make_error("type", f"NumPy has no dtype {name}", advice) from None


def empty(dtype: np.dtype[Any], sizes: Sequence[int], strides: Sequence[int]) -> Any:
    array = np.ndarray(sizes, dtype, strides=[stride * dtype.itemsize for stride in strides])
    if address_of(array) % VECTOR_BYTES == 0:
        return array
    room = np.empty(array.nbytes + VECTOR_BYTES, np.uint8)
    return np.ndarray(sizes, dtype, room, -address_of(room) % VECTOR_BYTES, array.strides)


def view(
    base: Any, dtype: np.dtype[Any], sizes: Sequence[int], strides: Sequence[int], offset: int
) -> Any:
    """`base` may be any DLPack array. `offset` counts from its first element."""
    base = adopt(base)
    interface = {
        "version": 3,
        "data": (address_of(base) + offset * dtype.itemsize, not base.flags.writeable),
        "typestr": dtype.str,
        "shape": tuple(sizes),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=base))


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def strides_of(array: Any) -> Sequence[int]:
    return [stride // array.itemsize for stride in array.strides]


def shape(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes)


def is_dtype(value: object) -> bool:
    return isinstance(value, np.dtype)


def is_tensor(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative


def adopt(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, np.ndarray) else np.from_dlpack(array)


def share_memory(a: Any, b: Any) -> bool:
    return np.may_share_memory(a, b)


def on_device(array: Any, device: str) -> Any:
    return array


def packed(array: Any, must_copy: bool) -> Any:
    is_usable = array.flags.c_contiguous and array.flags.writeable
    if is_usable and not must_copy and address_of(array) % VECTOR_BYTES == 0:
        return array
    strides = [int(np.prod(array.shape[dim + 1 :])) for dim in range(array.ndim)]
    copy = empty(array.dtype, array.shape, strides)
    copy[...] = array
    return copy


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def stand_in(dtype: np.dtype[Any], sizes: Sequence[int], strides: Sequence[int]) -> Any:
    return view(np.empty(_span(sizes, strides), dtype), dtype, sizes, strides, 0)


def trial_without_data(operands: Sequence[Any], world: Snapshot) -> Trial | None:
    return None if any(map(is_tensor, operands)) else trial_with_data(operands, world, 0)


def trial_with_data(operands: Sequence[Any], world: Snapshot, pattern: int) -> Trial:
    def origin_of(array: Any) -> Any:
        return array if any(share_memory(array, it) for it in world.tensors.values()) else None

    made_up = [_made_up(it, pattern) if is_tensor(it) else it for it in operands]
    return Trial(made_up, _confined(), origin_of)


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * step for size, step in zip(sizes, strides, strict=True))


def _made_up(like: Any, pattern: int) -> Any:
    data = PATTERNS[pattern](np.arange(_span(like.shape, strides_of(like))))
    with _confined():
        return view(data.astype(like.dtype), like.dtype, like.shape, strides_of(like), 0)


@contextlib.contextmanager
def _confined() -> Iterator[None]:
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        if random := sys.modules.get("numpy.random"):
            stack.callback(random.set_state, random.get_state())
        yield
