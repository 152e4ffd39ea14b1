from functools import partial

import torch
import torch.nn.functional as F

from deuteron import ops

from ..accuracy import by_rows
from ..implementations import eager, ours, torch_compile, triton
from ..model import SEED, Args, Backward, Cost, Operator, Shape, Variant

# A shape may end with the lengths of its sequences.
SUITE: list[Shape] = [(128, 4, 128, 128, 20, n) for n in (256, 512, 1024)]
SHAPES = {"suite": SUITE, "sweep": SUITE}
SMALL: dict[str, list[Shape]] = {
    "tiny": [(4, 3, 24, 12, 2, 19, 3, 0, 19, 7)],
    "aligned": [(4, 2, 128, 128, 20, 328, 139, 0, 328, 7)],
}


def _lengths(shape: Shape, sparse: bool) -> torch.Tensor:
    batch, longest = shape[0], shape[5]
    if shape[6:] or not sparse:
        return torch.tensor(shape[6:] or [longest] * batch, device="cpu")
    generator = torch.Generator().manual_seed(SEED)
    return torch.randint(longest, [batch], generator=generator, device="cpu")


def inputs(shape: Shape, dtype: torch.dtype, sparse: bool) -> Args:
    _, heads, da, dv, targets, longest = shape[:6]
    lengths = _lengths(shape, sparse)
    buffer = torch.randn(int(lengths.sum()), heads, 2 * da + dv, dtype=dtype)
    integers = F.pad(lengths.cumsum(0), (1, 0)), lengths.clamp(max=targets)
    return *buffer.split([da, da, dv], 2), *(t.int().to(buffer.device) for t in integers), longest


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, history: torch.Tensor
) -> torch.Tensor:
    """On sequences that are padded to [B, H, N, D]. No real token sees the padding."""
    position = torch.arange(q.size(2), device=q.device)
    ids = torch.minimum(position, history[:, None, None])
    kept = (position[:, None] == position) | (ids[..., None] > ids[..., None, :])
    return (F.silu(q @ k.mT * (1 / q.size(3))) * (kept / q.size(2)).to(q.dtype)) @ v


def padded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    num_targets: torch.Tensor,
    longest: int,
    exact: bool = False,
) -> torch.Tensor:
    arange = partial(torch.arange, device=q.device, dtype=offsets.dtype)
    rows = (offsets[:-1, None] + arange(longest)).clamp(max=len(q) - 1)
    args = *(t[rows].transpose(1, 2) for t in (q, k, v)), offsets[1:] - offsets[:-1] - num_targets
    out = by_rows(_attend, *args, row_elements=q.size(1) * longest**2) if exact else _attend(*args)
    token = arange(len(q))
    sequence = torch.bucketize(token, offsets, right=True) - 1
    return out.transpose(1, 2)[sequence, token - offsets[sequence]].contiguous()


def cost(shape: Shape, dtype: torch.dtype, sparse: bool) -> Cost:
    lengths = _lengths(shape, sparse)
    width = shape[1] * (shape[2] + shape[3])
    return Cost(
        width * int(lengths.square().sum()), 2 * int(lengths.sum()) * width * dtype.itemsize
    )


def backward_cost(shape: Shape, dtype: torch.dtype, sparse: bool) -> Cost:
    lengths, (heads, da, dv) = _lengths(shape, sparse), shape[1:4]
    flops = heads * (3 * da + 2 * dv) * int(lengths.square().sum())
    return Cost(flops, int(lengths.sum()) * heads * (4 * da + 3 * dv) * dtype.itemsize)


FORWARD = Operator(
    name="ragged_attention",
    axes="B x H x Da x Dv x targets x N",
    variants=[
        Variant("full", torch.bfloat16, SHAPES, {"sparse": False}),
        Variant("ragged", torch.bfloat16, {**SMALL, **SHAPES}, {"sparse": True}),
    ],
    inputs=inputs,
    reference=partial(padded, exact=True),
    cost=cost,
    implementations=[
        ours(ops.ragged_attention),
        eager(padded),
        torch_compile(padded, autotune=False),
        triton("ragged_attention", note="SiLU by the approximate tanh"),
    ],
    backward=Backward((0, 1, 2), backward_cost, lambda q, k, v, *_: v.shape, torch.rand),
)
