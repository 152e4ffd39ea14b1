import torch

from ._product import product
from ._tiling import Tile, for_height

CONFIGS = [
    {
        "large": Tile(128, 256, 128, stages=3, warps=8, persistent=True),
        "small": Tile(64, 32, 256, stages=8, warps=4),
    },
    {
        "large": Tile(128, 256, 128, stages=4, warps=8, persistent=True),
        "small": Tile(64, 64, 256, stages=6, warps=4),
    },
    {
        "large": Tile(128, 128, 128, stages=3, warps=4, resident=2),
        "small": Tile(64, 32, 256, stages=4, warps=4, resident=2),
    },
    {
        "large": Tile(64, 128, 128, stages=6, warps=4),
        "small": Tile(64, 64, 128, stages=4, warps=4, resident=3),
    },
]


def run(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    large: Tile,
    small: Tile,
) -> torch.Tensor:
    tile, scales = for_height(len(xq), large, small), (x_scale, w_scale)
    return product(xq, wq.T, tile, torch.bfloat16, scaling="row", scales=scales, bias=bias)
