import torch

from ._product import product
from ._tiling import Tile, for_height

# A block's product and the sum both take registers, which rules out wider tiles.
CONFIGS = [
    {
        "large": Tile(128, 128, 128, stages=4, warps=8),
        "small": Tile(64, 32, 128, stages=10, warps=4),
    },
    {
        "large": Tile(128, 128, 128, stages=5, warps=8, persistent=True),
        "small": Tile(64, 32, 128, stages=6, warps=4, resident=2),
    },
    {
        "large": Tile(64, 128, 128, stages=3, warps=4, resident=3),
        "small": Tile(64, 64, 128, stages=4, warps=4, resident=3),
    },
]


def run(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    *,
    large: Tile,
    small: Tile,
) -> torch.Tensor:
    tile = for_height(len(xq), large, small)
    return product(xq, wq.T, tile, torch.bfloat16, scaling="block", scales=(x_scale, w_scale))
