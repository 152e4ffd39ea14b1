"""What the benchmarks of fp8 products share."""

import torch

from deuteron import Kernel

from ..accuracy import by_rows
from ..implementations import Function, eager, ours, torch_compile, triton
from ..model import Cost, Implementation, Shape

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FAST = "fast accumulation"

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(19, 23, 48)],
    "aligned": [(264, 272, 336)],
    "suite": [(4, 4096, 2304), (2048, 8192, 2048), (16384, 8192, 13312)],
    "sweep": [
        *[(1, 2304, 2048), (1, 8192, 16384), (4, 4096, 2304), (4, 13312, 2048)],
        *[(8, 2304, 2304), (8, 8192, 6656), (16, 4096, 6656), (16, 13312, 13312)],
        *[(32, 2304, 16384), (32, 8192, 13312), (64, 4096, 2048), (64, 13312, 2048)],
        *[(128, 2304, 6656), (128, 8192, 2304), (2048, 8192, 2048), (2048, 13312, 6656)],
        *[(4096, 2304, 13312), (4096, 13312, 2304), (16384, 4096, 16384), (16384, 8192, 13312)],
    ],
}


def quantised(x: torch.Tensor, dims: tuple[int, ...] = (1,)) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives e4m3 numbers and their scales, one for all that differ only in `dims`."""
    gain = FP8_MAX / x.abs().amax(dims, keepdim=True).clamp(min=1e-12)
    return (x * gain).clamp(-FP8_MAX, FP8_MAX).to(FP8), gain.reciprocal().squeeze(dims)


def normal(*shape: int) -> torch.Tensor:
    """Numbers that bfloat16 holds, in float32."""
    return torch.randn(shape, dtype=torch.bfloat16).float()


def exact_product(
    xq: torch.Tensor, wq: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    """Of `xq` [M, K] and `wq` [N, K], with a scale for each row."""
    w = wq.double().mul_(w_scale[:, None]).T
    return by_rows(lambda x, s: x * s[:, None] @ w, xq, x_scale, row_elements=max(w.shape))


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch._scaled_mm` with fast accumulation. On a CPU, which lacks row scales, a formula."""
    dtype = torch.bfloat16 if scale_a.dim() == 2 else torch.float16
    if a.is_cpu:
        product = a.float() @ b.float() * scale_a * scale_b
        return (product if bias is None else product + bias).to(dtype)
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype, use_fast_accum=True)


def rowwise_mm(
    xq: torch.Tensor,
    wq: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    return scaled_mm(xq, wq.T, x_scale[:, None], w_scale[None, :], bias)


def with_fast_accumulation(
    kernel: Kernel, rival: Function, triton_module: str
) -> list[Implementation]:
    return [
        ours(kernel, note=FAST),
        eager(rival, note=FAST),
        torch_compile(rival, note=FAST),
        triton(triton_module, note=FAST),
    ]


def dequantised(q: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In eager, a product in 16 bits saves the passes over float32."""
    return q.to(dtype) * scale.to(dtype)


def linear_gradients(
    g: torch.Tensor, x: torch.Tensor, wq: torch.Tensor, w_scale: torch.Tensor
) -> list[torch.Tensor]:
    """Of `x` [M, K], and of the weights [N, K] that `wq` stands for."""
    return [g @ dequantised(wq, w_scale[:, None], g.dtype), g.T @ x]


def backward_cost(shape: Shape, dtype: torch.dtype, **options: bool) -> Cost:
    m, n, k = shape
    return Cost(4 * m * n * k, 3 * (m * k + n * k) + 2 * m * n)
