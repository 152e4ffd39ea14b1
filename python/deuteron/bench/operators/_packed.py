"""What the benchmarks of products with packed weights share."""

from collections.abc import Callable
from functools import partial

import torch

from deuteron import Kernel

from ..implementations import eager, eager_and_compiled, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Implementation, Shape
from . import gemm

Expand = Callable[..., torch.Tensor]
"""From the arguments after the first, the bfloat16 weights [K, N]."""

# The (N, K) of a large language model's layers.
LAYERS = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
TINYGEMM_GROUP = 256  # The largest that it takes, for weights without scales.
TINYGEMM_K_TILES = 8


def random_bytes(*shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def nibbles(w: torch.Tensor) -> torch.Tensor:
    """From [K / 2, N] to int8 [K, N]."""
    return torch.stack([(w << 4) >> 4, w >> 4], dim=1).flatten(0, 1)


def for_tinygemm(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor | None = None,
    zeros: torch.Tensor | None = None,
) -> Args:
    """The arguments of `_weight_int4pack_mm`, whose weights are (nibble - 8) * scale + zero."""
    k, n = codes.shape
    scales = x.new_ones(k // TINYGEMM_GROUP, n) if scales is None else scales
    pairs = torch.stack([scales, torch.zeros_like(scales) if zeros is None else zeros], dim=-1)
    unsigned = (codes.T + 8).to(torch.uint8)
    packed = (unsigned[:, ::2] << 4 | unsigned[:, 1::2]).contiguous()
    return x, torch._convert_weight_to_int4pack(packed, TINYGEMM_K_TILES), k // len(scales), pairs


def reference_for(expand: Expand) -> Callable[..., torch.Tensor]:
    return lambda x, *weights: gemm.reference(x, expand(*weights))


def _product(expand: Expand, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return x @ expand(*weights)


def implementations(
    kernel: Kernel, expand: Expand, repack: Callable[..., Args], triton_module: str
) -> list[Implementation]:
    """`repack` calls `for_tinygemm`."""
    formula = partial(_product, expand)
    return [
        ours(kernel),
        eager(formula),
        eager(torch._weight_int4pack_mm, "eager_tinygemm", "cuda", prepare=repack),
        torch_compile(formula),
        triton(triton_module),
    ]


def backward(
    kernel: Kernel, expand: Expand, cost: Callable[..., Cost], result_shape: Callable[..., Shape]
) -> Backward:
    """Of the left operand and, straight through, of the weights [K, N]."""

    def backward_cost(shape: Shape, dtype: torch.dtype, **options: int) -> Cost:
        m, n, k = shape
        forward = cost(shape, dtype, **options)
        return Cost(2 * forward.flops, forward.bytes + (m * k + k * n) * dtype.itemsize)

    def gradients(g: torch.Tensor, x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
        return gemm.gradients(g, x, expand(*weights))

    return Backward(
        (0, 1),
        backward_cost,
        result_shape,
        dequantised=lambda x, *weights: (x, expand(*weights)),
        reference=gemm.reference,
        implementations=[ours(kernel), *eager_and_compiled(partial(_product, expand))],
        explicit=eager_and_compiled(gradients),
    )
