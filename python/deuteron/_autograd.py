"""The nodes that kernels add to autograd's graph, and what the binding asks of PyTorch for them."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ._errors import Error, KernelWarning, make_error
from ._host_gradients import Isolated, places_of, pull_back, random_state
from ._source import error_at

__all__ = ["Isolated", "pull_back", "random_state"]


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`apply` without its checks for `torch.func`, whose tensors no kernel takes."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def refuse_second_derivative(kernel: Any) -> NoReturn:
    problem = f"{kernel.name} has no second derivative, which create_graph=True asks for"
    advice = "drop create_graph, or compute this part with PyTorch's operators"
    raise error_at(kernel.fn, "gradient", problem, advice)


class DeuteronKernel(torch.autograd.Function):
    """Takes the tensors whose gradients are wanted, and last the record of a finished forward."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.pullback, outputs, saved = args[-1]
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx.pullback.kernel)
        return *ctx.pullback.run(ctx.saved_tensors, gradients), None


add_node = direct_apply(DeuteronKernel)


class _Geometry(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int


class _Overwritten(NamedTuple):
    """A tensor that is no view, and the views of it that a kernel wrote."""

    layout: _Geometry
    views: list[tuple[int | None, _Geometry | None]]  # Which output each is. None is all of it.


def _geometry(tensor: torch.Tensor, base: torch.Tensor) -> _Geometry:
    offset = int(tensor.storage_offset() - base.storage_offset())
    return _Geometry(tensor.shape, tensor.stride(), offset)


def _split(
    gradient: torch.Tensor, whole: _Overwritten, outputs: list[torch.Tensor | None]
) -> torch.Tensor | None:
    """Moves the parts of `gradient` that were written to `outputs`, and gives the rest."""
    if len(whole.views) == 1 and whole.views[0][1] is None:
        if (place := whole.views[0][0]) is not None:
            outputs[place] = gradient
        return None
    rest = gradient.new_empty_strided(whole.layout.sizes, whole.layout.strides).copy_(gradient)
    for place, geometry in whole.views:
        part = rest.as_strided(*(geometry or whole.layout))
        if place is not None:
            outputs[place] = part.clone(memory_format=torch.contiguous_format)
        part.zero_()
    return rest


class DeuteronKernelInPlace(torch.autograd.Function):
    """As `DeuteronKernel`, with the tensors that were written ahead of the others.

    Autograd lets a node with several outputs write no view. So the views' bases stand in for them.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.pullback, fresh, saved, ctx.overwritten, ctx.output_count = args[-1]
        bases = args[: len(ctx.overwritten)]
        ctx.fresh_places = list(fresh)
        ctx.mark_dirty(*bases)
        ctx.save_for_backward(*saved)
        return *bases, *fresh.values()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx.pullback.kernel)
        outputs: list[torch.Tensor | None] = [None] * ctx.output_count
        rests = [_split(*pair, outputs) for pair in zip(gradients, ctx.overwritten, strict=False)]
        for place, gradient in zip(ctx.fresh_places, gradients[len(rests) :], strict=True):
            outputs[place] = gradient
        return *rests, *ctx.pullback.run(ctx.saved_tensors, tuple(outputs)), None


def add_writing_node(
    record: tuple[Any, Any, Any], sources: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
) -> None:
    pullback, outputs, saved = record
    places = {id(output): place for place, output in enumerate(outputs)}
    bases: dict[int, torch.Tensor] = {}
    overwritten: dict[int, _Overwritten] = {}
    for tensor in written:
        place = places.pop(id(tensor), None)
        if place is None and not tensor.requires_grad:
            continue
        base = bases.setdefault(id(base_of(tensor)), base_of(tensor))
        if base.dtype != tensor.dtype:
            problem = f"{pullback.kernel.name} writes to a {tensor.dtype} view of {base.dtype}"
            raise error_at(pullback.kernel.fn, "gradient", problem, "pass a copy of the view")
        whole = overwritten.setdefault(id(base), _Overwritten(_geometry(base, base), []))
        whole.views.append((place, None if tensor is base else _geometry(tensor, base)))
    fresh = {place: outputs[place] for place in places.values()}
    # A view refers to its base, which is about to refer to the node: saving it would make a cycle.
    saved = [tensor.detach() for tensor in saved]
    state = (pullback, fresh, saved, list(overwritten.values()), len(outputs))
    DeuteronKernelInPlace.apply(*bases.values(), *sources, state)


class KernelWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, error: Error, *sources: torch.Tensor) -> Any:
        ctx.error = error
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise copy.copy(ctx.error)


def refuse_backward(tensor: torch.Tensor, sources: Sequence[torch.Tensor], error: Error) -> None:
    """Records that a kernel wrote `tensor` from `sources`. A backward through it raises `error`."""
    if tensor.is_floating_point():
        KernelWithoutBackward.apply(tensor, error, *sources)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Whether autograd forbids changing `tensor` in place."""
    return any(each.requires_grad and each.is_leaf for each in (tensor, base_of(tensor)))


def has_tangent(tensor: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def fill(target: torch.Tensor, source: torch.Tensor, what: str) -> None:
    """Copies `source`, which errors call `what`, to a tensor that may be expanded."""
    if (source.shape, source.device) != (target.shape, target.device):
        problem = (
            f"{what} has the shape {list(source.shape)} on {source.device}, "
            f"but the backward needs {list(target.shape)} on {target.device}"
        )
        advice = "keep the forward's tensors as they are, and give gradients their shapes"
        raise make_error("gradient", problem, advice)
    if source.layout != torch.strided:
        source = source.to_dense()
    if 0 in target.stride():
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target, source = target[once], source[once]
    target.copy_(source.detach())


def fill_with_sums(target: torch.Tensor, source: torch.Tensor, what: str) -> None:
    """As `fill`, but a place that several elements share gets their sum. `target` is new."""
    terms = target.new_empty(target.shape, dtype=torch.promote_types(target.dtype, torch.float32))
    fill(terms, source, what)
    memory = target.as_strided([target.untyped_storage().nbytes() // target.element_size()], [1])
    memory.copy_(terms.new_zeros(len(memory)).index_put_((places_of(target),), terms, True))


def report_unrepeatable(kernel: Any) -> None:
    error = error_at(
        kernel.fn,
        "gradient",
        f"deterministic algorithms were switched on after the forward of {kernel.name}, "
        "which prepared a backward that adds in no fixed order",
        "call torch.use_deterministic_algorithms(True) before the forward",
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise error
    warnings.warn(str(error), KernelWarning, stacklevel=2)
