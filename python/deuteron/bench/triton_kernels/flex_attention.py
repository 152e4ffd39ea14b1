# mypy: allow-untyped-defs
"""The benchmark's nine mods, each written in Triton and chosen by its name."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..operators import flex_attention
from ._attention import attention, diagonal, prefix_or_diagonal, tanh

CONFIGS = [
    {"rows": 128, "keys": 128, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4, "in_registers": True},
]
CAP = tl.constexpr(flex_attention.CAP)


@triton.jit
def _relative(score, head, heads, i, j):
    return score + (i - j)


@triton.jit
def _head_bias(score, head, heads, i, j):
    return score + 2 * head


@triton.jit
def _alibi(score, head, heads, i, j):
    return score + (j - i) * tl.exp2(-8.0 * (head + 1) / heads)


@triton.jit
def _softcap(score, head, heads, i, j):
    return tanh(score * (1 / CAP), False) * CAP


@triton.jit
def _approximate_softcap(score, head, heads, i, j):
    return tanh(score * (1 / CAP), True) * CAP


@triton.jit
def _window_start(i, reach):
    return tl.maximum(i - reach, 0)


@triton.jit
def _document_start(i, starts):
    return tl.load(starts + i)


def run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mod: str,
    reach: int,
    starts: torch.Tensor | None,
    **config: Any,
) -> torch.Tensor:
    """`reach` sizes a window or a prefix. `starts` says where each token's document begins."""
    causal = {"last_key": diagonal}
    mods: dict[str, dict[str, Any]] = {
        "noop": {},
        "causal": causal,
        "rel": {"score": _relative},
        "head_bias": {"score": _head_bias},
        "alibi": {**causal, "score": _alibi},
        "sliding_window": {**causal, "first_key": _window_start, "parameter": reach},
        "document_mask": {**causal, "first_key": _document_start, "parameter": starts},
        "prefix_lm": {"last_key": prefix_or_diagonal, "parameter": reach - 1},
        "softcap": {**causal, "score": _softcap if q.is_cpu else _approximate_softcap},
    }
    return attention(q, k, v, **mods[mod], **config)
