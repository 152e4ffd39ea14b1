from typing import Any

import torch

from . import int4_gemm
from ._packed import packed_product

CONFIGS = int4_gemm.CONFIGS


def run(a: torch.Tensor, w: torch.Tensor, *tables: torch.Tensor, **config: Any) -> torch.Tensor:
    return packed_product(a, w, *tables, bits=4 if tables else 2, **config)
