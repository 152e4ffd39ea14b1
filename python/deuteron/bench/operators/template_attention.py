import math
from typing import Any

import torch

from deuteron import ops

from ..attention import (
    Mod,
    attend,
    backward_of,
    biased,
    dense_bias,
    forced,
    library_block_mask,
    library_flex,
)
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(2, 3, 37, 24)],
    "aligned": [(1, 2, 456, 64)],
    "suite": [(1, 16, 2048, 64), (4, 16, 4096, 64), (16, 16, 4096, 64)],
    "sweep": [(16, 16, 4096, 64)],
}


def _bound(length: int) -> int:
    return {37: 10, 456: 256}.get(length, 1024)


def mask_of(bound: int) -> Mod:
    return lambda b, h, i, j: (j <= i) | ((i <= bound) & (j <= bound))


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    return *(torch.randn(shape, dtype=dtype) for _ in range(3)), _bound(shape[2])


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bound: int) -> torch.Tensor:
    return attend(q, k, v, mask_mod=mask_of(bound), scale=1)


def with_bias(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bound: int) -> Args:
    return q, k, v, dense_bias(q, None, mask_of(bound))


def masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return biased(q, k, v, bias, scale=1.0)


def with_block_mask(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bound: int) -> Args:
    return q, k, v, library_block_mask(mask_of(bound), 1, q, k)


def flex(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_mask: Any) -> torch.Tensor:
    return library_flex(q, k, v, block_mask=block_mask, scale=1.0)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    batch, heads, s, d = shape
    prefix = min(_bound(s) + 1, s)
    pairs = (s * (s + 1) + prefix * (prefix - 1)) // 2
    return Cost(4 * batch * heads * pairs * d, 4 * math.prod(shape) * dtype.itemsize)


FORWARD = Operator(
    name="template_attention",
    axes="B x H x S x D",
    variants=[Variant("", torch.float16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.template_attention),
        eager(masked, prepare=with_bias),
        forced("cudnn", masked, prepare=with_bias),
        torch_compile(flex, only_on="cuda", prepare=with_block_mask),
        triton("template_attention"),
    ],
    backward=backward_of(cost),
)
