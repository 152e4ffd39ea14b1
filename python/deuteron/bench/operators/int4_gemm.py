import torch

from deuteron import ops

from ..model import Args, Cost, Operator, Shape, Variant
from . import _packed, gemm

DECODING: list[Shape] = [(16, 7168, 8192)]
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(5, 23, 38)],
    "aligned": [(24, 272, 336)],
    "suite": [(1, 1280, 8192), (64, 7168, 8192), (16384, 8192, 3584)],
    "sweep": [
        (length * batch, *layer)
        for length in (1, 4096)
        for batch in (1, 4, 16, 64)
        for layer in _packed.LAYERS
    ],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    m, n, k = shape
    return torch.randn(m, k, dtype=dtype), _packed.random_bytes(k // 2, n)


def expand(w: torch.Tensor) -> torch.Tensor:
    return _packed.nibbles(w).bfloat16()


def repack(x: torch.Tensor, w: torch.Tensor) -> Args:
    return _packed.for_tinygemm(x, _packed.nibbles(w))


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    m, n, k = shape
    return Cost(2 * m * n * k, 2 * m * k + k * n // 2 + 2 * m * n)


FORWARD = Operator(
    name="int4_gemm",
    axes="M x N x K",
    variants=[
        Variant("", torch.bfloat16, SHAPES),
        Variant(
            "decoding", torch.bfloat16, {"suite": DECODING}, read_bound=DECODING, in_means=False
        ),
    ],
    inputs=inputs,
    reference=_packed.reference_for(expand),
    cost=cost,
    implementations=_packed.implementations(ops.int4_gemm, expand, repack, "int4_gemm"),
    backward=_packed.backward(ops.int4_gemm, expand, cost, gemm.result_shape),
)
