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
    "suite": [(4096, 1024), (4096, 4096), (4096, 15872)],
    "sweep": [(4096, n) for n in range(1024, 15872 + 1, 512)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    weight, bias = (torch.rand(shape[1], dtype=dtype) for _ in range(2))
    return -2.3 + 0.5 * torch.randn(shape, dtype=dtype), weight, bias, 1e-5


def formula(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    return by_rows(lambda rows: formula(rows, weight.double(), bias.double(), eps), x)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    m, n = shape
    return Cost(8 * m * n, 2 * m * n * dtype.itemsize)


BACKWARD = Backward(
    (0, 1, 2),
    scaled(cost, 1.5, 1.5),
    draw=lambda shape, dtype: 0.1 * torch.randn(shape, dtype=dtype),
)


FORWARD = Operator(
    name="layer_norm",
    axes="M x N",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.layer_norm),
        eager(formula),
        torch_compile(formula),
        triton("layer_norm", backward=True),
        liger(
            "layer_norm",
            lambda module, *args: module.LigerLayerNormFunction.apply(*args),
            autograd=Autograd(),
        ),
    ],
    memory_bound=True,
    backward=BACKWARD,
)
