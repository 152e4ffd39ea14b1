"""swiglu and geglu, each as the gate alone and as a whole MLP."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from deuteron import Kernel, ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, ours, torch_compile
from ..model import Args, Backward, Cost, Operator, Shape, Variant


def _shapes(batch: int) -> dict[str, list[Shape]]:
    return {
        "tiny": [(2, 5, 24, 44)],
        "aligned": [(2, 68, 136, 200)],
        "suite": [(batch, t, 4096, 11008) for t in (1024, 2048, 4096)],
        "sweep": [(batch, 2**i, 4096, 11008) for i in range(10, 14)],
    }


def gate_inputs(shape: Shape, dtype: torch.dtype) -> Args:
    b, t, _, i = shape
    return torch.randn(b, t, i, dtype=dtype), torch.randn(b, t, i, dtype=dtype)


def gate_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    b, t, _, i = shape
    return Cost(5 * b * t * i, 3 * b * t * i * dtype.itemsize)


def _linear_weight(outputs: int, inputs: int, dtype: torch.dtype) -> torch.Tensor:
    """As `nn.Linear` starts."""
    return torch.empty(outputs, inputs, dtype=dtype).uniform_(-(inputs**-0.5), inputs**-0.5)


def mlp_inputs(shape: Shape, dtype: torch.dtype) -> Args:
    b, t, h, i = shape
    weights = [_linear_weight(*sizes, dtype) for sizes in [(i, h), (i, h), (h, i)]]
    return torch.randn(b, t, h, dtype=dtype), *weights


def mlp_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    b, t, h, i = shape
    return Cost(6 * b * t * h * i, (2 * b * t * h + 3 * h * i) * dtype.itemsize)


def mlp_backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    b, t, h, i = shape
    return Cost(12 * b * t * h * i, (3 * b * t * h + 6 * h * i) * dtype.itemsize)


def _operator(
    activation: Callable[[torch.Tensor], torch.Tensor], kernel: Kernel, whole: Kernel, batch: int
) -> Operator:
    def gate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return activation(a) * b

    def mlp(
        x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor
    ) -> torch.Tensor:
        return F.linear(gate(F.linear(x, w_gate), F.linear(x, w_up)), w_down)

    def mlp_reference(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        wide = [weight.double() for weight in weights]
        return by_rows(lambda rows: mlp(rows, *wide), x)

    of_mlp = {
        "inputs": mlp_inputs,
        "reference": mlp_reference,
        "cost": mlp_cost,
        "implementations": [ours(whole), eager(mlp), torch_compile(mlp)],
        "memory_bound": False,
        "backward": Backward((0, 1, 2, 3), mlp_backward_cost),
    }
    return Operator(
        name=kernel.name,
        axes="B x T x H x I",
        variants=[
            Variant("gate", torch.bfloat16, _shapes(batch)),
            Variant("mlp", torch.bfloat16, _shapes(batch), own=of_mlp),
        ],
        inputs=gate_inputs,
        reference=partial(by_rows, gate),
        cost=gate_cost,
        implementations=[ours(kernel), eager(gate), torch_compile(gate)],
        memory_bound=True,
        backward=Backward((0, 1), scaled(gate_cost, 2, 5 / 3)),
    )


SWIGLU = _operator(F.silu, ops.swiglu, ops.swiglu_mlp, batch=4)
GEGLU = _operator(partial(F.gelu, approximate="tanh"), ops.geglu, ops.geglu_mlp, batch=8)
