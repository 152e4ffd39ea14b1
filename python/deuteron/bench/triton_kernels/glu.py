# mypy: allow-untyped-defs
"""The gates of swiglu and of geglu, the latter with the tanh form of GELU."""

from typing import Any

import torch
import triton
import triton.language as tl

from ._pullback import Pullback

CONFIGS = [{"block": 1024, "warps": 4}, {"block": 2048, "warps": 4}, {"block": 4096, "warps": 8}]
BACKWARD_CONFIGS = CONFIGS


@triton.jit
def _share(a, GELU: tl.constexpr):
    """Both activations are a * sigmoid(z). This gives that sigmoid, and the slope of z."""
    if GELU:
        c: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi), as 1 + tanh(u) = 2 sigmoid(2u).
        return tl.sigmoid(a * (c + c * 0.044715 * a * a)), c + 3 * c * 0.044715 * a * a
    else:
        return tl.sigmoid(a), 1.0


@triton.jit
def _gate(a, b, out, n, GELU: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(a + i, i < n).to(tl.float32), tl.load(b + i, i < n)
    share, _ = _share(gate, GELU)
    tl.store(out + i, gate * share * up, i < n)


@triton.jit
def _gate_backward(g, a, b, da, db, n, GELU: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(a + i, i < n).to(tl.float32), tl.load(b + i, i < n)
    incoming = tl.load(g + i, i < n)
    share, slope = _share(gate, GELU)
    passed = incoming * share
    tl.store(da + i, passed * up * (1 + gate * (1 - share) * slope), i < n)
    tl.store(db + i, passed * gate, i < n)


def run(a: torch.Tensor, b: torch.Tensor, *, gelu: bool, block: int, warps: int) -> torch.Tensor:
    out, n = torch.empty_like(a), a.numel()
    _gate[(triton.cdiv(n, block),)](a, b, out, n, gelu, block, num_warps=warps)
    return out


def gradients(
    g: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, gelu: bool, block: int, warps: int
) -> list[torch.Tensor]:
    da, db, n = torch.empty_like(a), torch.empty_like(b), a.numel()
    _gate_backward[(triton.cdiv(n, block),)](g, a, b, da, db, n, gelu, block, num_warps=warps)
    return [da, db]


def with_pullback(a: torch.Tensor, b: torch.Tensor, **config: Any) -> Pullback:
    run(a, b, **config)
    return lambda g: gradients(g, a, b, **config)
