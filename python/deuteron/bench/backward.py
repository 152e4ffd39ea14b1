"""Derives an operator's `bwd` and `fwd_bwd` benchmarks from its forward one.

Their inputs are the gradient of the forward's result, and then the forward's own inputs. Their
result is a flat list of gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from deuteron import Kernel

from .accuracy import Result, is_dense, mapped, tensors_in
from .model import (
    Args,
    Backward,
    Call,
    Cost,
    Implementation,
    Operator,
    Setup,
    Shape,
    WithPullback,
    in_family,
)

MODES = ("bwd", "fwd_bwd")
GRADIENT_IN_FORWARD = "has no bwd row, since its forward computes the gradient"


def of_loss(wanted: Sequence[int], cost: Callable[..., Cost], **fields: Any) -> Backward:
    return Backward(wanted, cost, result_shape=lambda *args: (), draw=torch.ones, **fields)


def scaled(cost: Callable[..., Cost], flops: float, bytes: float) -> Callable[..., Cost]:
    def multiple(*args: Any, **options: Any) -> Cost:
        forward = cost(*args, **options)
        return Cost(flops * forward.flops, int(bytes * forward.bytes))

    return multiple


def _with_leaves(
    args: Args, wanted: Sequence[int], convert: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[Args, list[torch.Tensor]]:
    """The arguments with new leaves of autograd in place of the wanted ones, and those leaves."""
    changed = list(args)
    for position in wanted:
        changed[position] = mapped(lambda t: convert(t.detach()).requires_grad_(), args[position])
    return tuple(changed), tensors_in([changed[position] for position in wanted])


def exact_gradients(forward: Operator, incoming: Result, *args: Any) -> list[torch.Tensor]:
    """Autograd through the forward's reference, in float32 or better."""
    backward = forward.backward
    assert backward is not None
    real = backward.dequantised(*args) if backward.dequantised else args
    real, leaves = _with_leaves(real, backward.wanted, torch.Tensor.float)
    with torch.enable_grad():
        results = tensors_in((backward.reference or forward.reference)(*real))
    pairs = zip(results, tensors_in(incoming), strict=True)
    torch.autograd.backward(results, [gradient.to(result.dtype) for result, gradient in pairs])
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def _materialised(gradients: Sequence[torch.Tensor], incoming: Result) -> list[torch.Tensor]:
    """Autograd passes on views where it can, but each gradient is to be written in full."""
    borrowed = {tensor.data_ptr() for tensor in tensors_in(incoming)}
    return [
        gradient
        if is_dense(gradient) and gradient.data_ptr() not in borrowed
        else gradient.clone(memory_format=torch.contiguous_format)
        for gradient in gradients
    ]


def _is_quantised(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 1


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16().contiguous() if _is_quantised(tensor) else tensor


@contextlib.contextmanager
def _keeping_saved_tensors(is_needed: bool) -> Iterator[None]:
    """A compiled backward may otherwise overwrite what the forward saved, and so run only once."""
    if not is_needed:
        yield
        return
    from torch._functorch import config

    with config.patch(donated_buffer=False):
        yield


def _through_autograd(
    setup: Setup, wanted: Sequence[int], mode: str, is_compiled: bool, inputs: Args
) -> Call:
    incoming, originals = inputs[0], inputs[1:]
    args, leaves = _with_leaves(originals, wanted, _widened)
    pairs = zip(leaves, tensors_in([originals[position] for position in wanted]), strict=True)
    copies = [(leaf.data, original) for leaf, original in pairs if _is_quantised(original)]
    forward = setup(args)

    def pull(result: Result) -> Result:
        for copy, original in copies:  # A backward has only the quantised operands to start from.
            copy.copy_(original)
        gradients = torch.autograd.grad(
            tensors_in(result), leaves, tensors_in(incoming), retain_graph=mode == "bwd"
        )
        return _materialised(gradients, incoming)

    if mode == "fwd_bwd":
        return lambda: pull(forward())
    with _keeping_saved_tensors(is_compiled):
        return partial(pull, forward())


def _on_copies(setup: Setup, wanted: Sequence[int], inputs: Args) -> Call:
    incoming, args = inputs[0], inputs[1:]
    return setup((incoming, *_with_leaves(args, wanted, torch.clone)[0]))


def _in_turn(forward: Setup, backward: Setup, inputs: Args) -> Call:
    first, second = forward(inputs[1:]), backward(inputs)
    return lambda: (first(), second())[1]


def _through_pullback(kernel: Kernel, wanted: Sequence[int], mode: str, inputs: Args) -> Call:
    """Unlike autograd, this reaches quantised operands too."""
    incoming, args = inputs[0], inputs[1:]
    present = [position for position in wanted if args[position] is not None]
    if mode == "fwd_bwd":
        return lambda: kernel.vjp(args, incoming, wrt=present)
    return partial(kernel.with_pullback(args, wrt=present)[1], incoming)


def _by_hand(with_pullback: WithPullback, mode: str, inputs: Args) -> Call:
    incoming, args = inputs[0], inputs[1:]
    if mode == "fwd_bwd":
        return lambda: with_pullback(*args)(incoming)
    return partial(with_pullback(*args), incoming)


def _implementation(forward: Implementation, backward: Backward, mode: str) -> Implementation:
    if forward.kernel is not None:
        ours = partial(_through_pullback, forward.kernel, backward.wanted, mode)
        return replace(forward, candidates=lambda device: {"": ours}, note="")
    if pullbacks := forward.pullbacks:
        return replace(
            forward,
            candidates=lambda device: {
                name: partial(_by_hand, it, mode) for name, it in pullbacks(device).items()
            },
        )
    explicit = next((i for i in backward.explicit if i.name == forward.name), None)
    if explicit and mode == "bwd":
        return explicit

    def candidates(device: str) -> dict[str, Setup]:
        setups = forward.candidates(device)
        if explicit:
            second = explicit.candidates(device)
            return {name: partial(_in_turn, setup, second[name]) for name, setup in setups.items()}
        is_compiled = in_family(forward.name, "torch_compile")
        pulled: dict[str, Setup] = {
            name: partial(_through_autograd, setup, backward.wanted, mode, is_compiled)
            for name, setup in setups.items()
        }
        if forward.autograd and forward.autograd.overwrites_inputs:
            return {name: partial(_on_copies, it, backward.wanted) for name, it in pulled.items()}
        return pulled

    if forward.autograd:
        return replace(forward, candidates=candidates, note=forward.autograd.note)
    return replace(explicit or forward, candidates=candidates)


def _has_backward(forward: Implementation, mode: str) -> bool:
    if forward.autograd:
        return mode in forward.autograd.modes
    return bool(forward.pullbacks) or not in_family(forward.name, "triton")


def _fields(forward: Operator, mode: str, result_dtype: torch.dtype) -> dict[str, Any]:
    """Those of `Operator` in which a backward benchmark differs from the forward one."""
    backward = forward.backward
    assert backward is not None

    def of_forward(dtype: torch.dtype) -> torch.dtype:
        """A variant's dtype is that of its gradients, which a precision may have changed."""
        return result_dtype if backward.dtype else dtype

    def inputs(shape: Shape, dtype: torch.dtype, **options: Any) -> Args:
        args = forward.inputs(shape, of_forward(dtype), **options)
        first = args[backward.wanted[0]]
        size = backward.result_shape(*args) if backward.result_shape else first.shape
        draw = partial(backward.draw, dtype=of_forward(dtype))
        return [*map(draw, size)] if isinstance(size, list) else draw(size), *args

    def cost(shape: Shape, dtype: torch.dtype, **options: Any) -> Cost:
        parts = [backward.cost, *[forward.cost] * (mode == "fwd_bwd")]
        costs = [part(shape, of_forward(dtype), **options) for part in parts]
        return Cost(sum(c.flops for c in costs), sum(c.bytes for c in costs))

    return {
        "inputs": inputs,
        "reference": partial(exact_gradients, forward),
        "cost": cost,
        "implementations": [
            _implementation(implementation, backward, mode)
            for implementation in backward.implementations or forward.implementations
            if _has_backward(implementation, mode)
        ],
    }


def derived(forward: Operator) -> list[Operator]:
    """The benchmarks of `MODES`, if the operator has a backward."""
    backward = forward.backward
    if backward is None:
        return []

    def in_mode(mode: str) -> Operator:
        variants = [
            replace(
                variant,
                dtype=backward.dtype or variant.dtype,
                tolerance=None if backward.dtype else variant.tolerance,
                own={**variant.own, **_fields(forward.of(variant), mode, variant.dtype)},
                read_bound=(),
                in_means=variant.in_means and backward.in_means,
            )
            for variant in forward.variants
        ]
        fields = _fields(forward, mode, forward.variants[0].dtype)
        return replace(forward, mode=mode, variants=variants, **fields)

    return [in_mode(mode) for mode in MODES]
