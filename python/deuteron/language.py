"""The kernel language, imported as ``dl``.

The compiler reads a kernel's source and never runs it, so these functions only give the language
its names, signatures and documentation. ``docs/language.md`` is the manual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch import dtype as DType

__all__ = [
    "Tile",
    "arange",
    "cdiv",
    "constexpr",
    "dot",
    "full",
    "grid",
    "load",
    "make_async_remote_copy",
    "next_power_of_2",
    "register_block_size",
    "remote_barrier",
    "specialize",
    "static_range",
    "store",
    "subscript",
    "tile",
    "tile_begin",
    "tile_block_size",
    "tile_count",
    "tile_end",
    "tile_id",
    "tile_index",
    "zeros",
]

_T = TypeVar("_T")


def _only_in_kernels(name: str) -> NoReturn:
    from deuteron import Error

    raise Error(
        f"dl.{name} was called outside a kernel\n"
        "help: call it in a function that is decorated with @deuteron.kernel"
    )


if TYPE_CHECKING:
    constexpr: TypeAlias = Any  # A parameter with this annotation takes any value.
else:

    @dataclass(frozen=True)
    class constexpr:
        """Makes an argument a compile-time constant.

        Annotate the parameter (``n: dl.constexpr``) or wrap the argument (``f(dl.constexpr(4))``).
        """

        value: Any


class Tile:
    """A block of consecutive indices, as `tile` yields it. Use it as a subscript or as a size."""

    begin: int
    """The first index."""
    end: int
    """One past the last valid index."""
    block_size: int
    """The number of lanes, also on a partial tile."""
    index: Tensor
    """``begin + arange(block_size)``."""
    id: int
    """``begin // block_size``."""
    count: int
    """The number of tiles in the loop."""


def tile(begin_or_end: Any, end: Any = None, /, block_size: Any = None) -> Iterator[Any]:
    """Covers ``[begin, end)`` with tiles; sequences of bounds give a tuple of tiles.

    The outermost loop is parallel, and loops inside it are sequential. A block size is an int, a
    result of `register_block_size`, or None to let the compiler choose.
    """
    _only_in_kernels("tile")


def grid(begin_or_end: Any, end: Any = None, /, step: Any = None) -> Iterator[Any]:
    """Like `tile`, but yields scalar indices."""
    _only_in_kernels("grid")


def static_range(begin_or_end: int, end: int | None = None, /, step: int = 1) -> Iterator[int]:
    """A range that is unrolled, so that its index is a compile-time constant."""
    _only_in_kernels("static_range")


def register_block_size(min_or_max: int, max: int | None = None, /) -> int:
    """Declares a block size that loops can share and that host code can size tensors with."""
    _only_in_kernels("register_block_size")


def specialize(value: _T) -> _T:
    """Makes an int, or a sequence of ints, a constant: each new value compiles the kernel anew."""
    _only_in_kernels("specialize")


def zeros(shape: Sequence[Any], dtype: DType | None = None, device: Any = None) -> Tensor:
    """A device tensor of zeros, float32 by default. Sizes are tiles or constants."""
    _only_in_kernels("zeros")


def full(
    shape: Sequence[Any], value: Any, dtype: DType | None = None, device: Any = None
) -> Tensor:
    """A device tensor filled with a scalar, float32 by default. Sizes are tiles or constants."""
    _only_in_kernels("full")


def arange(*bounds: Any, step: int = 1, dtype: DType | None = None, device: Any = None) -> Tensor:
    """``arange(end)`` or ``arange(begin, end[, step])``, of a constant length or a block size."""
    _only_in_kernels("arange")


def load(
    tensor: Tensor,
    index: Sequence[Any],
    extra_mask: Tensor | None = None,
    eviction_policy: str | None = None,
) -> Tensor:
    """``tensor[index]``, with 0 and no read wherever `extra_mask` is false."""
    _only_in_kernels("load")


def store(
    tensor: Tensor, index: Sequence[Any], value: Any, extra_mask: Tensor | None = None
) -> None:
    """``tensor[index] = value``, with no write wherever `extra_mask` is false."""
    _only_in_kernels("store")


def subscript(tensor: Tensor, index: Sequence[Any]) -> Tensor:
    """``tensor[index]`` for a device tensor, whose subscripts are None and ``:``."""
    _only_in_kernels("subscript")


def dot(
    mat1: Tensor, mat2: Tensor, acc: Tensor | None = None, out_dtype: DType | None = None
) -> Tensor:
    """``acc + mat1 @ mat2``, in the dtype of `acc`, else `out_dtype`, else float32 or int32."""
    _only_in_kernels("dot")


def tile_index(tile: Tile) -> Tensor:
    """``tile.index``."""
    _only_in_kernels("tile_index")


def tile_begin(tile: Tile) -> int:
    """``tile.begin``."""
    _only_in_kernels("tile_begin")


def tile_end(tile: Tile) -> int:
    """``tile.end``."""
    _only_in_kernels("tile_end")


def tile_block_size(tile: Tile) -> int:
    """``tile.block_size``."""
    _only_in_kernels("tile_block_size")


def tile_id(tile: Tile) -> int:
    """``tile.id``."""
    _only_in_kernels("tile_id")


def tile_count(tile: Tile) -> int:
    """``tile.count``."""
    _only_in_kernels("tile_count")


def make_async_remote_copy(*args: Any, **kwargs: Any) -> NoReturn:
    """Always refused: a kernel runs on one device."""
    _only_in_kernels("make_async_remote_copy")


def remote_barrier(*args: Any, **kwargs: Any) -> NoReturn:
    """Always refused: a kernel runs on one device."""
    _only_in_kernels("remote_barrier")


def cdiv(a: int, b: int) -> int:
    """``a / b`` rounded up. It works outside kernels too."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`. It works outside kernels too."""
    return 1 << max(n - 1, 0).bit_length()
