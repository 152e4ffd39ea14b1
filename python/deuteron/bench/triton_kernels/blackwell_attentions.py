from functools import partial

from ..operators.blackwell_attentions import SCALE
from . import flash_attention
from .flash_attention import BACKWARD_CONFIGS

__all__ = ["BACKWARD_CONFIGS", "CONFIGS", "run", "with_pullback"]

CONFIGS = [
    {"rows": 128, "keys": 128, "stages": 3, "warps": 8},
    {"rows": 128, "keys": 64, "stages": 2, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4},
    {"rows": 64, "keys": 64, "stages": 3, "warps": 4, "in_registers": True},
]

run = partial(flash_attention.run, scale=SCALE)
with_pullback = partial(flash_attention.with_pullback, scale=SCALE)
