import math

import torch

from deuteron import ops

from ..accuracy import CHUNK_ELEMENTS
from ..backward import scaled
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant

SIZES = [80, 120, 168, 224, 288, 360, 440, *(2**i for i in range(9, 22, 2))]
MATRICES: list[Shape] = sorted(
    ((m, n) for m in SIZES for n in SIZES if 4 * m * n < 8e9), key=math.prod
)
LAST_AXIS: dict[str, list[Shape]] = {
    "tiny": [(1003,), (13, 37)],
    "aligned": [(10_000,), (70, 520)],
    "suite": [(512,), (2**21,), (8192, 32768)],
    "sweep": [*((n,) for n in SIZES), *MATRICES],
}
FIRST_AXIS: dict[str, list[Shape]] = {"tiny": [(13, 37)], "aligned": [(70, 520)], "sweep": MATRICES}


def inputs(shape: Shape, dtype: torch.dtype, dim: int) -> Args:
    return torch.randn(shape, dtype=dtype), dim


def reference(x: torch.Tensor, dim: int) -> torch.Tensor:
    length = max(1, CHUNK_ELEMENTS * x.size(dim) // max(1, x.numel()))
    return torch.stack([chunk.double().sum(dim) for chunk in x.split(length, dim)]).sum(0)


def cost(shape: Shape, dtype: torch.dtype, dim: int) -> Cost:
    n = math.prod(shape)
    return Cost(n, (n + n // shape[dim]) * dtype.itemsize)


def result_shape(x: torch.Tensor, dim: int) -> Shape:
    return x.select(dim, 0).shape


FORWARD = Operator(
    name="sum",
    axes="[M x] N",
    variants=[
        Variant("", torch.float32, LAST_AXIS, {"dim": -1}),
        Variant("first_axis", torch.float32, FIRST_AXIS, {"dim": 0}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[ours(ops.sum), eager(torch.sum), torch_compile(torch.sum), triton("sum")],
    memory_bound=True,
    backward=Backward((0,), scaled(cost, 0, 1), result_shape),
)
