import math
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from deuteron import ops

from ..accuracy import by_rows
from ..implementations import eager, ours, torch_compile, triton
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


def _with_backend(
    backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> torch.Tensor:
    with sdpa_kernel(backend):
        return formula(q, k, v, causal)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    queries, keys = q.size(2), k.size(2)
    mask = q.new_zeros(queries, keys, dtype=torch.float64)
    if causal:
        mask = mask.fill_(-math.inf).triu(1)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(mask, q, k.mT, alpha=q.size(2) ** -0.5).softmax(2) @ v

    heads = (tensor.flatten(0, 1) for tensor in (q, k, v))
    return by_rows(attend, *heads, row_elements=queries * keys).view(q.shape)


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
        eager(partial(_with_backend, SDPBackend.CUDNN_ATTENTION), "eager_cudnn", only_on="cuda"),
        eager(partial(_with_backend, SDPBackend.FLASH_ATTENTION), "eager_flash", only_on="cuda"),
        torch_compile(formula),
        triton("flash_attention"),
    ],
)
