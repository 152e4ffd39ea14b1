"""The four operators on jagged batches, which share their inputs."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from deuteron import Kernel, ops

from ..accuracy import by_rows
from ..backward import scaled
from ..implementations import eager, ours, torch_compile, triton
from ..model import SEED, Args, Backward, Cost, Implementation, Operator, Shape, Variant

Function = Callable[..., torch.Tensor]

EPS = 1e-6
SWEEP_SIZES = [4, 35, 64, 224, 1024, 2**15]
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(5, 7, 11, 60)],
    "aligned": [(6, 72, 700, 50)],
    "suite": [(64, 64, 100, 50), (1024, 64, 1000, 50), (1024, 1024, 1000, 25)],
    "sweep": sorted(
        (
            (b, m, s, sparsity)
            for b, m, s, sparsity in itertools.product(
                SWEEP_SIZES, SWEEP_SIZES, [100, 1000, 18000], [10, 50, 90]
            )
            if 4 * b * m * s < 8e9
        ),
        key=lambda shape: shape[0] * shape[1] * shape[2] * (100 - shape[3]),
    ),
}
# Drawn lengths are never 0.
GIVEN_LENGTHS = {
    SHAPES["tiny"][0]: [3, 0, 11, 1, 6],
    SHAPES["aligned"][0]: [0, 700, 256, 0, 1, 333],
}


def lengths_of(shape: Shape) -> torch.Tensor:
    if shape in GIVEN_LENGTHS:
        return torch.tensor(GIVEN_LENGTHS[shape], device="cpu")
    batch, _, longest, sparsity = shape
    center, margin = longest * (100 - sparsity) // 100, longest * 3 // 10
    low, high = max(center - margin, 1), min(center + margin, longest)
    generator = torch.Generator("cpu").manual_seed(SEED)
    return torch.randint(low, high + 1, [batch], generator=generator, device="cpu")


def inputs(shape: Shape, dtype: torch.dtype) -> Args:
    lengths = lengths_of(shape)
    values = torch.randn(int(lengths.sum()), shape[1], dtype=dtype)
    return values, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(values.device)


def cost(shape: Shape, dtype: torch.dtype, flops: int, reduces: bool) -> Cost:
    batch, m = shape[:2]
    rows = int(lengths_of(shape).sum())
    return Cost(flops * rows * m, (rows + (batch if reduces else rows)) * m * dtype.itemsize)


def segments(values: torch.Tensor, offsets: torch.Tensor, reduce: str) -> torch.Tensor:
    initial = -torch.inf if reduce == "max" else 0
    return torch.segment_reduce(values, reduce, offsets=offsets, unsafe=True, initial=initial)


def spread(values: torch.Tensor, offsets: torch.Tensor, reduce: str) -> torch.Tensor:
    """Gives each row the reduction of its sequence."""
    return segments(values, offsets, reduce).repeat_interleave(offsets.diff(), 0)


def by_columns(function: Function, values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return by_rows(lambda chunk: function(chunk.T.contiguous(), offsets).T, values.T).T


def exact_softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    weights = (values - spread(values.detach(), offsets, "max")).exp()
    return weights / spread(weights, offsets, "sum")


def exact_layer_norm(values: torch.Tensor, offsets: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    mean = spread(by_rows(lambda x: x.mean(1, keepdim=True), values), offsets, "mean")
    squares = by_rows(lambda x, mean: (x - mean).square().mean(1, keepdim=True), values, mean)
    scale = (spread(squares, offsets, "mean") + eps).rsqrt()
    return by_rows(lambda x, mean, scale: (x - mean) * scale, values, mean, scale)


# Nested tensors reduce by way of these two operators, which Inductor fuses with their neighbours.
# Each is the other's derivative.
class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, offsets: torch.Tensor, longest: int, fill: float
    ) -> torch.Tensor:
        ctx.save_for_backward(offsets)
        ctx.rows = len(values)
        return torch.ops.aten._jagged_to_padded_dense_forward(values, [offsets], [longest], fill)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Args:
        offsets = list(ctx.saved_tensors)
        return (
            torch.ops.aten._padded_dense_to_jagged_forward(gradient, offsets, ctx.rows),
            None,
            None,
            None,
        )


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: torch.Tensor, offsets: torch.Tensor, rows: int) -> torch.Tensor:
        ctx.save_for_backward(offsets)
        ctx.longest = dense.size(1)
        return torch.ops.aten._padded_dense_to_jagged_forward(dense, [offsets], rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Args:
        offsets = list(ctx.saved_tensors)
        return (
            torch.ops.aten._jagged_to_padded_dense_forward(gradient, offsets, [ctx.longest], 0.0),
            None,
            None,
        )


pad, unpad = _Pad.apply, _Unpad.apply


def padded_sum(values: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    return pad(values, offsets, longest, 0.0).sum(1)


def padded_mean(values: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    return padded_sum(values, offsets, longest) / (offsets[1:] - offsets[:-1]).clamp(min=1)[:, None]


def padded_softmax(values: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    return unpad(pad(values, offsets, longest, -torch.inf).softmax(1), offsets, len(values))


def padded_layer_norm(values: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    lengths = (offsets[1:] - offsets[:-1])[:, None, None]
    count = lengths * values.size(1)
    dense = pad(values, offsets, longest, 0.0)
    centered = dense - dense.sum((1, 2), keepdim=True) / count
    is_row = torch.arange(longest, device=values.device)[:, None] < lengths
    variance = torch.where(is_row, centered.square(), 0.0).sum((1, 2), keepdim=True) / count
    return unpad(centered * torch.rsqrt(variance + EPS), offsets, len(values))


def with_longest(values: torch.Tensor, offsets: torch.Tensor) -> Args:
    return values, offsets, int(offsets.diff().max())


def operator(
    kernel: Kernel, reference: Function, padded: Function, flops: int, *rivals: Implementation
) -> Operator:
    note = "is given the longest length"
    return Operator(
        name=kernel.name,
        axes="B x M x S x sparsity %",
        variants=[Variant("", torch.float32, SHAPES)],
        inputs=inputs,
        reference=reference,
        cost=partial(cost, flops=flops, reduces=padded in (padded_sum, padded_mean)),
        implementations=[
            ours(kernel),
            *rivals,
            eager(padded, "eager_padded", prepare=with_longest, note=note),
            torch_compile(padded, prepare=with_longest, note=note),
        ],
        memory_bound=True,
    )


def reduction(kernel: Kernel, padded: Function, reduce: str) -> Operator:
    def repeated(g: torch.Tensor, values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        lengths = offsets.diff()
        rows = g / lengths[:, None] if reduce == "mean" else g
        return rows.repeat_interleave(lengths, 0, output_size=len(values))

    library = partial(segments, reduce=reduce)
    own = triton("jagged_sum", options={"mean": reduce == "mean"})
    forward = operator(kernel, partial(by_columns, library), padded, 1, eager(library), own)
    backward = Backward(
        (0,),
        forward.cost,
        lambda values, offsets: (len(offsets) - 1, values.size(1)),
        implementations=[*forward.implementations, eager(library, "eager_repeat")],
        explicit=[eager(repeated, "eager_repeat")],
    )
    return replace(forward, backward=backward)


SUM = reduction(ops.jagged_sum, padded_sum, "sum")
MEAN = reduction(ops.jagged_mean, padded_mean, "mean")
SOFTMAX = replace(
    operator(
        ops.jagged_softmax,
        partial(by_columns, exact_softmax),
        padded_softmax,
        5,
        triton("jagged_softmax"),
    ),
    backward=Backward((0,), scaled(partial(cost, flops=4, reduces=False), 1, 1.5)),
)
LAYER_NORM = operator(
    ops.jagged_layer_norm, exact_layer_norm, padded_layer_norm, 6, triton("jagged_layer_norm")
)
