import torch
import torch.nn.functional as F

from deuteron import ops

from ..implementations import eager, liger, ours, torch_compile
from ..model import SEED, Args, Autograd, Backward, Cost, Operator, Shape, Variant

SHAPES: dict[str, list[Shape]] = {
    "tiny": [(3, 7, 37, 53)],
    "aligned": [(2, 35, 520, 96)],
    "suite": [(32, 512, 768, 1024), (8, 2048, 4096, 8192), (8, 2048, 4096, 131072)],
    "sweep": [(*s, 2**i) for s in [(32, 512, 768), (8, 2048, 4096)] for i in range(10, 18)],
}


def _tokens(shape: Shape) -> torch.Tensor:
    """The same on each device, since the cost depends on them."""
    b, t, _, v = shape
    return torch.randint(v, [b, t], generator=torch.Generator().manual_seed(SEED), device="cpu")


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    weight = torch.randn(shape[3], shape[2], dtype=dtype)
    return _tokens(shape).to(weight.device), weight


def reference(idx: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return weight[idx].double()


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    b, t, d, _ = shape
    return Cost(0, (b * t + len(_tokens(shape).unique())) * d * dtype.itemsize + 8 * b * t)


def backward_cost(shape: Shape, dtype: torch.dtype) -> Cost:
    b, t, d, v = shape
    return Cost(b * t * d, (b * t + v) * d * dtype.itemsize + 8 * b * t)


FORWARD = Operator(
    name="embedding",
    axes="B x T x D x V",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.embedding),
        eager(F.embedding),
        torch_compile(F.embedding),
        liger(
            "experimental.embedding",
            lambda module, idx, weight: module.LigerEmbeddingFunction.apply(weight, idx),
            autograd=Autograd(),
        ),
    ],
    memory_bound=True,
    backward=Backward((1,), backward_cost, lambda idx, weight: (*idx.shape, weight.size(1))),
)
