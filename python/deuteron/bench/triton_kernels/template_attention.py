from typing import Any

import torch

from ._attention import attention, prefix_or_diagonal

CONFIGS = [
    {"rows": 128, "keys": 64, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 3, "warps": 4},
    {"rows": 64, "keys": 128, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4, "in_registers": True},
]


def run(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bound: int, **config: Any
) -> torch.Tensor:
    return attention(q, k, v, scale=1.0, last_key=prefix_or_diagonal, parameter=bound, **config)
