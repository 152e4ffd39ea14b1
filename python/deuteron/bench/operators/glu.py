"""swiglu and geglu, each as the gate alone and as a whole MLP."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F

from deuteron import Kernel, ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Backward, Cost, Implementation, Operator, Shape, Variant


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


def _mlp(
    gate: Callable[..., torch.Tensor],
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor,
    w_down: torch.Tensor,
) -> torch.Tensor:
    return F.linear(gate(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


def _triton_rivals(
    name: str, liger_function: str
) -> tuple[list[Implementation], list[Implementation]]:
    """Those of the gate, and those of the MLP."""

    def liger_gate(module: ModuleType, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return getattr(module, liger_function).apply(a, b)

    def liger_mlp(module: ModuleType, *args: torch.Tensor) -> torch.Tensor:
        return _mlp(partial(liger_gate, module), *args)

    options = {"gelu": name == "geglu"}
    products = "leaves the products to cuBLAS"
    in_place = Autograd(
        overwrites_inputs=True,
        note="writes the gradients over its own copy of the inputs, which is made only once",
    )
    # Repeated alone, the backward would soon multiply zeros, at a higher clock rate.
    after_forward = Autograd(
        ["fwd_bwd"], note=f"{products}; has no bwd row, since it overwrites what its forward saved"
    )
    return [
        triton("glu", backward=True, options=options),
        liger(name, liger_gate, autograd=in_place),
    ], [
        triton("glu_mlp", backward=True, options=options, note=products),
        liger(name, liger_mlp, note=products, autograd=after_forward),
    ]


def _operator(
    activation: Callable[[torch.Tensor], torch.Tensor],
    kernel: Kernel,
    whole: Kernel,
    liger_function: str,
    batch: int,
) -> Operator:
    def gate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return activation(a) * b

    def mlp(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return _mlp(gate, x, *weights)

    def mlp_reference(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        wide = [weight.double() for weight in weights]
        return by_rows(lambda rows: mlp(rows, *wide), x)

    gate_rivals, mlp_rivals = _triton_rivals(kernel.name, liger_function)
    of_mlp = {
        "inputs": mlp_inputs,
        "reference": mlp_reference,
        "cost": mlp_cost,
        "implementations": [ours(whole), eager(mlp), torch_compile(mlp), *mlp_rivals],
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
        implementations=[ours(kernel), eager(gate), torch_compile(gate), *gate_rivals],
        memory_bound=True,
        backward=Backward((0, 1), scaled(gate_cost, 2, 5 / 3)),
    )


SWIGLU = _operator(F.silu, ops.swiglu, ops.swiglu_mlp, "LigerSiLUMulFunction", batch=4)
GEGLU = _operator(
    partial(F.gelu, approximate="tanh"), ops.geglu, ops.geglu_mlp, "LigerGELUMulFunction", batch=8
)
