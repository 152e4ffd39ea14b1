"""Layer norm's kernels, with the arguments in another order."""

from typing import Any

import torch

from . import layer_norm
from ._pullback import Pullback

EPS = 1e-5
# Two short rows in a program halve the launches, and share the loads of the weight and the bias.
CONFIGS = [
    {"per_thread": 16, "rows": 1},
    {"per_thread": 32, "rows": 1},
    {"per_thread": 64, "rows": 1},
    {"per_thread": 16, "rows": 2},
]
BACKWARD_CONFIGS = layer_norm.BACKWARD_CONFIGS


def run(weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor, **config: Any) -> torch.Tensor:
    return layer_norm.run(x, weight, bias, EPS, **config)


def with_pullback(
    weight: torch.Tensor, bias: torch.Tensor, x: torch.Tensor, **config: int
) -> Pullback:
    of_layer_norm = layer_norm.with_pullback(x, weight, bias, EPS, **config)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        dx, dw, db = of_layer_norm(g)
        return [dw, db, dx]

    return pullback
