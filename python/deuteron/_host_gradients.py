"""Gradients through the host code that only Python can run, which autograd differentiates."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from . import _core
from ._errors import make_error
from ._host_code import span_of
from ._nests import mapped, tensors_in


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Isolated:
    """Takes a call back's operands out of autograd's graph, in place, and watches them."""

    def __init__(self, operands: list[Any]) -> None:
        self._operands = list(operands)
        self._had_gradients = torch.is_grad_enabled()
        tensors = [it for it in operands if isinstance(it, torch.Tensor) and it.is_floating_point()]
        self._versions = [(tensor, version_of(tensor)) for tensor in tensors]
        operands[:] = [it.detach() if isinstance(it, torch.Tensor) else it for it in operands]

    def changed(self) -> list[torch.Tensor]:
        return [tensor for tensor, version in self._versions if version_of(tensor) != version]

    def has_switched_gradients(self) -> bool:
        return torch.is_grad_enabled() != self._had_gradients

    def hides_tensors(self) -> bool:
        holders = [it for it in self._operands if not isinstance(it, torch.Tensor)]
        return any(tensor.is_floating_point() for tensor in tensors_in(holders))


class RandomState(NamedTuple):
    cpu: torch.Tensor
    gpu: torch.Tensor | None  # It cannot be read while a graph is captured.
    device: torch.device

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu, self.device)

    def equals(self, other: "RandomState") -> bool:
        pairs = zip(self[:2], other[:2], strict=True)
        return all(a is None or b is None or torch.equal(a, b) for a, b in pairs)


def _is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def random_state(like: torch.Tensor) -> RandomState:
    """That of the default generators of the CPU and of the device of `like`."""
    has_gpu = like.is_cuda and not _is_capturing(like)
    gpu = torch.cuda.get_rng_state(like.device) if has_gpu else None
    return RandomState(torch.get_rng_state(), gpu, like.device)


def _refuse_random_numbers() -> NoReturn:
    problem = "the backward cannot draw the random numbers of this Python code again"
    raise make_error("gradient", problem, "draw them on a line of their own")


class _WithoutOwnGenerators(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("generator") is not None:
            _refuse_random_numbers()
        return func(*args, **(kwargs or {}))


def _without_random_numbers() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if torch.Tag.nondeterministic_seeded in func.tags:
                _refuse_random_numbers()
            return func(*args, **(kwargs or {}))

    return Mode()


@contextlib.contextmanager
def _replaying(state: RandomState | None, like: torch.Tensor) -> Iterator[None]:
    """Gives the code within the random numbers that followed `state`, or else refuses it any."""
    now = random_state(like)
    if state is not None and not _is_capturing(like):
        state.restore()
    else:
        state = None
    try:
        with _without_random_numbers() if _is_capturing(like) else _WithoutOwnGenerators():
            yield
        if state is None and not now.equals(random_state(like)):
            _refuse_random_numbers()
    finally:
        now.restore()


def places_of(tensor: torch.Tensor) -> torch.Tensor:
    """The offset of each element from the first."""
    span = span_of(tensor.shape, tensor.stride())
    return torch.arange(span, device=tensor.device).as_strided(tensor.shape, tensor.stride())


def counted_once(sums: torch.Tensor) -> torch.Tensor:
    """A gradient in which, of the elements of `sums` that share a place, all but one are zero."""
    if sums.is_contiguous() or not _core.may_overlap_itself(sums.shape, sums.stride()):
        return sums
    places = places_of(sums).flatten()
    numbers = torch.arange(len(places), device=sums.device)
    last = places.new_zeros(sums.untyped_storage().nbytes() // sums.element_size())
    last.scatter_reduce_(0, places, numbers, "amax")
    return sums.where((last[places] == numbers).view(sums.shape), 0)


def pull_back(
    function: Callable[..., Any],
    operands: Sequence[Any],
    wanted: Sequence[bool],
    gradients: Sequence[torch.Tensor | None],
    state: RandomState | None = None,
) -> tuple[torch.Tensor | None, ...]:
    """Runs `function` again, and gives the gradients of the `wanted` operands.

    `gradients` has an entry for each tensor that it gives, as `counted_once` takes them. `state` is
    that before its first run.
    """
    with torch.inference_mode(False), torch.enable_grad():
        operands = [mapped(_ordinary, operand) for operand in operands]
        leaves = [it for it, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
        for leaf in leaves:
            leaf.requires_grad_()
        with _replaying(state, leaves[0]):
            values = tensors_in(function(*operands))
        pairs = [
            (value, _ordinary(counted_once(gradient)).to(value))
            for value, gradient in zip(values, gradients, strict=True)
            if gradient is not None and value.requires_grad
        ]
        found = iter(
            torch.autograd.grad(
                [a for a, _ in pairs], leaves, [b for _, b in pairs], materialize_grads=True
            )
            if pairs
            else map(torch.zeros_like, leaves)
        )
        return tuple(next(found).detach().to_dense() if it else None for it in wanted)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()
