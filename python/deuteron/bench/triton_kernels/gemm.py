import torch

from ._product import product
from ._pullback import Pullback
from ._tiling import Tile

CONFIGS = [
    {"rows": 128, "columns": 256, "stages": 3, "warps": 8, "resident": 1},
    {"rows": 128, "columns": 256, "stages": 4, "warps": 8, "resident": 1},
    {"rows": 128, "columns": 128, "stages": 4, "warps": 4, "resident": 1},
    {"rows": 64, "columns": 64, "stages": 4, "warps": 4, "resident": 3},
]
BACKWARD_CONFIGS = CONFIGS
DEPTH = 64


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    rows: int,
    columns: int,
    stages: int,
    warps: int,
    resident: int,
) -> torch.Tensor:
    return product(a, b, Tile(rows, columns, DEPTH, stages, warps, resident, persistent=True))


def with_pullback(a: torch.Tensor, b: torch.Tensor, **config: int) -> Pullback:
    run(a, b, **config)
    return lambda g: [run(g, b.T, **config), run(a.T, g, **config)]
