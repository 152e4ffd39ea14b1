"""Operators on a jagged batch: sequence b is the rows `offsets[b]` up to `offsets[b + 1]`."""

from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

LOWEST = torch.finfo(torch.float32).min
# Each block merges the moments of this many columns by itself. More get a launch of their own.
MOST_MERGED = 256
# One block takes a sequence of about this many elements, and finds it in the L2 cache again.
SHORT_SEQUENCE = 2**16
ONE_ROUND = 256  # The most rows that a block loads at once.


def _batch_size(values: torch.Tensor, offsets: torch.Tensor) -> int:
    assert values.dim() == 2, f"values must be a matrix, not of shape {values.shape}"
    assert values.dtype in FLOATS, (
        f"values must be float16, bfloat16 or float32, not {values.dtype}"
    )
    assert offsets.dim() == 1 and offsets.size(0) > 0, (
        f"offsets must be [B + 1] for B sequences, not {offsets.shape}"
    )
    assert offsets.dtype in (torch.int32, torch.int64), (
        f"offsets must be int64 or int32, not {offsets.dtype}"
    )
    return offsets.size(0) - 1


def _usual_length(values: torch.Tensor, batch: int) -> int:
    """For the choice of block sizes, since the compiler cannot see the offsets."""
    return deuteron.next_power_of_2(max(values.size(0) // max(batch, 1), 2))


def _roomy_length(values: torch.Tensor, batch: int) -> int:
    """As `_usual_length`, with room for most short sequences to take one round of loads."""
    roomy = deuteron.next_power_of_2(3 * values.size(0) // max(2 * batch, 1) + 1)
    return max(_usual_length(values, batch), min(roomy, ONE_ROUND))


def _span(values: torch.Tensor, offsets: torch.Tensor, b: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The bounds of a sequence. They lie within `values`, whatever the offsets hold."""
    begin = offsets[b].clamp(0, values.size(0))
    return begin, torch.maximum(offsets[b + 1].clamp(max=values.size(0)), begin)


def _column_sums(
    values: torch.Tensor, begin: torch.Tensor, end: torch.Tensor, columns: Any, block: int
) -> torch.Tensor:
    total = dl.zeros([columns], dtype=torch.float32)
    for rows in dl.tile(begin, end, block_size=block):
        total = total + values[rows, columns].float().sum(0)
    return total


@deuteron.kernel
def jagged_sum(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Sums each sequence of `values` [L, M] to a row of the result [B, M]; 0 if it is empty.

    `offsets` [B + 1] rises from 0 to L, and bounds the rows of each sequence.
    """
    batch = _batch_size(values, offsets)
    block = dl.register_block_size(_roomy_length(values, batch))
    out = values.new_empty([batch, values.size(1)])
    for b, columns in dl.tile(out.size(), block_size=[1, None]):
        begin, end = _span(values, offsets, b.begin)
        out[b.begin, columns] = _column_sums(values, begin, end, columns, block)
    return out


@deuteron.kernel
def jagged_mean(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Averages each sequence of `values` [L, M] to a row of the result [B, M]; 0 if it is empty.

    `offsets` [B + 1] rises from 0 to L, and bounds the rows of each sequence.
    """
    batch = _batch_size(values, offsets)
    block = dl.register_block_size(_roomy_length(values, batch))
    out = values.new_empty([batch, values.size(1)])
    for b, columns in dl.tile(out.size(), block_size=[1, None]):
        begin, end = _span(values, offsets, b.begin)
        total = _column_sums(values, begin, end, columns, block)
        out[b.begin, columns] = total / (end - begin).clamp(min=1)
    return out


@deuteron.kernel
def jagged_softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Takes the softmax along each sequence of `values` [L, M], for each column by itself.

    `offsets` [B + 1] rises from 0 to L, and bounds the rows of each sequence.
    """
    batch = _batch_size(values, offsets)
    block = dl.register_block_size(_roomy_length(values, batch))
    out = values.new_empty(values.size())
    for b, columns in dl.tile([batch, values.size(1)], block_size=[1, None]):
        begin, end = _span(values, offsets, b.begin)
        top = dl.full([columns], LOWEST, dtype=torch.float32)
        total = dl.zeros([columns], dtype=torch.float32)
        for rows in dl.tile(begin, end, block_size=block):
            x = values[rows, columns].float()
            new_top = torch.maximum(top, x.amax(0))
            total = total * torch.exp(top - new_top) + torch.exp(x - new_top[None, :]).sum(0)
            top = new_top
        for rows in dl.tile(begin, end, block_size=block):
            x = values[rows, columns].float()
            out[rows, columns] = torch.exp(x - top[None, :]) * (1 / total)[None, :]
    return out


def _column_moments(
    values: torch.Tensor, span: Any, columns: Any, width: Any, block: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance of each of a sequence's `columns`."""
    begin, end = span
    mean = dl.zeros([width], dtype=torch.float32)
    square = dl.zeros([width], dtype=torch.float32)
    for rows in dl.tile(begin, end, block_size=block):
        x = values[rows, columns].float()
        count = rows.end - rows.begin
        tile_mean = x.sum(0) / count
        centered = x - tile_mean[None, :]
        # Chan's update, in which nothing cancels.
        gap = tile_mean - mean
        step = gap * (count / (rows.end - begin).float())
        mean = mean + step
        square = square + (centered * centered).sum(0) + gap * step * (rows.begin - begin)
    return mean, square / (end - begin)


def _merged(means: torch.Tensor, variances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance of a sequence, from those of its columns."""
    mean = means.mean(0)
    gaps = means - mean
    return mean, (variances + gaps * gaps).mean(0)


@deuteron.kernel
def jagged_layer_norm(
    values: torch.Tensor, offsets: torch.Tensor, eps: float = 1e-6
) -> torch.Tensor:
    """Brings each sequence of `values` [L, M], all its columns together, to mean 0 and variance 1.

    `offsets` [B + 1] rises from 0 to L, and bounds the rows of each sequence. The variance is the
    biased one.
    """
    batch = _batch_size(values, offsets)
    m = values.size(1)
    # A config has these four, whichever way the sequences are shared out.
    block = dl.register_block_size(_roomy_length(values, batch))
    width = dl.register_block_size(max(m, 1))
    out_block = dl.register_block_size(_usual_length(values, batch))
    out_width = dl.register_block_size(max(m, 1))
    out = values.new_empty(values.size())
    if 0 < m <= MOST_MERGED and values.numel() <= batch * SHORT_SEQUENCE:
        for s in dl.grid(batch):
            begin, end = span = _span(values, offsets, s)
            center, variance = _merged(*_column_moments(values, span, slice(None), m, block))
            scale = torch.rsqrt(variance + eps)
            for rows in dl.tile(begin, end, block_size=block):
                out[rows, :] = (values[rows, :].float() - center) * scale
        return out
    means = torch.empty([batch, m], dtype=torch.float32, device=values.device)
    variances = torch.empty_like(means)
    # Blocks share a sequence by columns, so each column first gets moments of its own.
    for b, columns in dl.tile([batch, m], block_size=[1, width]):
        span = _span(values, offsets, b.begin)
        moments = _column_moments(values, span, columns, columns, block)
        means[b.begin, columns], variances[b.begin, columns] = moments
    if m > MOST_MERGED:
        column_means, column_variances = means, variances
        means, variances = means.new_empty([batch, 1]), means.new_empty([batch, 1])
        for s in dl.grid(batch):
            means[s, 0], variances[s, 0] = _merged(column_means[s, :], column_variances[s, :])
    for b, columns in dl.tile([batch, m], block_size=[1, out_width]):
        begin, end = _span(values, offsets, b.begin)
        center, variance = _merged(means[b.begin, :], variances[b.begin, :])
        scale = torch.rsqrt(variance + eps)
        for rows in dl.tile(begin, end, block_size=out_block):
            out[rows, columns] = (values[rows, columns].float() - center) * scale
    return out
