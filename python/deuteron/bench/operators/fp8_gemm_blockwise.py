import torch
import torch.nn.functional as F

from deuteron import cdiv, ops

from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Cost, Operator, Shape, Variant
from . import _fp8, gemm

BLOCK = 128
PROMOTED = "sums the blocks in fp32"
SHAPES: dict[str, list[Shape]] = {**_fp8.SHAPES, "tiny": [(131, 133, 272)]}


def _quantised(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = F.pad(_fp8.normal(rows, columns), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks, scales = _fp8.quantised(x.view(-1, BLOCK, x.size(1) // BLOCK, BLOCK), (1, 3))
    return blocks.view(x.shape)[:rows, :columns].contiguous(), scales


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    m, n, k = shape
    (xq, x_scale), (wq, w_scale) = _quantised(m, k), _quantised(n, k)
    return xq, wq, x_scale, w_scale


def _dequantised(q: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return q.to(scales.dtype) * scales[: q.size(0), : q.size(1)]


def reference(
    xq: torch.Tensor, wq: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    return gemm.reference(_dequantised(xq, x_scale), _dequantised(wq, w_scale).T)


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    m, n, k = shape
    scales = (cdiv(m, BLOCK) + cdiv(n, BLOCK)) * cdiv(k, BLOCK)
    return Cost(2 * m * n * k, m * k + n * k + 2 * m * n + 4 * scales)


def formula(
    xq: torch.Tensor, wq: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    return _dequantised(xq, x_scale).bfloat16() @ _dequantised(wq, w_scale).bfloat16().T


def for_cublas(
    xq: torch.Tensor, wq: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> Args:
    """It takes column-major scales: for each row of `xq`, and for a multiple of 4 blocks of K."""
    by_rows = x_scale.repeat_interleave(BLOCK, 0)[: xq.size(0)].T.contiguous().T
    return xq, wq.T, by_rows, F.pad(w_scale, (0, -w_scale.size(1) % 4)).T


def cublas(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> torch.Tensor:
    kinds = F.ScalingType
    return F.scaled_mm(a, b, scale_a, kinds.BlockWise1x128, scale_b, kinds.BlockWise128x128)


FORWARD = Operator(
    name="fp8_gemm_blockwise",
    axes="M x N x K",
    variants=[Variant("", torch.bfloat16, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.fp8_gemm_blockwise, note=PROMOTED),
        eager(formula, "eager_formula", "cpu"),
        eager(cublas, "eager", "cuda", prepare=for_cublas, note=PROMOTED),
        torch_compile(formula, autotune=False, note="dequantises to bf16"),
        triton("fp8_gemm_blockwise", note=PROMOTED),
    ],
)
