from types import ModuleType

import torch

from deuteron import ops

from ..implementations import eager, liger, ours, torch_compile, triton
from ..model import Args, Backward, Cost, Operator, Shape, Variant


def _llama(hidden: int, length: int) -> Shape:
    return 32, 8, length, hidden // 32


SHAPES: dict[str, list[Shape]] = {
    "tiny": [(3, 1, 19, 12)],
    "aligned": [(4, 2, 70, 64)],
    "suite": [_llama(512, 2048), _llama(8192, 2048), _llama(8192, 16384)],
    "sweep": [_llama(512, 2048), _llama(2048, 2048), *(_llama(8192, 2**i) for i in range(10, 15))],
}


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    *heads, length, d = shape
    q, k = (torch.randn(1, count, length, d, dtype=dtype) for count in heads)
    angles = torch.outer(torch.arange(length), 10000 ** (-torch.arange(0, d, 2) / d)).repeat(
        1, 1, 2
    )
    return q, k, angles.cos().to(dtype), angles.sin().to(dtype)


def formula(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def rotate(x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, dim=3)
        return torch.addcmul(x * cos[:, None], torch.cat([-b, a], dim=3), sin[:, None])

    return rotate(q), rotate(k)


def with_liger(
    module: ModuleType, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> list[torch.Tensor]:
    """The strided form, since the plain one copies its inputs too, or else overwrites them."""
    by_token = q.transpose(1, 2), k.transpose(1, 2)
    rotary_dim, seq_dim = None, 1
    rotated = module.LigerStridedRopeFunction.apply(*by_token, cos[0], sin[0], rotary_dim, seq_dim)
    return [x.transpose(1, 2).contiguous() for x in rotated]


def reference(*args: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return formula(*(tensor.double() for tensor in args))


def cost(shape: Shape, dtype: torch.dtype) -> Cost:
    q_heads, k_heads, length, d = shape
    heads = q_heads + k_heads
    return Cost(3 * heads * length * d, (2 * heads + 2) * length * d * dtype.itemsize)


FORWARD = Operator(
    name="rope",
    axes="Hq x Hk x T x D",
    variants=[Variant("", torch.float32, SHAPES)],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.rope),
        eager(formula),
        torch_compile(formula),
        triton("rope"),
        liger("rope", with_liger, note="writes [B, T, H, D], which is then copied to [B, H, T, D]"),
    ],
    memory_bound=True,
    backward=Backward((0, 1), cost, lambda q, k, *tables: [q.shape, k.shape], in_means=False),
)
