import math
from typing import Any

import torch
import torch.nn.functional as F

from deuteron import ops

from ..attention import Mod, attend, forced, library_block_mask, library_flex
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant


def _shape(batch: int, queries: int, length: int) -> Shape:
    return batch, queries, 5, 1, 128, 32768, length


# A shape ends with one length for all sequences, or with one for each.
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(3, 2, 6, 2, 24, 41, 2, 17, 41)],
    "aligned": [(2, 4, 10, 2, 128, 640, 130, 601)],
    "suite": [_shape(16, 1, 1024), _shape(64, 4, 8190), _shape(128, 1, 32760)],
    "sweep": [
        _shape(batch, queries, length)
        for length in (1024, 2048, 4096, 8190, 32760)
        for batch in (16, 32, 64, 128)
        for queries in (1, 4)
    ],
}


def _lengths(shape: Shape) -> Shape:
    return shape[6:] * (shape[0] // len(shape[6:]))


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    batch, queries, heads, key_heads, d, capacity = shape[:6]
    q = torch.randn(batch, queries, heads, d, dtype=dtype)
    k, v = (torch.randn(batch, capacity, key_heads, d, dtype=dtype) for _ in range(2))
    return q, k, v, torch.tensor(_lengths(shape), dtype=torch.int32)


def _packed(q: torch.Tensor, key_heads: int) -> torch.Tensor:
    """[B, Hkv, Sq * G, D], in which each cache head is read once."""
    return q.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)


def _unpacked(out: torch.Tensor, queries: int) -> torch.Tensor:
    return out.unflatten(2, (queries, -1)).transpose(1, 2).flatten(2, 3).contiguous()


def _valid(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, Mod | None]:
    """The caches' valid prefixes as [B, Hkv, n, D], and any mask that the packed queries need."""
    queries, group = q.size(1), q.size(2) // k.size(2)
    longest = int(lengths.max())

    def mask_mod(b: torch.Tensor, h: Any, row: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return j <= lengths[b] - queries + row // group

    is_masked = queries > 1 or int(lengths.min()) < longest
    end = -(-longest // 16) * 16 if is_masked else longest  # The rows of a bias must be aligned.
    return k[:, :end].transpose(1, 2), v[:, :end].transpose(1, 2), mask_mod if is_masked else None


def reference(q: torch.Tensor, *caches: torch.Tensor) -> torch.Tensor:
    k, v, mask_mod = _valid(q, *caches)
    return _unpacked(attend(_packed(q, k.size(1)), k, v, mask_mod=mask_mod), q.size(1))


def with_bias(q: torch.Tensor, *caches: torch.Tensor) -> Args:
    k, v, mask_mod = _valid(q, *caches)
    if mask_mod is None:
        return q, k, v, None
    sizes = len(q), 1, _packed(q, k.size(1)).size(2), k.size(2)
    indices = torch.meshgrid(*(torch.arange(n, device=q.device) for n in sizes), indexing="ij")
    return q, k, v, torch.where(mask_mod(*indices), 0, -math.inf).to(q.dtype)


def masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: Any) -> torch.Tensor:
    return _unpacked(F.scaled_dot_product_attention(_packed(q, k.size(1)), k, v, bias), q.size(1))


def of_one_length(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor) -> Args:
    from torch.nn.attention.bias import causal_lower_right

    length = int(lengths[0])
    mask = causal_lower_right(q.size(1), length) if q.size(1) > 1 else None
    return *(t.transpose(1, 2) for t in (q, k[:, :length], v[:, :length])), mask


def grouped(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any) -> torch.Tensor:
    out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def with_block_mask(q: torch.Tensor, *caches: torch.Tensor) -> Args:
    k, v, mask_mod = _valid(q, *caches)
    return q, k, v, library_block_mask(mask_mod, len(q), _packed(q, k.size(1)), k)


def flex(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_mask: Any) -> torch.Tensor:
    # With groups of five heads, FlexAttention uses its decoding kernel only if they are packed.
    out = library_flex(_packed(q, k.size(1)), k, v, block_mask=block_mask)
    return _unpacked(out, q.size(1))


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    batch, queries, heads, key_heads, d = shape[:5]
    entries = sum(_lengths(shape))
    elements = 2 * d * (key_heads * entries + batch * queries * heads)
    return Cost(4 * queries * heads * d * entries, elements * dtype.itemsize)


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    """It writes the gradients of both whole caches."""
    batch, queries, heads, key_heads, d, capacity = shape[:6]
    forward = cost(shape, dtype)
    further = 2 * d * batch * (key_heads * capacity + queries * heads)
    return Cost(2.5 * forward.flops, forward.bytes + further * dtype.itemsize)


FORWARD = Operator(
    name="decoding_attention",
    axes="B x Sq x Hq x Hkv x D x Smax x n",
    variants=[Variant("", torch.bfloat16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.decoding_attention),
        eager(masked, only_on="cpu", prepare=with_bias),
        forced("cudnn", masked, prepare=with_bias),
        forced("flash", grouped, prepare=of_one_length, note="needs equal lengths"),
        torch_compile(flex, only_on="cuda", prepare=with_block_mask),
        triton("decoding_attention"),
    ],
    memory_bound=True,
    backward=Backward((0, 1, 2), backward_cost, draw=torch.rand),
)
