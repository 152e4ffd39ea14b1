"""A gated MLP: the gate of `glu` between PyTorch's products."""

from typing import Any

import torch
import torch.nn.functional as F

from . import glu
from ._pullback import Pullback

CONFIGS = BACKWARD_CONFIGS = glu.CONFIGS[1:2]  # The gate is too small a part to be worth tuning.


def run(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, **config: Any
) -> torch.Tensor:
    return F.linear(glu.run(F.linear(x, w_gate), F.linear(x, w_up), **config), w_down)


def with_pullback(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, **config: Any
) -> Pullback:
    rows = x.flatten(0, -2)
    a, b = F.linear(rows, w_gate), F.linear(rows, w_up)
    hidden = glu.run(a, b, **config)
    F.linear(hidden, w_down)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        g = g.flatten(0, -2)
        da, db = glu.gradients(g @ w_down, a, b, **config)
        dx = (da @ w_gate).addmm_(db, w_up)
        return [dx.view_as(x), da.T @ rows, db.T @ rows, g.T @ hidden]

    return pullback
