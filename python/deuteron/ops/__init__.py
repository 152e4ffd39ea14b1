"""Operators written in the kernel language.

Each is a plain kernel: it takes tensors of any strides, on a CPU or a GPU, computes in float32,
and raises `deuteron.Error` on arguments that do not fit.
"""

from . import _fused_linear_backward  # noqa: F401 (it attaches itself to its kernels)
from ._addmm import addmm
from ._cross_entropy import cross_entropy
from ._decoding_attention import decoding_attention
from ._divergences import jsd, kl_div
from ._embedding import embedding
from ._flash_attention import (
    blackwell_attentions,
    flash_attention,
    fp8_attention,
    template_attention,
)
from ._flex_attention import create_block_mask, flex_attention
from ._fp8_gemm import (
    fp8_fused_quant_gemm_rowwise,
    fp8_gemm,
    fp8_gemm_blockwise,
    fp8_gemm_rowwise,
    fp8_gemm_rowwise_grouped,
)
from ._fused_linear import fused_linear_cross_entropy, fused_linear_jsd
from ._gather_gemv import gather_gemv
from ._gemm import gemm
from ._glu import geglu, geglu_mlp, swiglu, swiglu_mlp
from ._grouped_gemm import grouped_gemm
from ._integer_gemm import bf16xint16_gemm, int4_gemm, mixed_gemm
from ._jagged import jagged_layer_norm, jagged_mean, jagged_softmax, jagged_sum
from ._layer_norm import layer_norm
from ._low_mem_dropout import low_mem_dropout
from ._ragged_attention import ragged_attention
from ._rms_norm import rms_norm
from ._roi_align import roi_align
from ._rope import rope
from ._softmax import softmax
from ._sum import sum
from ._vector_add import vector_add
from ._vector_exp import vector_exp
from ._welford import welford

__all__ = [
    "addmm",
    "bf16xint16_gemm",
    "blackwell_attentions",
    "create_block_mask",
    "cross_entropy",
    "decoding_attention",
    "embedding",
    "flash_attention",
    "flex_attention",
    "fp8_attention",
    "fp8_fused_quant_gemm_rowwise",
    "fp8_gemm",
    "fp8_gemm_blockwise",
    "fp8_gemm_rowwise",
    "fp8_gemm_rowwise_grouped",
    "fused_linear_cross_entropy",
    "fused_linear_jsd",
    "gather_gemv",
    "geglu",
    "geglu_mlp",
    "gemm",
    "grouped_gemm",
    "int4_gemm",
    "jagged_layer_norm",
    "jagged_mean",
    "jagged_softmax",
    "jagged_sum",
    "jsd",
    "kl_div",
    "layer_norm",
    "low_mem_dropout",
    "mixed_gemm",
    "ragged_attention",
    "rms_norm",
    "roi_align",
    "rope",
    "softmax",
    "sum",
    "swiglu",
    "swiglu_mlp",
    "template_attention",
    "vector_add",
    "vector_exp",
    "welford",
]
