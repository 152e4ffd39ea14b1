# mypy: allow-untyped-defs
import math

import torch
import triton
import triton.language as tl

CONFIGS = [
    {"pairs": 512, "heads": 1},
    {"pairs": 512, "heads": 4},
    {"pairs": 1024, "heads": 2},
    {"pairs": 1024, "heads": 8},
]


@triton.jit
def _rotate(x, out, head, head_size, tables, mask, HALF: tl.constexpr, HEADS: tl.constexpr):
    cos_a, sin_a, cos_b, sin_b = tables
    for step in range(HEADS):
        first = (head + step) * head_size
        a = tl.load(x + first, mask).to(tl.float32)
        b = tl.load(x + first + HALF, mask).to(tl.float32)
        tl.store(out + first, a * cos_a - b * sin_a, mask)
        tl.store(out + first + HALF, b * cos_b + a * sin_b, mask)


@triton.jit
def _rope(
    q, k, cos, sin, q_out, k_out, q_heads, k_heads, length, table_stride,
    HALF: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotates some tokens of a few heads, either of `q` or of `k`, with one read of the tables."""
    groups = (q_heads + k_heads) // HEADS
    head = tl.program_id(0) % groups * HEADS
    token = tl.program_id(0) // groups * TOKENS + tl.arange(0, TOKENS)[:, None]
    batch = tl.program_id(1).to(tl.int64)
    j = tl.arange(0, BLOCK)[None, :]
    i, mask = token * (2 * HALF) + j, (token < length) & (j < HALF)
    cos += batch * table_stride + i
    sin += batch * table_stride + i
    tables = (
        tl.load(cos, mask),
        tl.load(sin, mask),
        tl.load(cos + HALF, mask),
        tl.load(sin + HALF, mask),
    )
    size = length * (2 * HALF)
    if head < q_heads:
        _rotate(q + i, q_out + i, batch * q_heads + head, size, tables, mask, HALF, HEADS)
    else:
        _rotate(k + i, k_out + i, batch * k_heads + head - q_heads, size, tables, mask, HALF, HEADS)


def run(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    pairs: int,
    heads: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, q_heads, length, d = q.shape
    k_heads = k.size(1)
    results = torch.empty_like(q), torch.empty_like(k)
    heads, block = math.gcd(heads, q_heads, k_heads), triton.next_power_of_2(d // 2)
    tokens = max(pairs // block, 1)
    grid = triton.cdiv(length, tokens) * (q_heads + k_heads) // heads, batch
    sizes = q_heads, k_heads, length, cos.stride(0) * (len(cos) > 1)
    _rope[grid](q, k, cos, sin, *results, *sizes, d // 2, heads, tokens, block, num_warps=4)
    return results
