from functools import partial
from typing import Any

import torch

from ._attention import attention, diagonal
from ._attention_backward import gradients
from ._pullback import Pullback

CONFIGS = [
    {"rows": 128, "keys": 128, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 128, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4, "in_registers": True},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4},
]
BACKWARD_CONFIGS = [
    {"held": 128, "step": 64, "stages": 3, "warps": 8},
    {"held": 64, "step": 64, "stages": 2, "warps": 4},
    {"held": 64, "step": 32, "stages": 3, "warps": 4},
]


def run(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **options: Any
) -> torch.Tensor:
    return attention(q, k, v, last_key=diagonal if causal else None, **options)


def _forward_config(length: int, d: int) -> dict[str, int]:
    """Only long, wide heads take tiles so large that a program has a multiprocessor to itself."""
    if d <= 64:
        return {"rows": 64, "keys": 128, "stages": 2, "warps": 4}
    return CONFIGS[0] if length >= 1024 else CONFIGS[-1]


def with_pullback(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    *,
    scale: float | None = None,
    **config: Any,
) -> Pullback:
    """The config is the backward's."""
    length, d = q.shape[2:]
    scale = d**-0.5 if scale is None else scale
    log_totals = q.new_empty(q.shape[:3], dtype=torch.float32)
    forward = _forward_config(length, d)
    out = run(q, k, v, causal, scale=scale, log_totals=log_totals, **forward)
    return partial(gradients, q, k, v, out, log_totals, scale=scale, causal=causal, **config)
