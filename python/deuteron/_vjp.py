"""Gradients without autograd; see `Kernel.vjp`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from . import _core
from ._custom_backward import CustomBackward, filled
from ._errors import make_error
from ._host_gradients import counted_once, version_of
from ._nests import aligned, hollowed, mapped, replaced, tensors_in

if TYPE_CHECKING:
    from ._kernel import Kernel, Names

Gradients = list[torch.Tensor | None]


class Recording(NamedTuple):
    """What `_core.Kernel._record` gives."""

    result: Any
    pullback: _core.Pullback | None
    inputs: tuple[torch.Tensor, ...]  # Those that it gives gradients for.
    outputs: tuple[torch.Tensor, ...]  # Those that it takes gradients of.
    saved: tuple[torch.Tensor, ...]
    bases: list[tuple[torch.Tensor, torch.Tensor]]  # The result's tensors, and what each views.


def _has_gradient_by_default(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and "float4" not in str(tensor.dtype)


def _positions(kernel: Kernel, args: tuple[Any, ...], wrt: Names) -> set[int]:
    code = kernel.fn.__code__
    names = code.co_varnames[: min(code.co_argcount, len(args))]
    positions = set()
    for item in [wrt] if isinstance(wrt, str | int) else wrt:
        position = names.index(item) if item in names else item
        if position not in range(len(names)) or not tensors_in(args[int(position)]):
            holders = [name for name, it in zip(names, args, strict=False) if tensors_in(it)]
            problem = f"wrt names {item!r}, which is no argument that holds a tensor of PyTorch's"
            raise make_error("argument", problem, f"choose among {', '.join(holders)}")
        positions.add(int(position))
    return positions


def own_copy(tensor: torch.Tensor, is_wanted: bool) -> torch.Tensor:
    """A new object outside autograd's graph, on the same memory unless that overlaps itself."""
    tensor = tensor.detach()
    if not is_wanted or tensor.layout != torch.strided or tensor.is_contiguous():
        return tensor
    return (
        tensor.contiguous() if _core.may_overlap_itself(tensor.shape, tensor.stride()) else tensor
    )


def select(
    kernel: Kernel, args: tuple[Any, ...], wrt: Names | None
) -> tuple[tuple[Any, ...], list[torch.Tensor]]:
    """`args` with tensors of their own, and those among them whose gradients are wanted."""
    positions = None if wrt is None else _positions(kernel, args, wrt)
    wanted = []

    def take(tensor: torch.Tensor, position: int) -> torch.Tensor:
        is_wanted = _has_gradient_by_default(tensor) if positions is None else position in positions
        tensor = own_copy(tensor, is_wanted)
        if is_wanted:
            wanted.append(tensor)
        return tensor

    copies = tuple(mapped(lambda it, i=i: take(it, i), arg) for i, arg in enumerate(args))  # type: ignore[misc]
    if not wanted:
        advice = "pass PyTorch tensors of floats, or name an integer one in wrt"
        raise make_error("argument", "no argument has a gradient", advice)
    return copies, wanted


class Form(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Form(*layout, tensor.dtype, tensor.device)

    @property
    def end(self) -> int:
        """The offset that follows its last element."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + (0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in steps))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def zero_gradient(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=_gradient_dtype(self.dtype), device=self.device)


def _gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16


def _spread(gradient: torch.Tensor, view: Form, base: Form) -> torch.Tensor:
    """The gradient of each place of `base`, from that of a view of it."""
    start, end = min(view.offset, base.offset), max(view.end, base.end)
    geometry = view.shape, view.strides, view.offset - start
    overlaps = _core.may_overlap_itself(view.shape, view.strides)
    is_whole = gradient.numel() == end - start and not overlaps
    if is_whole and gradient.stride() == view.strides:
        return gradient.as_strided(base.shape, base.strides)
    memory = gradient.new_empty(end - start, dtype=_gradient_dtype(gradient.dtype))
    if not is_whole:
        memory.zero_()
    if overlaps:
        places = torch.arange(end - start, device=memory.device).as_strided(*geometry)
        memory.index_put_((places,), gradient.to(memory.dtype), accumulate=True)
    else:
        memory.as_strided(*geometry).copy_(gradient)
    return memory.as_strided(base.shape, base.strides, base.offset - start)


def _sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    dtype = _gradient_dtype(a.dtype)
    return a.to(dtype) + b.to(dtype)


class Backward(Protocol):
    """What a forward leaves behind, but for its tensors."""

    def __call__(self, kept: tuple[torch.Tensor, ...], gradients: Gradients) -> Gradients:
        """From the gradients of the forward's `outputs` to those of the wanted tensors."""

    def serves(self, other: Any) -> bool:
        """Whether it would do what `other`, of a forward with the same shapes, does."""


class Forward(NamedTuple):
    result: Any
    outputs: list[torch.Tensor]
    kept: tuple[torch.Tensor, ...]
    backward: Backward


class _DerivedBackward:
    def __init__(
        self, recording: Recording, outputs: list[torch.Tensor], wanted: list[torch.Tensor]
    ) -> None:
        assert recording.pullback is not None
        self._pullback = recording.pullback
        inputs = {id(it): place for place, it in enumerate(recording.inputs)}
        self._places = [inputs.get(id(it)) for it in wanted]
        # A wanted input that is returned, and not written, gets that gradient directly.
        targets = [*wanted, *recording.outputs]
        self._forms = [Form.of(it) for it in targets]
        numbers = {id(it): number for number, it in enumerate(targets)}
        bases = {id(view): base for view, base in recording.bases}
        self._routes = []
        for place, view in enumerate(outputs):
            base = bases.get(id(view), view)
            if id(base) in numbers and view.dtype == base.dtype:
                form = None if view is base else Form.of(view)
                self._routes.append((place, numbers[id(base)], form))

    def __call__(self, kept: tuple[torch.Tensor, ...], gradients: Gradients) -> Gradients:
        forms, count = self._forms, len(self._places)
        sums: Gradients = [None] * len(forms)
        for place, target, view in self._routes:
            if (gradient := gradients[place]) is not None:
                if view is not None:
                    gradient = counted_once(_spread(gradient, view, forms[target]))
                earlier = sums[target]
                sums[target] = gradient if earlier is None else _sum(earlier, gradient)
        for target in range(count, len(forms)):
            if sums[target] is None:
                sums[target] = forms[target].zero_gradient()
        found = self._pullback.run(kept, tuple(sums[count:]))
        for target, source in enumerate(self._places):
            gradient = None if source is None else found[source]
            if gradient is None:
                gradient = forms[target].zero_gradient()
            direct = sums[target]
            sums[target] = gradient if direct is None else _sum(gradient, direct)
        return sums[:count]

    def serves(self, other: Any) -> bool:
        return self._pullback.has_same_tape(other._pullback)


class _BackwardByHand:
    def __init__(
        self,
        custom: CustomBackward,
        context: tuple[Any, Any, Any],
        result: Any,
        wanted: list[torch.Tensor],
    ) -> None:
        values = context[0]
        self._custom = custom
        self._needs = _needs_of(values, wanted)
        self._context, self._result = hollowed(context), hollowed(result)
        self._kinds = [(it.shape, it.dtype, it.device) for it in tensors_in(result)]
        inputs = {id(it): place for place, it in enumerate(tensors_in(values))}
        self._places = [inputs[id(it)] for it in wanted]

    @torch.no_grad()
    def __call__(self, kept: tuple[torch.Tensor, ...], gradients: Gradients) -> Gradients:
        values, result, saved = replaced(self._context, kept)
        given = [filled(it, *kind) for it, kind in zip(gradients, self._kinds, strict=True)]
        gradient = replaced(self._result, given, keeps_rest=False)
        extras = {"result": result, "needs": self._needs, "saved": saved}
        found = self._custom.run_backward(gradient, values, **extras)
        return [found[place] for place in self._places]

    def serves(self, other: Any) -> bool:
        return bool(self._context == other._context)


def _all_values(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """One for each of the kernel's parameters."""
    try:
        bound = inspect.signature(kernel.fn).bind(*args, **kwargs)
    except TypeError as error:
        raise make_error("argument", str(error), f"call it as {kernel.name} is defined") from None
    bound.apply_defaults()
    return tuple(bound.arguments.values())


def _needs_of(values: Sequence[Any], wanted: Sequence[torch.Tensor]) -> tuple[bool, ...]:
    numbers = {id(it) for it in wanted}
    return tuple(any(id(it) in numbers for it in tensors_in(value)) for value in values)


def run_forward(
    kernel: Kernel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: list[torch.Tensor],
    written: Sequence[torch.Tensor] = (),
) -> Forward:
    """The outputs are the result's tensors, and then `written` if the backward is derived."""
    custom = kernel._custom_backward
    if custom is None:
        recording = Recording(*kernel._record(args, kwargs, wanted))
        outputs = [*tensors_in(recording.result), *written]
        backward = _DerivedBackward(recording, outputs, wanted)
        return Forward(recording.result, outputs, recording.saved, backward)
    values = _all_values(kernel, args, kwargs)
    with torch.no_grad():
        result, saved = custom.run_forward(kernel, values, _needs_of(values, wanted))
    context = (values, result if custom.takes_result else None, saved)
    by_hand = _BackwardByHand(custom, context, result, wanted)
    return Forward(result, tensors_in(result), tuple(tensors_in(context)), by_hand)


class Pullback:
    """Gives the gradients of a call's arguments from those of its result, any number of times."""

    def __init__(self, args: tuple[Any, ...], wanted: list[torch.Tensor], forward: Forward) -> None:
        self._args = args
        self._forward = forward
        self._outputs = forward.outputs
        self._versions = [(it, version_of(it)) for it in forward.kept if not it.is_inference()]
        places = {id(it): place for place, it in enumerate(wanted)}
        self._places = [[places.get(id(it)) for it in tensors_in(arg)] for arg in args]
        if not self._outputs:
            problem = "the kernel returns no tensor that a gradient could be given for"
            raise make_error("gradient", problem, "return the tensors that it writes")

    def __call__(self, grad_outputs: Any) -> tuple[Any, ...]:
        for tensor, version in self._versions:
            if tensor._version != version:
                problem = "a tensor that the backward needs was changed in place after the forward"
                raise make_error("gradient", problem, "change a copy, or run the forward again")
        found = self._forward.backward(self._forward.kept, self._checked(grad_outputs))
        entries: list[Any] = []
        for arg, places in zip(self._args, self._places, strict=True):
            if not places or (len(places) == 1 and places[0] is None):
                entries.append(None)
            elif isinstance(arg, torch.Tensor):
                entries.append(found[places[0] or 0])
            elif places.count(None) == len(places):
                entries.append(None)
            else:
                items = [None if place is None else found[place] for place in places]
                entries.append(replaced(arg, items, keeps_rest=False))
        return tuple(entries)

    def _checked(self, given: Any) -> Gradients:
        result = self._forward.result
        if isinstance(result, torch.Tensor) and isinstance(given, tuple | list) and len(given) == 1:
            (given,) = given
        gradients = aligned(result, given, "grad_outputs")
        for place, (gradient, output) in enumerate(zip(gradients, self._outputs, strict=True)):
            if gradient is None:
                continue
            if (
                gradient.shape != output.shape
                or gradient.device != output.device
                or not gradient.is_floating_point()
            ):
                problem = (
                    f"the gradient of a result of shape {list(output.shape)} on {output.device} "
                    f"is {gradient.dtype}, of shape {list(gradient.shape)} on {gradient.device}"
                )
                advice = "give it floats of its own shape, on its own device"
                raise make_error("gradient", problem, advice)
            if gradient.requires_grad:
                gradients[place] = gradient.detach()
        return gradients


@torch.no_grad()
def with_pullback(kernel: Kernel, args: tuple[Any, ...], wrt: Names | None) -> tuple[Any, Pullback]:
    args, wanted = select(kernel, args, wrt)
    forward = run_forward(kernel, args, {}, wanted)
    return forward.result, Pullback(args, wanted, forward)
