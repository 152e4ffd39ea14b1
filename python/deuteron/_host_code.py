"""Runs the host expressions that a launch plan cannot express, and foretells their results."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_VECTOR_BYTES = 16
_MOST_ITEMS = 4096  # A longer list stays a Python object.


@functools.lru_cache(maxsize=1024)
def _compile(expression: str) -> CodeType:
    return compile(f"({expression}\n)", "<kernel host code>", "eval")


def _contents(container: list[Any] | dict[Any, Any]) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return [id(item) for item in items]


def _layouts(operands: Sequence[Any]) -> list[Any]:
    tensors = (it for it in operands if isinstance(it, torch.Tensor))
    return [(it.shape, it.stride(), it.data_ptr()) for it in tensors]


def _rebuilt(model: tuple[Any, ...], items: list[Any]) -> Any:
    """A named tuple of Python's or of PyTorch's, like `model`."""
    return getattr(type(model), "_make", type(model))(items)


def evaluate(function: FunctionType, expression: str, operands: Sequence[Any]) -> Any:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            scope[name] = cell.cell_contents
    scope.update((f"__operand{i}", operand) for i, operand in enumerate(operands))
    containers: list[tuple[Any, list[int]]] = []

    def watched(container: Any) -> Any:
        containers.append((container, _contents(container)))
        return container

    layouts = _layouts(operands)
    value = eval(_compile(expression), scope | {"__watched": watched, "__rebuilt": _rebuilt})
    # The plan has its own record of these, and would go on as if nothing had happened.
    if layouts != _layouts(operands):
        raise RuntimeError("a kernel's tensors cannot be resized, or given other memory, in place")
    if any(_contents(container) != before for container, before in containers):
        raise RuntimeError("Python code cannot change a list or a dict that the kernel holds")
    return value


def _viewed_operand(tensor: torch.Tensor, operands: Sequence[Any]) -> int:
    """The number of the first operand that shares its storage with `tensor`, or -1."""
    storage = tensor.untyped_storage()
    for number, operand in enumerate(operands):
        if isinstance(operand, torch.Tensor) and operand.untyped_storage() is storage:
            return number
    return -1


def conform(
    value: object,
    dtype: torch.dtype,
    rank: int,
    device: torch.device,
    operands: Sequence[Any],
    is_view: bool,
) -> torch.Tensor | None:
    """`value` as a `plan::Yield` takes it, or None if it is not the tensor described."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    if (value.dtype, value.dim()) != (dtype, rank):
        return None
    # A factory function that is given no device makes its tensor on the CPU.
    tensor = value.detach().resolve_neg().to(device)
    if is_view:
        return tensor
    tensor = tensor.contiguous()
    is_new = _viewed_operand(tensor, operands) < 0
    return tensor if is_new and tensor.data_ptr() % _VECTOR_BYTES == 0 else tensor.clone()


def summary(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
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


def _describe(value: Any, operands: Sequence[Any]) -> Traced:
    if value is None:
        return Traced("none", value)
    if isinstance(value, torch.dtype):
        return Traced("dtype", value)
    if isinstance(value, bool | float):
        return Traced("bool" if isinstance(value, bool) else "float", value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return Traced("int", value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return Traced(
            "tensor", value, value.shape, value.stride(), _viewed_operand(value, operands)
        )
    if not isinstance(value, tuple | list) or len(value) > _MOST_ITEMS:
        return Traced("object", value)
    keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
    items = [_describe(item, operands) for item in value]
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


def _map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


class _Confined(TorchFunctionMode):
    """Keeps all tensors on one device, and works on copies of those that come from outside."""

    def __init__(self, device: str, operands: Sequence[Any]) -> None:
        super().__init__()
        self._device = device
        self._own: dict[int, torch.Tensor] = {}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        _map_tensors(self._keep, list(operands))

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device == "meta" and not tensor.is_meta:
            tensor = tensor.to("meta")
        return self._own.setdefault(id(tensor), tensor)

    def _admit(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._own:
            return tensor
        if id(tensor) not in self._copies:
            copy = _made_up(tensor, 0) if tensor.is_meta and self._device != "meta" else tensor
            self._copies[id(tensor)] = tensor, copy.detach().to(self._device, copy=True)
        return self._copies[id(tensor)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _map_tensors(self._admit, it) for name, it in (kwargs or {}).items()}
        args = _map_tensors(self._admit, args)
        if "device" in keywords:
            keywords["device"] = self._device
        if func is torch.Tensor.to:
            args = [self._device if isinstance(it, str | torch.device) else it for it in args]
        result = args[0] if func is torch.Tensor.cuda else func(*args, **keywords)
        if isinstance(result, tuple) and type(result) is not tuple:  # Such as that of `sort`.
            _map_tensors(self._keep, tuple(result))
            return result
        return _map_tensors(self._keep, result)


# Data that tell apart the sizes which `nonzero`, masks, `unique`, `bincount` and the like give.
_PATTERNS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    torch.ones_like,
    torch.zeros_like,
    lambda index: index % 2,
    lambda index: (index + 2) % 5,
    lambda index: index,
    lambda index: index % 7 - 3,
]


def _made_up(like: torch.Tensor, pattern: int) -> torch.Tensor:
    count = like.untyped_storage().nbytes() // like.element_size()
    data = _PATTERNS[pattern](torch.arange(count, device="cpu")).to(like.dtype)
    return data.as_strided(like.shape, like.stride(), like.storage_offset())


@contextlib.contextmanager
def _without_traces() -> Iterator[None]:
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        yield


def _try(function: FunctionType, expression: str, operands: Sequence[Any], device: str) -> Traced:
    with _without_traces(), _Confined(device, operands):
        value = evaluate(function, expression, operands)
    return _describe(value, operands)


def trace(function: FunctionType, expression: str, operands: Sequence[Any]) -> Traced:
    """What `evaluate` would give for operands like these, whose tensors are on the meta device.

    Code that needs data is tried on several made-up sets. The plan checks each real result."""
    with contextlib.suppress(Exception):
        return _try(function, expression, operands, "meta")
    results: list[Traced] = []
    failures: list[Exception] = []
    for pattern in range(len(_PATTERNS)):
        try:
            made_up = _map_tensors(functools.partial(_made_up, pattern=pattern), list(operands))
            results.append(_try(function, expression, made_up, "cpu"))
        except Exception as failure:
            failures.append(failure)
    if not results:
        raise failures[0]
    return functools.reduce(_merge, results, results[0])
