"""Operators on a jagged batch. Helion allows no loop in a called function, so ours are inlined."""

import helion
import helion.language as hl
import torch
from torch import Tensor

from .choices import Config
from .tuned import ENOUGH_TILES, Tuned


def _config(run: Tuned, values: Tensor, offsets: Tensor) -> Config:
    """Narrower tiles are taller, up to twice the mean length of a sequence."""
    rows, columns = run.choice.sizes
    batch, m = len(offsets) - 1, values.size(1)
    while columns > 16 and (columns >= 2 * m or batch * helion.cdiv(m, columns) < ENOUGH_TILES):
        rows, columns = 2 * rows, columns // 2
    return run.choice.config(columns, min(rows, 2 * helion.next_power_of_2(len(values) // batch)))


@helion.kernel
def _sums(values: Tensor, offsets: Tensor, averages: hl.constexpr) -> Tensor:
    batch, m = offsets.size(0) - 1, values.size(1)
    out = values.new_empty([batch, m])
    for columns, b in hl.tile([m, batch], block_size=[None, 1]):
        begin, end = offsets[b.begin], offsets[b.begin + 1]
        total = hl.zeros([columns])
        for rows in hl.tile(begin, end):
            total = total + values[rows, columns].float().sum(0)
        if averages:
            total = total / (end - begin).clamp(min=1)
        out[b.begin, columns] = total
    return out


def jagged_sum(run: Tuned, values: Tensor, offsets: Tensor) -> Tensor:
    return run(_sums, _config(run, values, offsets), values, offsets, False)


def jagged_mean(run: Tuned, values: Tensor, offsets: Tensor) -> Tensor:
    return run(_sums, _config(run, values, offsets), values, offsets, True)


@helion.kernel(fast_math=True)
def _softmax(values: Tensor, offsets: Tensor) -> Tensor:
    m = values.size(1)
    width, height = hl.register_block_size(m), hl.register_block_size(values.size(0))
    out = torch.empty_like(values)
    for columns, b in hl.tile([m, offsets.size(0) - 1], block_size=[width, 1]):
        begin, end = offsets[b.begin], offsets[b.begin + 1]
        top, total = hl.full([columns], -3e38), hl.zeros([columns])
        for rows in hl.tile(begin, end, block_size=height):
            x = values[rows, columns].float()
            new_top = torch.maximum(top, x.amax(0))
            total = total * torch.exp(top - new_top) + torch.exp(x - new_top[None, :]).sum(0)
            top = new_top
        for rows in hl.tile(begin, end, block_size=height):
            x = values[rows, columns].float()
            out[rows, columns] = torch.exp(x - top[None, :]) * (1 / total)[None, :]
    return out


def jagged_softmax(run: Tuned, values: Tensor, offsets: Tensor) -> Tensor:
    return run(_softmax, _config(run, values, offsets), values, offsets)


@helion.kernel
def _column_moments(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the variances, from sums about the first row, in which little cancels."""
    batch, m = offsets.size(0) - 1, values.size(1)
    means = values.new_empty([batch, m], dtype=torch.float32)
    variances = torch.empty_like(means)
    for columns, b in hl.tile([m, batch], block_size=[None, 1]):
        begin, end = offsets[b.begin], offsets[b.begin + 1]
        first = values[begin.clamp(max=values.size(0) - 1), columns].float()
        total, squares = hl.zeros([columns]), hl.zeros([columns])
        for rows in hl.tile(begin, end):
            gaps = values[rows, columns].float() - first[None, :]
            gaps = torch.where((rows.index < end)[:, None], gaps, 0.0)  # Helion misses this mask.
            total, squares = total + gaps.sum(0), squares + (gaps * gaps).sum(0)
        gap = total / (end - begin)
        means[b.begin, columns] = first + gap
        variances[b.begin, columns] = squares / (end - begin) - gap * gap
    return means, variances


@helion.kernel
def _normalised(values: Tensor, offsets: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    batch, m = means.size()
    out = torch.empty_like(values)
    for columns, b in hl.tile([m, batch], block_size=[None, 1]):
        center = means[b.begin, :].sum(0) / m
        gaps = means[b.begin, :] - center
        scale = torch.rsqrt((variances[b.begin, :] + gaps * gaps).sum(0) / m + 1e-6)
        for rows in hl.tile(offsets[b.begin], offsets[b.begin + 1]):
            out[rows, columns] = (values[rows, columns].float() - center) * scale
    return out


def jagged_layer_norm(run: Tuned, values: Tensor, offsets: Tensor) -> Tensor:
    config = _config(run, values, offsets)
    moments = run(_column_moments, config, values, offsets)
    return run(_normalised, config, values, offsets, *moments)
