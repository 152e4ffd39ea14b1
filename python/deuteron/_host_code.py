"""Runs the host expressions that a launch plan cannot express, and foretells their results."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

from ._snapshot import Snapshot, contents_of

VECTOR_BYTES = 16
_MOST_ITEMS = 4096  # A longer list stays a Python object.

# Data that tell apart the sizes which `nonzero`, masks, `unique`, `bincount` and the like give.
PATTERNS: list[Callable[[Any], Any]] = [
    lambda index: index * 0 + 1,
    lambda index: index * 0,
    lambda index: index % 2,
    lambda index: (index + 2) % 5,
    lambda index: index,
    lambda index: index % 7 - 3,
]


class Trial(NamedTuple):
    """Operands to try an expression on, and a context in which that leaves no traces."""

    operands: Sequence[Any]
    confinement: contextlib.AbstractContextManager[None]
    # What a tensor of the result stands for if that was there before, or else None.
    origin_of: Callable[[Any], Any]


class Library(Protocol):
    """What host code computes with: the module `_torch_tensors` or `_numpy_arrays`."""

    def dtype_called(self, name: str) -> Any: ...
    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]: ...
    def is_dtype(self, value: object) -> bool: ...
    def is_tensor(self, value: object) -> bool: ...
    def strides_of(self, tensor: Any) -> Sequence[int]: ...
    def address_of(self, tensor: Any) -> int: ...
    def share_memory(self, a: Any, b: Any) -> bool: ...
    def on_device(self, tensor: Any, device: str) -> Any: ...
    def stand_in(self, dtype: Any, sizes: Sequence[int], strides: Sequence[int]) -> Any: ...
    def trial_without_data(self, operands: Sequence[Any], world: Snapshot) -> Trial | None: ...
    def trial_with_data(self, operands: Sequence[Any], world: Snapshot, pattern: int) -> Trial: ...
    def without_autocast(self) -> contextlib.AbstractContextManager[Any]: ...

    def adopt(self, array: Any) -> Any:
        """A tensor of this library on the memory of any DLPack array."""

    def packed(self, tensor: Any, must_copy: bool) -> Any:
        """`tensor` if it is contiguous and aligned, or else a copy that is."""


def speaks_numpy(function: FunctionType) -> bool:
    """Whether a function names the module numpy, and not the module torch."""
    scope, code = _scope_of(function), function.__code__
    named = [scope.get(name) for name in code.co_names + code.co_freevars]
    modules = {it.__name__.partition(".")[0] for it in named if isinstance(it, ModuleType)}
    return "numpy" in modules and "torch" not in modules


def _scope_of(function: FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            scope[name] = cell.cell_contents
    return scope


@functools.lru_cache(maxsize=1024)
def _compile(expression: str) -> CodeType:
    return compile(f"({expression}\n)", "<kernel host code>", "eval")


def _contents(container: list[Any] | dict[Any, Any]) -> list[int]:
    return [id(item) for item in contents_of(container)]


def _layouts(library: Library, operands: Sequence[Any]) -> list[Any]:
    tensors = filter(library.is_tensor, operands)
    return [(it.shape, library.strides_of(it), library.address_of(it)) for it in tensors]


def _rebuilt(model: tuple[Any, ...], items: list[Any]) -> Any:
    """A named tuple of Python's or of PyTorch's, like `model`."""
    return getattr(type(model), "_make", type(model))(items)


def _instance(kind: type, attributes: dict[str, Any]) -> object:
    """An object whose `__init__` the front end has run already."""
    made: object = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _updated(method: str, old: Any, operand: Any) -> Any:
    """What `old += operand` or the like gives."""
    return getattr(operator, method)(old, operand)


def _copy_updated(method: str, old: Any, operand: Any) -> Any:
    with contextlib.suppress(Exception):
        old = copy.deepcopy(old) if hasattr(type(old), method) else old
    return _updated(method, old, operand)


def _is_numpy_number(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__.startswith(
        ("bool", "int", "uint", "float")
    )


def evaluate(
    library: Library,
    function: FunctionType,
    expression: str,
    operands: Sequence[Any],
    is_trial: bool = False,
) -> Any:
    scope = _scope_of(function)
    scope.update((f"__operand{i}", operand) for i, operand in enumerate(operands))
    containers: list[tuple[Any, list[int]]] = []

    def watched(container: Any) -> Any:
        containers.append((container, _contents(container)))
        return container

    layouts = _layouts(library, operands)
    scope |= {"__watched": watched, "__rebuilt": _rebuilt, "__shape": library.shape}
    scope |= {"__instance": _instance, "__updated": _copy_updated if is_trial else _updated}
    with library.without_autocast():  # The plan is compiled for the dtypes that it gives then.
        value = eval(_compile(expression), scope)
    # The plan has its own record of these, and would go on as if nothing had happened.
    if layouts != _layouts(library, operands):
        raise RuntimeError("a kernel's tensors cannot be resized, or given other memory, in place")
    if any(_contents(container) != before for container, before in containers):
        raise RuntimeError("Python code cannot change a list or a dict that the kernel holds")
    return value.item() if _is_numpy_number(value) else value


def _viewed_operand(library: Library, tensor: Any, operands: Sequence[Any]) -> int:
    """The number of the first operand that shares its memory with `tensor`, or -1."""
    for number, operand in enumerate(operands):
        if library.is_tensor(operand) and library.share_memory(operand, tensor):
            return number
    return -1


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """From a tensor's first element to just after its last."""
    steps = zip(sizes, strides, strict=True)
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in steps)


def _overlap(library: Library, a: Any, b: Any) -> bool:
    if not library.is_tensor(b) or not library.share_memory(a, b):
        return False

    def end(tensor: Any) -> int:
        span = span_of(tensor.shape, library.strides_of(tensor))
        return int(library.address_of(tensor) + span * tensor.itemsize)

    return max(library.address_of(a), library.address_of(b)) < min(end(a), end(b))


def conform(
    library: Library,
    value: Any,
    dtype: Any,
    rank: int,
    device: str,
    operands: Sequence[Any],
    written: Sequence[Any],
    is_view: bool,
) -> Any:
    """`value` as a `plan::Yield` takes it, or None if it is not the tensor described."""
    if not library.is_tensor(value) or (value.dtype, value.ndim) != (dtype, rank):
        return None
    tensor = library.on_device(value, device)
    if is_view:
        return tensor
    views_operand = _viewed_operand(library, tensor, operands) >= 0
    if not views_operand and any(_overlap(library, tensor, it) for it in written):
        raise ValueError("it overlaps one that the kernel writes, which was not foreseen")
    return library.packed(tensor, views_operand)


def summary(value: Any) -> str:
    if hasattr(type(value), "__dlpack__"):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} items"
    return repr(value)


@dataclasses.dataclass
class Traced:
    """What all the results of an expression have in common."""

    kind: str  # "none", "bool", "int", "float", "dtype", "tensor", "tuple", "list" or "object".
    sample: Any
    sizes: Sequence[int] = ()  # -1 where they depend on data.
    strides: Sequence[int] = ()
    view_of: int = -1
    items: Sequence["Traced"] = ()
    keys: Sequence[str] = ()
    depends_on_data: bool = False
    is_outside: bool = False  # The tensor was there before,
    overlapped: int = -1  # and overlaps this input of the call.


def _describe(library: Library, value: Any, trial: Trial, inputs: Sequence[Any]) -> Traced:
    if value is None:
        return Traced("none", value)
    if library.is_dtype(value):
        return Traced("dtype", value)
    if isinstance(value, bool | float):
        return Traced("bool" if isinstance(value, bool) else "float", value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return Traced("int", value)
    if library.is_tensor(value):
        viewed = _viewed_operand(library, value, trial.operands)
        traced = Traced("tensor", value, value.shape, library.strides_of(value), viewed)
        if viewed < 0 and (origin := trial.origin_of(value)) is not None:
            found = (i for i, it in enumerate(inputs) if _overlap(library, origin, it))
            traced.is_outside, traced.overlapped = True, next(found, -1)
        return traced
    if not isinstance(value, tuple | list) or len(value) > _MOST_ITEMS:
        return Traced("object", value)
    keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
    items = [_describe(library, item, trial, inputs) for item in value]
    kind = "list" if isinstance(value, list) else "tuple"
    return Traced(kind, value, items=items, keys=keys if len(keys) == len(items) else ())


def _merge(a: Traced, b: Traced) -> Traced:
    if {a.kind, b.kind} == {"int", "float"}:
        return Traced("float", float(a.sample), depends_on_data=True)
    differs = a.kind != b.kind or len(a.items) != len(b.items) or len(a.sizes) != len(b.sizes)
    if differs or (a.kind == "tensor" and a.sample.dtype != b.sample.dtype):
        return Traced("object", a.sample)
    return dataclasses.replace(
        a,
        sizes=[m if m == n else -1 for m, n in zip(a.sizes, b.sizes, strict=True)],
        depends_on_data=True,
        view_of=max(a.view_of, b.view_of),
        items=[_merge(x, y) for x, y in zip(a.items, b.items, strict=True)],
    )


def trace(
    library: Library,
    function: FunctionType,
    expression: str,
    operands: Sequence[Any],
    inputs: Sequence[Any],
) -> Traced:
    """What `evaluate` would give for operands like these, whose tensors are stand-ins.

    Code that needs data is tried on several made-up sets. The plan checks each real result."""
    world = Snapshot(operands, library.is_tensor)

    def run(trial: Trial, has_data: bool) -> Traced:
        try:
            with trial.confinement:
                value = evaluate(library, function, expression, trial.operands, is_trial=True)
            return _describe(library, value, trial, inputs)
        finally:
            # Nothing made up may stay. Other changes do, since later code may count on them.
            if (
                has_data
                or Snapshot(operands, library.is_tensor).tensors.keys() - world.tensors.keys()
            ):
                world.restore()

    with contextlib.suppress(Exception):
        if trial := library.trial_without_data(operands, world):
            return run(trial, has_data=False)
    results: list[Traced] = []
    failures: list[Exception] = []
    for pattern in range(len(PATTERNS)):
        try:
            results.append(run(library.trial_with_data(operands, world, pattern), has_data=True))
        except Exception as failure:
            failures.append(failure)
    if not results:
        raise failures[0]
    return functools.reduce(_merge, results, results[0])
