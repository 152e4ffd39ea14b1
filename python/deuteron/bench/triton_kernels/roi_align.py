# mypy: allow-untyped-defs
import math

import torch
import triton
import triton.language as tl

from ._occupancy import sharing

# With `merged`, the samples of a bin share their loads, unless the boxes decide how many there are.
CONFIGS = [
    {"channels": 4, "warps": 4},
    {"channels": 8, "warps": 4},
    {"channels": 16, "warps": 8},
    {"channels": 8, "warps": 4, "merged": True},
    {"channels": 16, "warps": 4, "merged": True},
]


@triton.jit
def _bins_along(low_end, high_end, scale, bins, ratio, ALIGNED: tl.constexpr):
    """Along one axis: where the first bin starts, the size of a bin, and its number of samples."""
    start = low_end.to(tl.float32) * scale - 0.5 * ALIGNED
    extent = high_end.to(tl.float32) * scale - 0.5 * ALIGNED - start
    if not ALIGNED:
        extent = tl.maximum(extent, 1.0)
    step = tl.div_rn(extent, tl.cast(bins, tl.float32))  # Exact, since it is rounded up.
    return start, step, tl.where(ratio > 0, ratio, tl.ceil(step).to(tl.int32))


@triton.jit
def _taps(start, step, samples, bin, sample, size):
    """The pixels on both sides of a sample, and their weights."""
    position = start + (bin + (sample + 0.5) / tl.maximum(samples, 1)) * step
    counts = (sample < samples) & (position >= -1) & (position <= size)
    share = tl.where(counts, 1.0 / tl.maximum(samples, 1), 0.0)
    position = tl.minimum(tl.maximum(position, 0.0), size - 1.0)
    low = position.to(tl.int32)
    fraction = position - low
    return low, tl.minimum(low + 1, size - 1), (1 - fraction) * share, fraction * share


@triton.jit(do_not_specialize=["total", "h", "w", "p"])
def _roi_align(
    x, rois, out, total, c, h, w, p, scale, ratio,
    ALIGNED: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """A thread has one of all the boxes' bins, whose taps serve several channels."""
    i = tl.program_id(0) * BINS + tl.arange(0, BINS)
    box, bin = tl.minimum(i, total - 1) // (p * p), i % (p * p)
    roi = rois + box * 5
    left, width, across = _bins_along(tl.load(roi + 1), tl.load(roi + 3), scale, p, ratio, ALIGNED)
    top, height, down = _bins_along(tl.load(roi + 2), tl.load(roi + 4), scale, p, ratio, ALIGNED)
    first = tl.program_id(1) * CHANNELS
    x += (tl.load(roi).to(tl.int64) * c + first) * (h * w)
    # A vector for each channel: in a tile, Triton would spread the channels over a warp.
    acc = (tl.zeros([BINS], tl.float32),) * CHANNELS
    most_across = tl.max(across)
    for row in range(tl.max(down)):
        y0, y1, wy0, wy1 = _taps(top, height, down, bin // p, row, h)
        for column in range(most_across):
            x0, x1, wx0, wx1 = _taps(left, width, across, bin % p, column, w)
            upper, lower = y0 * w, y1 * w
            taps = x + (upper + x0), x + (upper + x1), x + (lower + x0), x + (lower + x1)
            weights = wy0 * wx0, wy0 * wx1, wy1 * wx0, wy1 * wx1
            new_acc = ()
            for channel in tl.static_range(CHANNELS):
                plane = tl.minimum(channel, c - 1 - first) * (h * w)
                value = acc[channel]
                for tap in tl.static_range(4):
                    value += tl.load(taps[tap] + plane) * weights[tap]
                new_acc += (value,)  # type: ignore[assignment]
            acc = new_acc
    out += (box.to(tl.int64) * c + first) * (p * p) + bin
    for channel in tl.static_range(CHANNELS):
        tl.store(out + channel * (p * p), acc[channel], (i < total) & (first + channel < c))


@triton.jit
def _axis(ends, bin, size, bins, scale, RATIO: tl.constexpr, ALIGNED: tl.constexpr):
    """The taps of a bin's samples, the first pixel that they touch, and how many they span."""
    start, step, _ = _bins_along(tl.load(ends), tl.load(ends + 2), scale, bins, RATIO, ALIGNED)
    taps = (_taps(start, step, RATIO, bin, 0, size),)
    for sample in tl.static_range(1, RATIO):
        taps += (_taps(start, step, RATIO, bin, sample, size),)  # type: ignore[assignment]
    first = tl.minimum(taps[0][0], taps[-1][0])
    return taps, first, tl.maximum(taps[0][1], taps[-1][1]) + 1 - first


@triton.jit
def _weight(taps, pixel):
    weight = tl.zeros(pixel.shape, tl.float32)
    for sample in tl.static_range(len(taps)):
        low, high, of_low, of_high = taps[sample]
        weight += tl.where(low == pixel, of_low, 0.0) + tl.where(high == pixel, of_high, 0.0)
    return weight


@triton.jit
def _merged(
    x, rois, out, total, c, H: tl.constexpr, W: tl.constexpr, P: tl.constexpr, scale,
    RATIO: tl.constexpr, ALIGNED: tl.constexpr, CHANNELS: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """Loads each pixel under a bin once. With constant sizes, the channels share one address."""
    i = tl.program_id(0) * BINS + tl.arange(0, BINS)
    box, bin = tl.minimum(i, total - 1) // (P * P), i % (P * P)
    roi = rois + box * 5
    xs, left, width = _axis(roi + 1, bin % P, W, P, scale, RATIO, ALIGNED)
    ys, top, height = _axis(roi + 2, bin // P, H, P, scale, RATIO, ALIGNED)
    first = tl.program_id(1) * CHANNELS
    x += (tl.load(roi).to(tl.int64) * c + first) * (H * W) + (top * W + left)
    acc = (tl.zeros([BINS], tl.float32),) * CHANNELS
    widest = tl.max(width)
    for row in range(tl.max(height)):
        of_row = _weight(ys, top + row)
        for column in range(widest):
            pixel, weight = x + (row * W + column), of_row * _weight(xs, left + column)
            new_acc = ()
            for channel in tl.static_range(CHANNELS):
                value = tl.load(pixel + channel * (H * W), weight != 0, 0.0)
                new_acc += (acc[channel] + value * weight,)  # type: ignore[assignment]
            acc = new_acc
    out += (box.to(tl.int64) * c + first) * (P * P) + bin
    for channel in tl.static_range(CHANNELS):
        tl.store(out + channel * (P * P), acc[channel], i < total)


def run(
    x: torch.Tensor,
    rois: torch.Tensor,
    size: int,
    scale: float,
    ratio: int,
    aligned: bool,
    *,
    channels: int,
    warps: int,
    merged: bool = False,
) -> torch.Tensor:
    _, c, h, w = x.shape
    out = x.new_empty(len(rois), c, size, size)
    total, bins = len(rois) * size * size, 32 * warps
    kernel, launch = _roi_align, {"num_warps": warps}
    if merged and ratio > 0:
        # Unless it is told how many registers it may take, ptxas keeps only two loads in flight.
        kernel, launch, channels = _merged, sharing(warps, 32 // warps), math.gcd(c, channels)
    # The channels change slowest, so that their planes stay in L2 for all the boxes.
    grid = triton.cdiv(total, bins), triton.cdiv(c, channels)
    sizes = total, c, h, w, size
    kernel[grid](x, rois, out, *sizes, scale, ratio, aligned, channels, bins, **launch)
    return out
