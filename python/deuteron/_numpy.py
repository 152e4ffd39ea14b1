"""Makes a kernel's results as NumPy arrays. Strides and offsets count elements."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from ._errors import make_error

_ALIGNMENT_BYTES = 16


def dtype_called(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        advice = "allocate the kernel's tensors with PyTorch"
        raise make_error("type", f"NumPy has no dtype {name}", advice) from None


def empty(dtype: np.dtype[Any], sizes: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    array = np.ndarray(sizes, dtype, strides=[stride * dtype.itemsize for stride in strides])
    if _address(array) % _ALIGNMENT_BYTES == 0:
        return array
    room = np.empty(array.nbytes + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(sizes, dtype, room, -_address(room) % _ALIGNMENT_BYTES, array.strides)


def view(
    base: Any, dtype: np.dtype[Any], sizes: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Any:
    """`base` may be any DLPack array. `offset` counts from its first element."""
    base = base if isinstance(base, np.ndarray) else np.from_dlpack(base)
    interface = {
        "version": 3,
        "data": (_address(base) + offset * dtype.itemsize, not base.flags.writeable),
        "typestr": dtype.str,
        "shape": sizes,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=base))


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])
