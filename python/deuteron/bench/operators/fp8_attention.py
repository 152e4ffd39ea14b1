import math

import torch

from deuteron import ops

from ..attention import forced
from ..implementations import eager, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Implementation, Operator, Shape, Variant
from .flash_attention import formula, reference

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(2, 3, 37, 48)],
    "aligned": [(1, 2, 336, 64)],
    "suite": [(4, 48, s, 64) for s in (128, 1024, 4096)],
    "sweep": [(4, 48, 2**i, 64) for i in range(7, 15)],
}
NOTE = "on bf16 copies of the inputs, which are made outside the timing"
IN_FP8 = "fp8 weights, and fast accumulation"


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    q, k, v = (torch.randn(shape, dtype=torch.float16) for _ in range(3))
    return *(t.to(torch.float8_e4m3fn) for t in (q, k, v.mT.contiguous().mT)), False


def widened(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Args:
    return *(t.bfloat16().contiguous() for t in (q, k, v)), causal


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    elements = math.prod(shape)
    return Cost(4 * elements * shape[2], elements * (3 + dtype.itemsize))


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    elements = math.prod(shape)
    return Cost(10 * elements * shape[2], elements * (3 + 5 * dtype.itemsize))


def implementations(note: str) -> list[Implementation]:
    return [
        ours(ops.fp8_attention, note=IN_FP8),
        eager(formula, only_on="cpu", prepare=widened, note=note),
        forced("cudnn", formula, prepare=widened, note=note),
        forced("flash", formula, prepare=widened, note=note),
        torch_compile(formula, prepare=widened, autotune=False, note=note),
        triton("fp8_attention", note=IN_FP8),
    ]


FORWARD = Operator(
    name="fp8_attention",
    axes="B x H x S x D",
    variants=[Variant("", torch.bfloat16, SHAPES, tolerance=1e-1)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=implementations(NOTE),
    backward=Backward(
        (0, 1, 2),
        backward_cost,
        draw=torch.rand,
        implementations=implementations("on bf16 copies of the inputs, which the backward makes"),
    ),
)
