# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from . import _divergence
from ._pullback import Pullback

CONFIGS = BACKWARD_CONFIGS = _divergence.CONFIGS


@triton.jit
def _term(x, target):
    return tl.where(target == 0, 0.0, target * (tl.log(target) - x))


@triton.jit
def _kl_div_backward(g, target, dx, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dx + i, tl.load(target + i, i < n) * (tl.load(g).to(tl.float32) * -scale), i < n)


def run(x: torch.Tensor, target: torch.Tensor, *, block: int, warps: int) -> torch.Tensor:
    return _divergence.mean_of_rows(_term, x, target, block, warps)


def with_pullback(x: torch.Tensor, target: torch.Tensor, *, block: int, warps: int) -> Pullback:
    run(x, target, block=block, warps=warps)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        dx, n = torch.empty_like(x), x.numel()
        grid = (triton.cdiv(n, block),)
        _kl_div_backward[grid](g, target, dx, n, 1 / len(x), block, num_warps=warps)
        return [dx]

    return pullback
