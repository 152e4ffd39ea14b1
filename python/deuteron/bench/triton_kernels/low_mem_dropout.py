# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

CONFIGS = [{"block": 512, "warps": 4}, {"block": 1024, "warps": 4}, {"block": 4096, "warps": 8}]


@triton.jit
def _dropout(x, out, n, p, scale, seed, BLOCK: tl.constexpr):
    """Philox gives four numbers at a time, so four neighbours share a counter."""
    counter = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[:, None]
    lane = tl.arange(0, 4)[None, :]
    i = counter.to(tl.int64) * 4 + lane
    values = tl.load(x + i, i < n)
    a, b, c, d = tl.rand4x(seed, counter)
    draws = tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d))
    tl.store(out + i, tl.where(draws > p, values * scale, 0.0), i < n)


def run(x: torch.Tensor, p: float, seed: int, *, block: int, warps: int) -> torch.Tensor:
    out = torch.empty_like(x)
    grid = (triton.cdiv(len(x), block),)
    _dropout[grid](x, out, len(x), p, 1 / (1 - p), seed, BLOCK=block, num_warps=warps)
    return out
