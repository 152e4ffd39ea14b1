"""Operators written in the kernel language.

Each is a plain kernel: it takes tensors of any strides, on a CPU or a GPU, computes in float32,
and raises `deuteron.Error` on arguments that do not fit.
"""

from ._cross_entropy import cross_entropy
from ._flash_attention import flash_attention
from ._gemm import gemm
from ._layer_norm import layer_norm
from ._rms_norm import rms_norm
from ._softmax import softmax
from ._sum import sum
from ._vector_add import vector_add

__all__ = [
    "cross_entropy",
    "flash_attention",
    "gemm",
    "layer_norm",
    "rms_norm",
    "softmax",
    "sum",
    "vector_add",
]
