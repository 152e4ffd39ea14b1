import torch

from deuteron import cdiv, ops

from ..model import Args, Cost, Operator, Shape, Variant
from . import _packed

GROUP = 128
DECODING = (1, 13312, 16384)
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(5, 23, 384)],
    "aligned": [(24, 272, 704)],
    "suite": [DECODING, (64, 8192, 4096), (4096, 8192, 4096)],
    "sweep": [DECODING, (4096, 8192, 4096)],
}
# How many tensors have a number for each group: scales, and then zeros.
TABLES = {"w2a16": 0, "w4a16": 1, "w4a16_zero": 2}


def inputs(shape: Shape, dtype: torch.dtype, tables: int) -> Args:
    m, n, k = shape
    a = torch.randn(m, k, dtype=dtype)
    w = _packed.random_bytes(k // 2, n) if tables else _packed.random_bytes(n, k // 4)
    return a, w, *(torch.randn(cdiv(k, GROUP), n, dtype=dtype) for _ in range(tables))


def crumbs(w: torch.Tensor) -> torch.Tensor:
    """From [N, K / 4] to int8 [K, N]."""
    shifts = 2 * torch.arange(4, dtype=w.dtype, device=w.device)
    return ((w[:, :, None] >> shifts & 3) - 2).flatten(1).T


def expand(
    w: torch.Tensor, scales: torch.Tensor | None = None, zeros: torch.Tensor | None = None
) -> torch.Tensor:
    if scales is None:
        return crumbs(w).bfloat16()
    codes = _packed.nibbles(w).bfloat16()
    depth = codes.size(0)
    if depth % GROUP:
        codes = torch.nn.functional.pad(codes, (0, 0, 0, -depth % GROUP))
    groups = codes.unflatten(0, (-1, GROUP))
    if zeros is None:
        return (groups * scales[:, None]).flatten(0, 1)[:depth]
    return torch.addcmul(zeros[:, None], groups, scales[:, None]).flatten(0, 1)[:depth]


def repack(a: torch.Tensor, w: torch.Tensor, *tables: torch.Tensor) -> Args:
    """Weights of 2 bits become 4, as there is no library call for them."""
    return _packed.for_tinygemm(a, _packed.nibbles(w) if tables else crumbs(w), *tables)


def cost(shape: Shape, dtype: torch.dtype, tables: int) -> Cost:
    m, n, k = shape
    weights = k * n // (2 if tables else 4) + 2 * tables * cdiv(k, GROUP) * n
    return Cost(2 * m * n * k, 2 * m * k + weights + 2 * m * n)


def result_shape(a: torch.Tensor, w: torch.Tensor, *tables: torch.Tensor) -> Shape:
    return len(a), w.size(1 if tables else 0)


FORWARD = Operator(
    name="mixed_gemm",
    axes="M x N x K",
    variants=[
        Variant(name, torch.bfloat16, SHAPES, {"tables": tables}, read_bound=[DECODING])
        for name, tables in TABLES.items()
    ],
    inputs=inputs,
    reference=_packed.reference_for(expand),
    cost=cost,
    implementations=_packed.implementations(ops.mixed_gemm, expand, repack, "mixed_gemm"),
    backward=_packed.backward(ops.mixed_gemm, expand, cost, result_shape),
)
