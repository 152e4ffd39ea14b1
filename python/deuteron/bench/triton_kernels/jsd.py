# mypy: allow-untyped-defs
"""The Jensen-Shannon divergence, with a beta of 0.5."""

import torch
import triton
import triton.language as tl

from . import _divergence
from ._pullback import Pullback

CONFIGS = BACKWARD_CONFIGS = _divergence.CONFIGS


@triton.jit
def halves(log_q, log_p):
    """The two parts of an element's loss. The first is also its derivative by `log_q`."""
    q, p = 0.5 * tl.exp(log_q), 0.5 * tl.exp(log_p)
    log_m = tl.log(tl.maximum(q + p, 1e-37))  # Finite where both underflow.
    return q * (log_q - log_m), p * (log_p - log_m)


@triton.jit
def _term(log_q, log_p):
    of_q, of_p = halves(log_q, log_p)
    return of_q + of_p


@triton.jit
def _jsd_backward(g, log_q, log_p, out, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slope, _ = halves(
        tl.load(log_q + i, i < n).to(tl.float32), tl.load(log_p + i, i < n).to(tl.float32)
    )
    tl.store(out + i, slope * (tl.load(g).to(tl.float32) * scale), i < n)


def run(log_q: torch.Tensor, log_p: torch.Tensor, *, block: int, warps: int) -> torch.Tensor:
    return _divergence.mean_of_rows(_term, log_q, log_p, block, warps)


def with_pullback(log_q: torch.Tensor, log_p: torch.Tensor, *, block: int, warps: int) -> Pullback:
    run(log_q, log_p, block=block, warps=warps)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        out, n = torch.empty_like(log_q), log_q.numel()
        grid = (triton.cdiv(n, block),)
        _jsd_backward[grid](g, log_q, log_p, out, n, 1 / len(log_q), block, num_warps=warps)
        return [out]

    return pullback
