import torch

from ._product import product
from ._pullback import Pullback
from ._tiling import Tile

WIDE = Tile(128, 256, 64, stages=3, warps=8, persistent=True)
DEEP = WIDE._replace(stages=4)
PAIRED = Tile(128, 128, 64, stages=3, warps=4, resident=2)  # One adds c while the other multiplies.
SQUARE = Tile(128, 128, 64, stages=5, warps=4, persistent=True)

# With four wide stages, c has room only once the loop is over.
CONFIGS = [{"tile": tile} for tile in (WIDE, DEEP._replace(persistent=False), PAIRED, SQUARE)]
BACKWARD_CONFIGS = [
    {"tile": WIDE, "da": DEEP, "db": DEEP},
    {"tile": PAIRED, "da": DEEP, "db": DEEP},
    {"tile": PAIRED, "da": PAIRED, "db": PAIRED},
]


def run(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, tile: Tile) -> torch.Tensor:
    return product(a, b, tile, addend=c)


def with_pullback(
    c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, tile: Tile, da: Tile, db: Tile
) -> Pullback:
    run(c, a, b, tile=tile)
    return lambda g: [g.clone(), product(g, b.T, da), product(a.T, g, db)]
