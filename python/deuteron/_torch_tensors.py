"""PyTorch as the library that host code computes with; see `_host_code.Library`."""

import contextlib
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._host_code import PATTERNS, VECTOR_BYTES, Trial, span_of
from ._nests import tensors_in
from ._snapshot import Snapshot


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
    if tensor.is_meta and device != "meta":
        raise ValueError("it has no data, as if a cache had kept it from the compiler's trial")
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


def trial_without_data(operands: Sequence[Any], world: Snapshot) -> Trial:
    mode = _Confined("meta", operands, world)
    return Trial(operands, _confined(mode), mode.origin_of)


def trial_with_data(operands: Sequence[Any], world: Snapshot, pattern: int) -> Trial:
    made_up = _map_tensors(functools.partial(_made_up, pattern=pattern), list(operands))
    mode = _Confined("cpu", made_up, world)
    return Trial(made_up, _confined(mode), mode.origin_of)


def _map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


class _Confined(TorchFunctionMode):
    """Keeps all tensors on one device, and works on copies of those that come from outside."""

    def __init__(self, device: str, operands: Sequence[Any], world: Snapshot) -> None:
        super().__init__()
        self._device = device
        self._memoised = world.memoised
        self._own: dict[int, torch.Tensor] = {}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        _map_tensors(self._keep, list(operands))

    def origin_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        for original, copy in self._copies.values():
            if is_tensor(copy) and share_memory(copy, tensor):
                return original
        is_new = any(is_tensor(it) and share_memory(it, tensor) for it in self._own.values())
        return None if is_new else tensor

    def _fills_cache(self, args: Any) -> bool:
        """Whether this is within a memoised function, whose result will serve real calls too."""
        frames = traceback.walk_stack(sys._getframe()) if self._memoised else ()
        return any(frame.f_code in self._memoised for frame, _ in frames) and not any(
            id(it) in self._own for it in tensors_in(args)
        )

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device == "meta" and not tensor.is_meta:
            tensor = tensor.to("meta")
        return self._own.setdefault(id(tensor), tensor)

    def _admit(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._own:
            return tensor
        if id(tensor) not in self._copies:
            copy = _made_up(tensor, 0) if tensor.is_meta and self._device != "meta" else tensor
            self._copies[id(tensor)] = tensor, _copy_on(self._device, copy.detach())
        return self._copies[id(tensor)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._fills_cache((args, kwargs)):
            with contextlib.suppress(RuntimeError):  # It may have been given a stand-in's device.
                return func(*args, **(kwargs or {}))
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


def _copy_on(device: str, tensor: torch.Tensor) -> torch.Tensor:
    """It has the same strides, even if they leave gaps."""
    if not is_tensor(tensor) or tensor.is_contiguous():
        return tensor.to(device, copy=True)
    memory = tensor.as_strided([span_of(tensor.shape, tensor.stride())], [1])
    return memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def _made_up(like: torch.Tensor, pattern: int) -> torch.Tensor:
    count = like.untyped_storage().nbytes() // like.element_size()
    data = PATTERNS[pattern](torch.arange(count, device="cpu")).to(like.dtype)
    return data.as_strided(like.shape, like.stride(), like.storage_offset())


@contextlib.contextmanager
def _confined(mode: _Confined) -> Iterator[None]:
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        with mode:
            yield
