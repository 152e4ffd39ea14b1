"""What the benchmarks of attention share: the formula, and PyTorch's kernels for it."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .accuracy import CHUNK_ELEMENTS, by_rows
from .backward import scaled
from .implementations import Function, eager
from .model import Backward, Cost, Implementation

Mod = Callable[..., torch.Tensor]
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def causal_mask(b: Any, h: Any, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    return j <= i


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """FlexAttention's formula, in float64 and in chunks of heads and of queries."""
    batch, heads, queries, d = q.shape
    keys = k.size(2)
    arange = partial(torch.arange, device=q.device)

    def part(
        i: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, head: torch.Tensor
    ) -> torch.Tensor:
        indices = head // heads, head % heads, i[:, None], arange(keys)
        scores = q @ k.mT * (d**-0.5 if scale is None else scale)
        if score_mod:
            scores = score_mod(scores, *indices)
        if mask_mod is None:
            return scores.softmax(2) @ v
        dropped = ~mask_mod(*indices)
        return scores.masked_fill(dropped, -math.inf).softmax(2).masked_fill(dropped, 0) @ v

    group = heads // k.size(1)
    q, k, v = (t.flatten(0, 1) for t in (q, *(_repeat_heads(t, group) for t in (k, v))))
    head = arange(batch * heads)[:, None, None]
    rows = max(1, CHUNK_ELEMENTS // keys)
    parts = [
        by_rows(partial(part, i), some, k, v, head, row_elements=max(len(i), d) * keys)
        for i, some in zip(arange(queries).split(rows), q.split(rows, 1), strict=True)
    ]
    return torch.cat(parts, 1).unflatten(0, (batch, heads))


def _repeat_heads(tensor: torch.Tensor, times: int) -> torch.Tensor:
    return tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def dense_bias(q: torch.Tensor, score_mod: Mod | None, mask_mod: Mod | None) -> torch.Tensor:
    """For mods that only add to the scores. Each row's largest is 0, or rounding would spoil it."""
    head, j = (torch.arange(size, device=q.device) for size in q.shape[1:3])
    indices = 0, head[:, None, None], j[:, None], j
    bias = torch.zeros(1, 1, 1, len(j), device=q.device)
    if score_mod:
        bias = score_mod(bias, *indices)
    if mask_mod:
        bias = torch.where(mask_mod(*indices), bias, -math.inf)
    return (bias - bias.amax(3, keepdim=True)).to(q.dtype)


def biased(*operands: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    q, k, v, bias = operands
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).contiguous()


def forced(backend: str, function: Function, **fields: Any) -> Implementation:
    """The rival `eager_<backend>`: a function whose attention may use only that kernel."""

    def call(*args: Any) -> torch.Tensor:
        with sdpa_kernel(BACKENDS[backend]):
            return function(*args)

    return eager(call, f"eager_{backend}", only_on="cuda", **fields)


def library_flex(*args: Any, **options: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention  # This takes seconds.

    return flex_attention(*args, **options)


def library_block_mask(mask_mod: Mod | None, batch: int, q: torch.Tensor, k: torch.Tensor) -> Any:
    """FlexAttention's own block mask, shared by all heads."""
    from torch.nn.attention.flex_attention import create_block_mask

    if mask_mod is None:
        return None
    # Uncompiled, it needs about ten bytes for each pair.
    is_huge = batch * q.size(2) * k.size(2) > 2**28
    create = torch.compile(create_block_mask, dynamic=False) if is_huge else create_block_mask
    return create(mask_mod, batch, None, q.size(2), k.size(2), device=q.device)


@functools.cache
def _tanh_instruction() -> Mod:
    """Teaches torch.compile the instruction that `fast_math` gives us, to keep the race fair."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import ops

    @torch.library.custom_op("deuteron_bench::tanh", mutates_args=())
    def tanh(x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x)

    tanh.register_fake(torch.empty_like)
    operator = torch.ops.deuteron_bench.tanh.default
    instruction = partial(ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;")
    lowering.register_lowering(operator)(lowering.make_pointwise(instruction))
    return operator


class _ApproximateTanh(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.deuteron_bench.tanh(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        (tanh,) = ctx.saved_tensors
        return gradient * (1 - tanh * tanh)


def approximate_tanh(with_gradient: bool = False) -> Mod:
    instruction = _tanh_instruction()
    return (lambda x: _ApproximateTanh.apply(x)) if with_gradient else instruction


def backward_of(cost: Callable[..., Cost], **fields: Any) -> Backward:
    """Of q, k and v."""
    return Backward((0, 1, 2), scaled(cost, 2.5, 2), draw=torch.rand, **fields)
