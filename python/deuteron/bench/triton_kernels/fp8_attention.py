from functools import partial

import torch

from . import flash_attention

CONFIGS = [
    {"rows": 128, "keys": 128, "stages": 3, "warps": 4},
    {"rows": 128, "keys": 64, "stages": 3, "warps": 8},
    {"rows": 64, "keys": 128, "stages": 3, "warps": 4},
]

run = partial(flash_attention.run, dtype=torch.bfloat16)
