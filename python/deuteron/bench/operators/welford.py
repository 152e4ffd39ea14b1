from dataclasses import replace
from types import ModuleType

import torch

from deuteron import ops

from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Operator, Shape, Variant
from . import layer_norm

WIDTHS = [1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192]
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 37)],
    "aligned": [(70, 520)],
    "suite": [(262144, d) for d in (1024, 3072, 8192)],
    "sweep": [(262144, d) for d in WIDTHS],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    weight, bias = (torch.randn(shape[1], dtype=dtype) for _ in range(2))
    return weight, bias, torch.randn(shape, dtype=dtype)


def formula(weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return layer_norm.formula(x, weight, bias, 1e-5)


def reference(weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """In float32, since the large shape has 2^31 elements."""
    return formula(weight.float(), bias.float(), x.float())


def with_liger(
    module: ModuleType, weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    return module.LigerLayerNormFunction.apply(x, weight, bias, 1e-5)


TWO_SUMS = "holds a row in registers, and sums it twice in place of Welford's update"

FORWARD = Operator(
    name="welford",
    axes="S x D",
    variants=[Variant("", torch.bfloat16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=layer_norm.cost,
    implementations=[
        ours(ops.welford),
        eager(formula),
        torch_compile(formula),
        triton("welford", backward=True, note=TWO_SUMS),
        liger("layer_norm", with_liger, note=TWO_SUMS, autograd=Autograd()),
    ],
    memory_bound=True,
    backward=replace(layer_norm.BACKWARD, result_shape=lambda weight, bias, x: x.shape),
)
