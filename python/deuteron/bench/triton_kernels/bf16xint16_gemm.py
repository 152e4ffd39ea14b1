import torch

from ._packed import packed_product
from ._product import product
from ._tiling import Tile, for_height

CONFIGS = [
    {
        "large": Tile(128, 256, 64, stages=4, warps=8, persistent=True),
        "expand": True,
        "small": Tile(64, 64, 128, stages=5, warps=4),
    },
    {
        "large": Tile(256, 128, 64, stages=4, warps=8),
        "expand": False,
        "small": Tile(64, 64, 64, stages=6, warps=4, resident=2),
    },
    {
        "large": Tile(128, 128, 64, stages=3, warps=4, resident=2),
        "expand": False,
        "small": Tile(64, 128, 64, stages=6, warps=4),
    },
]


def run(
    x: torch.Tensor, w: torch.Tensor, *, large: Tile, small: Tile, expand: bool
) -> torch.Tensor:
    if x.dtype == torch.int16:  # On the left, the integers are already where wgmma can take them.
        return product(x, w.bfloat16(), for_height(len(x), large, small))
    return packed_product(x.bfloat16(), w, bits=16, large=large, small=small, expand=expand)
