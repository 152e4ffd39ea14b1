from types import ModuleType

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Autograd, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(13, 37)],
    "aligned": [(70, 520)],
    "suite": [(2048, 1024), (2048, 8192), (2048, 32768)],
    "sweep": [(2048, 2**i) for i in range(10, 16)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return torch.randn(shape, dtype=dtype), torch.randn(shape[1], dtype=dtype), 1e-6


def formula(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return by_rows(lambda rows: formula(rows, weight.double(), eps), x)


def with_liger(
    module: ModuleType, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    offset, casting_mode, overwrites_gradient = 0.0, "llama", False
    return module.LigerRMSNormFunction.apply(
        x, weight, eps, offset, casting_mode, overwrites_gradient
    )


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    m, h = shape
    return Cost(4 * m * h, 2 * m * h * dtype.itemsize)


FORWARD = Operator(
    name="rms_norm",
    axes="M x H",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.rms_norm),
        eager(formula),
        torch_compile(formula),
        triton("rms_norm", backward=True),
        liger("rms_norm", with_liger, autograd=Autograd()),
    ],
    memory_bound=True,
    backward=Backward((0, 1), scaled(cost, 2, 1.5)),
)
