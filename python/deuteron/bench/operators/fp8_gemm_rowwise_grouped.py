from collections.abc import Callable
from functools import partial

import torch

from deuteron import ops

from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant
from . import _fp8

PRODUCTS = [(1024,) * 3, (2048, 1024, 1024), (2048,) * 3, (4096,) * 3, (8192, 4096, 4096)]
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(3, 24, 23, 48)],
    "aligned": [(4, 392, 144, 336)],
    "suite": [(2, 1024, 1024, 1024), (4, 2048, 2048, 2048), (4, 8192, 4096, 4096)],
    "sweep": [(groups, *sizes) for groups in (2, 4) for sizes in PRODUCTS],
}
# The counts, by M, of the small shapes. The others are split evenly.
UNEVEN = {24: [5, 0, 19], 392: [130, 0, 261, 1]}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    groups, m, n, k = shape
    a, a_scale = _fp8.quantised(_fp8.normal(m, k))
    b, b_scale = _fp8.quantised(_fp8.normal(groups * n, k))
    counts = torch.tensor(UNEVEN.get(m, [m // groups] * groups), dtype=torch.int32)
    return a, b, counts, a_scale, b_scale


def in_turn(
    product: Callable[..., torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    m_sizes: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
) -> torch.Tensor:
    counts, groups = m_sizes.tolist(), len(m_sizes)
    parts = a.split(counts), b.chunk(groups), a_scale.split(counts), b_scale.chunk(groups)
    return torch.cat(list(map(product, *parts)))


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    groups, m, n, k = shape
    return Cost(2 * m * n * k, m * k + groups * n * k + 4 * (m + groups * n) + 2 * m * n)


def with_offsets(
    a: torch.Tensor,
    b: torch.Tensor,
    m_sizes: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
) -> Args:
    groups, ends = len(m_sizes), m_sizes.cumsum(0, dtype=torch.int32)
    return a, b.view(groups, -1, b.size(1)).mT, a_scale, b_scale.view(groups, -1), ends


def grouped_mm(*args: torch.Tensor) -> torch.Tensor:
    a, b, a_scale, b_scale, ends = args
    return torch._scaled_grouped_mm(
        a, b, a_scale, b_scale, ends, out_dtype=torch.bfloat16, use_fast_accum=True
    )


FORWARD = Operator(
    name="fp8_gemm_rowwise_grouped",
    axes="G x M x N x K",
    variants=[Variant("", torch.bfloat16, SHAPES)],
    inputs=inputs,
    reference=partial(in_turn, _fp8.exact_product),
    cost=cost,
    implementations=[
        ours(ops.fp8_gemm_rowwise_grouped, note=_fp8.FAST),
        eager(partial(in_turn, _fp8.rowwise_mm), "eager_formula", "cpu"),
        eager(grouped_mm, "eager", "cuda", prepare=with_offsets, note=_fp8.FAST),
        torch_compile(grouped_mm, only_on="cuda", prepare=with_offsets, note=_fp8.FAST),
        triton("fp8_gemm_rowwise_grouped", note=_fp8.FAST),
    ],
)
