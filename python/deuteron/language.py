"""The kernel language, imported as ``dl``.

The compiler reads a kernel's source and never runs it, so these functions only give the language
its names, signatures and documentation. ``docs/language.md`` is the manual.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

from ._errors import make_error

if TYPE_CHECKING:
    from torch import Tensor
    from torch import dtype as DType

__all__ = [
    "StackTensor",
    "Tile",
    "arange",
    "associative_scan",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xchg",
    "atomic_xor",
    "barrier",
    "breakpoint",
    "cdiv",
    "constexpr",
    "cumprod",
    "cumsum",
    "device_print",
    "dot",
    "dot_scaled",
    "float4_e2m1fn_x2_to_float32",
    "full",
    "grid",
    "inline_asm_elementwise",
    "inline_triton",
    "jagged_tile",
    "join",
    "load",
    "load_bfloat16_x16_to_float16",
    "load_float4_e2m1fn_x16_to_float16",
    "make_async_remote_copy",
    "next_power_of_2",
    "program",
    "rand",
    "rand4x",
    "randint",
    "reduce",
    "register_block_size",
    "register_tunable",
    "remote_barrier",
    "specialize",
    "split",
    "stacktensor_like",
    "static_range",
    "store",
    "straight_through",
    "subscript",
    "tile",
    "tile_begin",
    "tile_block_size",
    "tile_count",
    "tile_end",
    "tile_id",
    "tile_index",
    "triton_kernel",
    "zeros",
]

_T = TypeVar("_T")


def _only_in_kernels(name: str) -> NoReturn:
    advice = "call it in a function that is decorated with @deuteron.kernel"
    raise make_error("unsupported", f"dl.{name} was called outside a kernel", advice)


if TYPE_CHECKING:
    constexpr: TypeAlias = Any  # A parameter with this annotation takes any value.
else:

    @dataclass(frozen=True)
    class constexpr:
        """Makes an argument a compile-time constant.

        Annotate the parameter (``n: dl.constexpr``) or wrap the argument (``f(dl.constexpr(4))``).
        """

        value: Any

        def __index__(self) -> int:
            return operator.index(self.value)

        def __bool__(self) -> bool:
            return bool(self.value)


ConstExpr: TypeAlias = constexpr  # As Helion spells it in `language.constexpr`.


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


class StackTensor:
    """Tensors of one layout at several addresses, as `stacktensor_like` gives them.

    A load or a store reaches all of them: its value has the axes of `dev_ptrs` in front.
    """

    tensor_like: Tensor
    dev_ptrs: Tensor

    def __getitem__(self, index: Any) -> Tensor:
        _only_in_kernels("StackTensor")

    def __setitem__(self, index: Any, value: Any) -> None:
        _only_in_kernels("StackTensor")


def tile(begin_or_end: Any, end: Any = None, /, block_size: Any = None) -> Iterator[Any]:
    """Covers ``[begin, end)`` with tiles; sequences of bounds give a tuple of tiles.

    The outermost loop is parallel, and loops inside it are sequential. A block size is an int, a
    result of `register_block_size`, or None to let the compiler choose.
    """
    _only_in_kernels("tile")


def grid(begin_or_end: Any, end: Any = None, /, step: Any = None) -> Iterator[Any]:
    """Like `tile`, but yields scalar indices."""
    _only_in_kernels("grid")


def jagged_tile(parent: Tensor) -> Iterator[Any]:
    """A nested tile loop in which each lane of the enclosing tiles has its own end, `parent`."""
    _only_in_kernels("jagged_tile")


def static_range(begin_or_end: int, end: int | None = None, /, step: int = 1) -> Iterator[int]:
    """A range that is unrolled, so that its index is a compile-time constant."""
    _only_in_kernels("static_range")


def barrier() -> None:
    """Between two top-level loops: the second sees all that the first wrote."""
    _only_in_kernels("barrier")


def register_block_size(min_or_max: int, max: int | None = None, /) -> int:
    """Declares a block size that loops can share and that host code can size tensors with."""
    _only_in_kernels("register_block_size")


def register_tunable(name: str, fragment: Any) -> Any:
    """The config's value for `name`, else the default of `fragment`, from `deuteron.autotuner`."""
    _only_in_kernels("register_tunable")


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
    extra_mask: Tensor | bool | None = None,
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


def straight_through(value: Tensor, like: Tensor) -> Tensor:
    """``value``, with the gradient of ``like``: ``straight_through(x.round(), x)``."""
    _only_in_kernels("straight_through")


def split(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves of a last axis of size 2, without that axis."""
    _only_in_kernels("split")


def join(tensor0: Tensor, tensor1: Tensor) -> Tensor:
    """Pairs two tensors along a new last axis of size 2."""
    _only_in_kernels("join")


def stacktensor_like(tensor_like: Tensor, dev_ptrs: Tensor) -> StackTensor:
    """The tensors at the uint64 addresses `dev_ptrs`, each laid out as `tensor_like` is."""
    _only_in_kernels("stacktensor_like")


def dot(
    mat1: Tensor, mat2: Tensor, acc: Tensor | None = None, out_dtype: DType | None = None
) -> Tensor:
    """``acc + mat1 @ mat2``, in the dtype of `acc`, else `out_dtype`, else float32 or int32."""
    _only_in_kernels("dot")


def dot_scaled(
    mat1: Tensor,
    mat1_scale: Tensor,
    mat1_format: str,
    mat2: Tensor,
    mat2_scale: Tensor,
    mat2_format: str,
    acc: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """`dot` of block-scaled operands; a format is e2m1, e4m3, e5m2, bf16 or fp16."""
    _only_in_kernels("dot_scaled")


def atomic_add(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Adds `value` to ``target[index]`` atomically, and gives the old values."""
    _only_in_kernels("atomic_add")


def atomic_and(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Ands `value` into ``target[index]`` atomically, and gives the old values."""
    _only_in_kernels("atomic_and")


def atomic_or(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Ors `value` into ``target[index]`` atomically, and gives the old values."""
    _only_in_kernels("atomic_or")


def atomic_xor(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Xors `value` into ``target[index]`` atomically, and gives the old values."""
    _only_in_kernels("atomic_xor")


def atomic_max(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Raises ``target[index]`` to at least `value` atomically, and gives the old values."""
    _only_in_kernels("atomic_max")


def atomic_min(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Lowers ``target[index]`` to at most `value` atomically, and gives the old values."""
    _only_in_kernels("atomic_min")


def atomic_xchg(target: Tensor, index: Sequence[Any], value: Any, sem: str = "relaxed") -> Tensor:
    """Puts `value` in ``target[index]`` atomically, and gives the old values."""
    _only_in_kernels("atomic_xchg")


def atomic_cas(
    target: Tensor, index: Sequence[Any], expected: Any, value: Any, sem: str = "relaxed"
) -> Tensor:
    """Puts `value` where ``target[index]`` is `expected`, atomically, and gives the old values."""
    _only_in_kernels("atomic_cas")


def reduce(
    combine_fn: Callable[..., Any],
    input_tensor: _T,
    dim: int | None = None,
    other: float | tuple[float, ...] = 0,
    keep_dims: bool = False,
) -> _T:
    """Reduces a tensor, or a tuple of them, with an associative and commutative function.

    Masked lanes count as `other`.
    """
    _only_in_kernels("reduce")


def associative_scan(
    combine_fn: Callable[..., Any], input_tensor: _T, dim: int, reverse: bool = False
) -> _T:
    """The inclusive scan of a tensor, or of a tuple of them, within one tile."""
    _only_in_kernels("associative_scan")


def cumsum(input_tensor: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """Running sums within one tile."""
    _only_in_kernels("cumsum")


def cumprod(input_tensor: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """Running products within one tile."""
    _only_in_kernels("cumprod")


def rand(
    shape: Sequence[Any], seed: int | Tensor, device: Any = None, offsets: Tensor | None = None
) -> Tensor:
    """Uniform float32 in [0, 1), set by `seed` and each element's position or `offsets`."""
    _only_in_kernels("rand")


def rand4x(
    seed: int | Tensor, offsets: Tensor, device: Any = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four independent draws like `rand`'s for each offset, at the cost of one."""
    _only_in_kernels("rand4x")


def randint(
    shape: Sequence[Any], low: int, high: int, seed: int | Tensor, device: Any = None
) -> Tensor:
    """Random int32 in ``[low, high)``, set by `seed` and each element's position."""
    _only_in_kernels("randint")


def float4_e2m1fn_x2_to_float32(value: Tensor) -> tuple[Tensor, Tensor]:
    """The two 4-bit floats in each byte, the low one first."""
    _only_in_kernels("float4_e2m1fn_x2_to_float32")


def load_float4_e2m1fn_x16_to_float16(
    storage: Tensor, group_offsets: Tensor, extra_mask: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Loads groups of 16 4-bit floats, and gives a float16 tensor for each of the 16."""
    _only_in_kernels("load_float4_e2m1fn_x16_to_float16")


def load_bfloat16_x16_to_float16(
    storage: Tensor, group_offsets: Tensor, extra_mask: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Loads groups of 16 bfloat16 values, and gives a float16 tensor for each of the 16."""
    _only_in_kernels("load_bfloat16_x16_to_float16")


def inline_asm_elementwise(
    asm: str,
    constraints: str,
    args: Sequence[Tensor],
    dtype: DType | Sequence[DType],
    is_pure: bool,
    pack: int,
) -> Any:
    """Applies PTX to `pack` elements at a time; a sequence of dtypes gives a tuple. CUDA only."""
    _only_in_kernels("inline_asm_elementwise")


def inline_triton(
    triton_source: str, args: Sequence[Any] | Mapping[str, Any], output_like: _T
) -> _T:
    """Triton statements with a `{0}` or `{name}` for each of `args`; the last is the result.

    `output_like` is a tensor like the result, a sequence of them, or None if there is no result.
    """
    _only_in_kernels("inline_triton")


def triton_kernel(
    triton_source_or_fn: Any, args: Sequence[Any] | Mapping[str, Any], output_like: _T
) -> _T:
    """Calls a `@triton.jit` function, given as itself, by name or as source text.

    `args` go by position, or in a dict by keyword. `output_like` is as in `inline_triton`.
    """
    _only_in_kernels("triton_kernel")


def program(*ids: Any, grid: Any = None) -> Any:
    """One program of a Triton kernel, with its grid: `kernel[program(i, grid=(n,))](...)`."""
    _only_in_kernels("program")


def device_print(prefix: str, *values: Any) -> None:
    """Prints the values from device code, after `prefix`."""
    _only_in_kernels("device_print")


def breakpoint() -> None:
    """Marks a place in device code for a debugger."""
    _only_in_kernels("breakpoint")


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
