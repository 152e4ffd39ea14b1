"""PyTorch as the library that host code computes with; see `_host_code.Library`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._host_code import PATTERNS, VECTOR_BYTES, Trial


def dtype_called(name: str) -> torch.dtype:
    return getattr(torch, name)


def shape(sizes: Sequence[int]) -> tuple[int, ...]:
    return torch.Size(sizes)


def is_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype)


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def adopt(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def strides_of(tensor: torch.Tensor) -> Sequence[int]:
    return tensor.stride()


def address_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr()


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def on_device(tensor: torch.Tensor, device: str) -> torch.Tensor:
    # A factory function that is given no device makes its tensor on the CPU.
    return tensor.detach().resolve_neg().to(device)


def packed(tensor: torch.Tensor, must_copy: bool) -> torch.Tensor:
    if must_copy or not tensor.is_contiguous() or tensor.data_ptr() % VECTOR_BYTES:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def stand_in(dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")


def trial_without_data(operands: Sequence[Any]) -> Trial:
    return Trial(operands, _confined("meta", operands))


def trial_with_data(operands: Sequence[Any], pattern: int) -> Trial:
    made_up = _map_tensors(functools.partial(_made_up, pattern=pattern), list(operands))
    return Trial(made_up, _confined("cpu", made_up))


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


def _made_up(like: torch.Tensor, pattern: int) -> torch.Tensor:
    count = like.untyped_storage().nbytes() // like.element_size()
    data = PATTERNS[pattern](torch.arange(count, device="cpu")).to(like.dtype)
    return data.as_strided(like.shape, like.stride(), like.storage_offset())


@contextlib.contextmanager
def _confined(device: str, operands: Sequence[Any]) -> Iterator[None]:
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        with _Confined(device, operands):
            yield
