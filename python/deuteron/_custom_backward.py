"""Backwards that are written by hand; see `Kernel.backward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ._autograd import direct_apply, is_leaf_or_its_view, refuse_second_derivative
from ._errors import Error
from ._nests import aligned, hollowed, replaced, tensors_in
from ._source import error_at

if TYPE_CHECKING:
    from ._kernel import Kernel


def is_quantised(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1


def _keywords_of(function: Callable[..., Any] | None) -> set[str]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return {it.name for it in parameters if it.kind is it.KEYWORD_ONLY}


class CustomBackward:
    """Its `values` are a tuple with one for each of the kernel's parameters."""

    def __init__(
        self, kernel: Kernel, function: Callable[..., Any], forward: Callable[..., Any] | None
    ) -> None:
        self.function = function
        self._forward = forward
        self._names = list(inspect.signature(kernel.fn).parameters)
        self._positional_count = kernel.fn.__code__.co_argcount
        self._extras = _keywords_of(function) & {"result", "needs", "saved"} - set(self._names)
        self._forward_takes_needs = "needs" in _keywords_of(forward) - set(self._names)
        self.takes_result = "result" in self._extras
        if "saved" in self._extras and forward is None:
            self._refuse("takes saved, but nothing saves", "write @kernel.backward(forward=...)")
        keywords = dict.fromkeys([*self._names[self._positional_count :], *self._extras])
        try:
            inspect.signature(function).bind(
                None, *self._names[: self._positional_count], **keywords
            )
        except TypeError as error:
            advice = f"give it the parameters (grad, {', '.join(self._names)})"
            self._refuse(f"cannot be called: {error}", advice)

    def _refuse(self, problem: str, advice: str) -> NoReturn:
        name = getattr(self.function, "__name__", "")
        raise error_at(
            self.function, "gradient", f"the backward {name} {problem}", advice
        ) from None

    def _call(self, function: Any, first: Any, values: Sequence[Any], extras: Any) -> Any:
        count = self._positional_count
        if count < len(values):
            extras = {**dict(zip(self._names[count:], values[count:], strict=True)), **extras}
        return function(*first, *values[:count], **extras)

    def run_forward(
        self, kernel: Kernel, values: Sequence[Any], needs: tuple[bool, ...]
    ) -> tuple[Any, Any]:
        """The result, and what is saved."""
        if self._forward is None:
            return self._call(kernel, (), values, {}), None
        extras = {"needs": needs} if self._forward_takes_needs else {}
        pair = self._call(self._forward, (), values, extras)
        if not isinstance(pair, tuple) or len(pair) != 2:
            problem = "a forward= must return a pair"
            raise error_at(self._forward, "gradient", problem, "return result, saved")
        return pair

    def run_backward(
        self, gradient: Any, values: Sequence[Any], **extras: Any
    ) -> list[torch.Tensor | None]:
        """A checked gradient for each of the tensors in `values`."""
        extras = {name: extras[name] for name in self._extras}
        given = self._call(self.function, (gradient,), values, extras)
        if len(values) == 1 and not (isinstance(given, tuple) and len(given) == 1):
            given = (given,)
        if not isinstance(given, tuple | list) or len(given) != len(values):
            count = len(given) if isinstance(given, tuple | list) else 1
            self._refuse(
                f"returns {count} gradients for {len(values)} parameters",
                f"return one for each of {', '.join(self._names)}, with None where there is none",
            )
        gradients = []
        for name, value, entry in zip(self._names, values, given, strict=True):
            try:
                found = aligned(value, entry, f"the gradient of {name}")
            except Error as error:
                raise error_at(self.function, "gradient", *_parts_of(error)) from None
            for tensor, each in zip(tensors_in(value), found, strict=True):
                if each is not None:
                    self._check(name, tensor, each)
            gradients += found
        return gradients

    def _check(self, name: str, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
        if is_quantised(tensor):
            if is_quantised(gradient):
                advice = "give a quantised operand's gradient a float dtype of 16 bits or more"
                self._refuse(f"gives {name} a gradient of {gradient.dtype}", advice)
            aspects: Sequence[str] = ("device",)
        else:
            aspects = ("shape", "dtype", "device")
        for aspect in aspects:
            found, wanted = getattr(gradient, aspect), getattr(tensor, aspect)
            if found != wanted:
                self._refuse(
                    f"gives {name} a gradient whose {aspect} is {found}, not {wanted}",
                    "a gradient has the shape, the dtype and the device of its tensor",
                )


def _parts_of(error: Error) -> tuple[str, str]:
    problem, _, advice = str(error).partition("]: ")[2].partition("\nhelp: ")
    return problem, advice


def filled(gradient: torch.Tensor | None, sizes: Any, dtype: torch.dtype, device: Any) -> Any:
    """The gradient of such a tensor, as a custom backward gets it."""
    if not dtype.is_floating_point:
        return None
    if gradient is None:
        return torch.zeros(sizes, dtype=dtype, device=device)
    if gradient.dtype != dtype and dtype.itemsize > 1:
        gradient = gradient.to(dtype)
    return gradient.to_dense().resolve_neg().contiguous()


class DeuteronCustomKernel(torch.autograd.Function):
    """Takes the tensors of the arguments, and last the rest of the call."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        kernel, values, needs, written, shells = args[-1]
        custom = kernel._custom_backward
        result, saved = custom.run_forward(kernel, values, needs)
        outputs = tensors_in(result)
        shells.append(hollowed(result))
        ctx.kernel, ctx.custom, ctx.needs, ctx.result = kernel, custom, needs, shells[0]
        ctx.kinds = [(it.shape, it.dtype, it.device) for it in outputs]
        kept = (values, result if custom.takes_result else None, saved)
        ctx.shell = hollowed(kept)
        # A view of an output refers to that, and so to this node: saving it would make a cycle.
        ctx.save_for_backward(*[it if it._base is None else it.detach() for it in tensors_in(kept)])
        ctx.mark_dirty(*written)
        ctx.set_materialize_grads(False)
        return *outputs, *(it for it in written if not any(it is each for each in outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx.kernel)
        if any(it is not None for it in gradients[len(ctx.kinds) :]):
            problem = "a gradient reaches an argument that the kernel writes but does not return"
            advice = "return it, so that the backward that is written by hand gets its gradient"
            raise error_at(ctx.kernel.fn, "gradient", problem, advice)
        values, result, saved = replaced(ctx.shell, ctx.saved_tensors)
        given = [filled(it, *kind) for it, kind in zip(gradients, ctx.kinds, strict=False)]
        gradient = replaced(ctx.result, given, keeps_rest=False)
        found = ctx.custom.run_backward(
            gradient, values, result=result, needs=ctx.needs, saved=saved
        )
        needed = zip(found, ctx.needs_input_grad, strict=False)
        return *(it if is_needed else None for it, is_needed in needed), None


_apply = direct_apply(DeuteronCustomKernel)


def call_for_autograd(
    kernel: Kernel,
    values: tuple[Any, ...],
    sources: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
) -> Any:
    """`sources` are the tensors that require gradients, and `written` those that are written."""
    nested = [tensors_in(value) for value in values]
    inputs = [tensor for tensors in nested for tensor in tensors]
    dirty = list({id(it): it for it in written if it.is_floating_point()}.values())
    if not {id(it) for it in (*sources, *dirty)} <= {id(it) for it in inputs}:
        problem = "a tensor that needs a gradient is captured, or is an object's attribute"
        advice = "a backward that is written by hand covers arguments, containers and dataclasses"
        raise error_at(kernel.fn, "gradient", problem, advice)
    if any(it._base is not None or is_leaf_or_its_view(it) for it in dirty):
        problem = "the kernel writes to a view, or to a leaf that requires gradients"
        raise error_at(kernel.fn, "gradient", problem, "pass a clone")
    needs = tuple(any(it.requires_grad for it in tensors) for tensors in nested)
    shells: list[Any] = []
    outputs = _apply(*inputs, (kernel, values, needs, dirty, shells))
    return replaced(shells[0], outputs)
