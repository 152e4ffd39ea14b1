import torch

from . import fp8_gemm_rowwise
from ._product import product
from ._tiling import Tile, for_height

CONFIGS = fp8_gemm_rowwise.CONFIGS


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    large: Tile,
    small: Tile,
) -> torch.Tensor:
    scaling, dtype = ("row", torch.bfloat16) if scale_a.dim() else ("tensor", torch.float16)
    tile = for_height(len(a), large, small)
    return product(a, b, tile, dtype, scaling=scaling, scales=(scale_a, scale_b))
