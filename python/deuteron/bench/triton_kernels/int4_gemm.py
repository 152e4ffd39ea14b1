from functools import partial

from ._packed import packed_product
from ._tiling import Tile

CONFIGS = [
    {
        "large": Tile(128, 256, 64, stages=4, warps=8, persistent=True),
        "expand": True,
        "small": Tile(64, 128, 128, stages=4, warps=8, resident=2),
    },
    {
        "large": Tile(256, 128, 64, stages=4, warps=8),
        "expand": False,
        "small": Tile(64, 64, 256, stages=3, warps=4, resident=4),
    },
    {
        "large": Tile(128, 128, 64, stages=4, warps=4, resident=2),
        "expand": False,
        "small": Tile(64, 128, 128, stages=3, warps=4, resident=4),
    },
    {
        "large": Tile(128, 256, 64, stages=3, warps=8, persistent=True),
        "expand": True,
        "small": Tile(64, 64, 256, stages=4, warps=4),
    },
]

run = partial(packed_product, bits=4)
