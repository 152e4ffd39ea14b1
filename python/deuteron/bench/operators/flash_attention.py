import math

import torch
import torch.nn.functional as F

from deuteron import ops

from ..attention import attend, backward_of, causal_mask, forced
from ..implementations import eager, ours, pointers, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant


def _shapes(d: int) -> dict[str, list[Shape]]:
    return {
        "aligned": [(1, 2, 328, d)],
        "suite": [(4, 48, s, d) for s in (128, 1024, 4096)],
        "sweep": [(4, 48, 2**i, d) for i in range(7, 15)],
    }


SHAPES: dict[str, list[Shape]] = {"tiny": [(2, 3, 37, 24)], **_shapes(64)}


def inputs(shape: Shape, dtype: torch.dtype, causal: bool) -> Args:
    return *(torch.randn(shape, dtype=dtype) for _ in range(3)), causal


def formula(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return attend(q, k, v, mask_mod=causal_mask if causal else None)


def cost(shape: Shape, dtype: torch.dtype, causal: bool) -> Cost:
    elements = math.prod(shape)
    return Cost(4 * elements * shape[2] * (0.5 if causal else 1), 4 * elements * dtype.itemsize)


FORWARD = Operator(
    name="flash_attention",
    axes="B x H x S x D",
    variants=[
        Variant("full", torch.bfloat16, SHAPES, {"causal": False}),
        Variant("causal", torch.bfloat16, SHAPES, {"causal": True}),
        Variant("full_d128", torch.bfloat16, _shapes(128), {"causal": False}),
        Variant("causal_d128", torch.bfloat16, _shapes(128), {"causal": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.flash_attention),
        eager(formula, only_on="cpu"),
        forced("cudnn", formula),
        forced("flash", formula),
        torch_compile(formula),
        triton("flash_attention", backward=True),
        pointers("pointer_attention"),
    ],
    backward=backward_of(cost),
)
