import itertools
from collections.abc import Sequence
from functools import partial

import torch

from deuteron import ops

from ..accuracy import TOLERANCES
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant
from . import gemm

Matrices = Sequence[torch.Tensor]

GROUPS = 4
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(5, 0, 19, 23, 37)],
    "aligned": [(136, 0, 264, 8, 152, 200)],
    "suite": [(n,) * (GROUPS + 2) for n in (128, 512, 1024)],
    "sweep": [(n,) * (GROUPS + 2) for n in (128, 256, 512, 1024)],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    *heights, n, k = shape
    a = [torch.rand(m, k, dtype=dtype) for m in heights]
    return a, [torch.rand(k, n, dtype=dtype) for _ in heights]


def reference(a: Matrices, b: Matrices) -> list[torch.Tensor]:
    return [gemm.reference(left, right) for left, right in zip(a, b, strict=True)]


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    *heights, n, k = shape
    m = sum(heights)
    return Cost(2 * m * n * k, (m * k + len(heights) * k * n + m * n) * dtype.itemsize)


def in_turn(a: Matrices, b: Matrices) -> list[torch.Tensor]:
    return [left @ right for left, right in zip(a, b, strict=True)]


def packed(a: Matrices, b: Matrices) -> Args:
    heights = [left.size(0) for left in a]
    ends = a[0].new_tensor(list(itertools.accumulate(heights)), dtype=torch.int32)
    return torch.cat(list(a)).bfloat16(), torch.stack(list(b)).bfloat16(), ends, heights


def grouped_mm(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, heights: list[int]
) -> Matrices:
    return torch._grouped_mm(a, b, ends).split(heights)


def grouped_mm_backward(
    g: torch.Tensor, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, heights: list[int]
) -> Matrices:
    return *torch._grouped_mm(g, b.mT, ends).split(heights), *torch._grouped_mm(a.T, g, ends)


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    *heights, n, k = shape
    m = sum(heights)
    return Cost(4 * m * n * k, (2 * m * k + 2 * len(heights) * k * n + m * n) * dtype.itemsize)


on_packed = partial(
    eager,
    name="eager_grouped_mm",
    only_on="cuda",
    dtype=torch.bfloat16,
    tolerance=TOLERANCES[torch.bfloat16],
    note="on packed bf16 inputs",
)


FORWARD = Operator(
    name="grouped_gemm",
    axes="each group's M x N x K",
    variants=[Variant("", torch.float16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.grouped_gemm),
        eager(in_turn),
        on_packed(grouped_mm, prepare=packed),
        torch_compile(in_turn),
        triton("grouped_gemm"),
    ],
    backward=Backward(
        (0, 1),
        backward_cost,
        lambda a, b: [(len(left), b[0].size(1)) for left in a],
        explicit=[
            on_packed(
                grouped_mm_backward,
                prepare=lambda g, *args: (torch.cat(g).bfloat16(), *packed(*args)),
            )
        ],
    ),
)
