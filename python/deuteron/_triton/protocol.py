"""What the front end and the makers of TTIR tell each other. Dtypes have their names in the IR."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

# Nothing, the dtype of a scalar or a tile, or a tuple of results.
Result: TypeAlias = "str | tuple[Result, ...] | None"


class Parameter(NamedTuple):
    name: str
    is_constexpr: bool = False
    dtype: str = ""  # Of its annotation, if that names one.
    specializes: bool = True
    has_default: bool = False
    default: Any = None
    pointee: str = ""  # The dtype that its annotation points to, if any.


@dataclass(frozen=True)
class Constant:
    """An integer beyond 64 signed bits, which the front end passes on without looking at it."""

    value: int


class Argument(NamedTuple):
    kind: str  # constant, default, value, pointer, descriptor or tuple.
    dtype: str = ""
    shape: tuple[int, ...] = ()
    items: tuple[Argument, ...] = ()
    value: Any = None  # A constant, or the fields of a named tuple.


class Signature(NamedTuple):
    kind: str  # jit, heuristics or autotune.
    name: str
    parameters: Sequence[Parameter]
    options: Collection[str] = ()


class Lowered(NamedTuple):
    text: str
    path: str
    result: Result = None
    origins: tuple[str, ...] = ()  # The user's files that the text names.
    may_read_shapes: bool = True


class Refusal(Exception):
    """Becomes a `deuteron.Error` at the call. `path` and `line` add a note."""

    def __init__(self, code: str, problem: str, advice: str, path: str = "", line: int = 0) -> None:
        super().__init__(code, problem, advice, path, line)
