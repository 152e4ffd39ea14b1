# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

CONFIGS = [{"block": 1024, "warps": 4}, {"block": 1024, "warps": 8}, {"block": 4096, "warps": 8}]


@triton.jit
def _exp(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.exp(tl.load(x + i, i < n).to(tl.float32)), i < n)


def run(x: torch.Tensor, *, block: int, warps: int) -> torch.Tensor:
    out = torch.empty_like(x)
    _exp[(triton.cdiv(len(x), block),)](x, out, len(x), BLOCK=block, num_warps=warps)
    return out
