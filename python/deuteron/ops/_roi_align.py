from typing import NamedTuple

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# A thread takes one bin through several channels, so that it finds its pixels only once, as far as
# that leaves enough threads to fill a GPU.
MOST_CHANNELS = 16
ENOUGH_THREADS = 2**18
THREADS = 128
# Along one axis of a bin. Without a bound, an infinite box would never be done.
MOST_SAMPLES = 4096


class _Side(NamedTuple):
    """Each lane's bin along one axis of the image."""

    start: torch.Tensor
    length: torch.Tensor
    samples: torch.Tensor
    most_samples: int | torch.Tensor
    pixels: int


def _side(
    low: torch.Tensor, high: torch.Tensor, place: torch.Tensor, bins: int, pixels: int, ratio: int
) -> _Side:
    length = (high - low) / bins
    samples = torch.full_like(length, ratio) if ratio > 0 else length.ceil().clamp(max=MOST_SAMPLES)
    # Loops of constant length are unrolled, which registers allow only for short ones.
    most = ratio if ratio in (1, 2) else samples.nan_to_num().amax().int()
    return _Side(low + place * length, length, samples, most, pixels)


def _neighbours(side: _Side, sample: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The two pixels round a sample, each with its weight in the bin's mean."""
    position = side.start + (sample + 0.5) / side.samples * side.length
    counts = (sample < side.samples) & (position >= -1) & (position <= side.pixels)
    clamped = torch.where(counts, position.clamp(0, side.pixels - 1), 0.0)
    share = torch.where(counts, 1 / side.samples, 0.0)
    low = clamped.int()
    upper = (clamped - low) * share
    return [(low, share - upper), ((low + 1).clamp(max=side.pixels - 1), upper)]


def _pair(side: _Side) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | bool]]:
    """The pixels round two samples, their weights, and whether each is new: most are shared."""
    (a, of_a), (b, of_b) = _neighbours(side, 0)
    (c, of_c), (d, of_d) = _neighbours(side, 1)
    of_a = of_a + torch.where(c == a, of_c, 0.0)
    of_b = of_b + torch.where((c == b) & (c != a), of_c, 0.0) + torch.where(d == b, of_d, 0.0)
    return [(a, of_a, True), (b, of_b, True), (c, of_c, (c != a) & (c != b)), (d, of_d, d != b)]


def _pool_pairs(
    planes: torch.Tensor, channel: int, image: torch.Tensor, down: _Side, across: _Side
) -> torch.Tensor:
    total = torch.zeros_like(down.start)
    for row, row_weight, is_new_row in _pair(down):
        line = torch.zeros_like(total)
        for column, weight, is_new in _pair(across):
            pixel = dl.load(planes, [channel, image, row, column], extra_mask=is_new_row & is_new)
            line = line + pixel.float() * weight
        total = total + line * row_weight
    return total


def _pool(
    planes: torch.Tensor, channel: int, image: torch.Tensor, down: _Side, across: _Side
) -> torch.Tensor:
    total = torch.zeros_like(down.start)
    for i in range(down.most_samples):
        for j in range(across.most_samples):
            for row, row_weight in _neighbours(down, i):
                for column, weight in _neighbours(across, j):
                    pixel = planes[channel, image, row, column].float()
                    total = total + pixel * (row_weight * weight)
    return total


@deuteron.kernel(config=deuteron.Config(threads=THREADS, resident=6))
def roi_align(
    x: torch.Tensor,
    rois: torch.Tensor,
    output_size: dl.constexpr,
    spatial_scale: float = 1.0,
    sampling_ratio: dl.constexpr = -1,
    aligned: dl.constexpr = False,
) -> torch.Tensor:
    """Pools each box of `rois` [K, 5] from `x` [N, C, H, W] into [K, C, Ph, Pw], like torchvision.

    A box is (image, x1, y1, x2, y2), and `output_size` is an int or (Ph, Pw). A bin averages
    `sampling_ratio` bilinear samples along each axis or, unless that is positive, one for each
    pixel, up to 4096. A box whose image does not exist gives NaN.
    """
    assert x.dim() == 4, f"x must have four axes, not the shape {x.shape}"
    images, channels, height, width = x.size()
    assert images * height * width > 0, f"x of shape {x.shape} has no pixels"
    assert rois.dim() == 2 and rois.size(1) == 5, f"rois must be [K, 5], not {rois.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert rois.dtype in (x.dtype, torch.float32), (
        f"rois must be float32 or, like x, {x.dtype}, not {rois.dtype}"
    )
    rows, columns = (output_size, output_size) if isinstance(output_size, int) else output_size
    assert rows > 0 and columns > 0, f"output_size must be positive, not {output_size}"
    bins = rows * columns
    out = x.new_empty([rois.size(0), channels, rows, columns])
    planes, out_planes = x.transpose(0, 1), out.transpose(0, 1)
    pool = _pool_pairs if sampling_ratio == 2 else _pool
    shared = max(1, min(out.numel() // ENOUGH_THREADS, MOST_CHANNELS))
    # Boxes vary fastest, so that those in flight share a few channels in the cache.
    for group, lanes in dl.tile([channels, rois.size(0) * bins], block_size=[shared, THREADS]):
        lane = lanes.index[:, None]  # Adjacent indices of two dimensions pair up, lane by lane.
        box, row, column = lane // bins, lane % bins // columns, lane % columns
        exists = (rois[box, 0] >= 0) & (rois[box, 0] < images)
        image = torch.where(exists, rois[box, 0], 0).int()
        left, top, right, bottom = (
            rois[box, i].float() * spatial_scale - (0.5 if aligned else 0.0) for i in (1, 2, 3, 4)
        )
        if not aligned:
            right, bottom = torch.maximum(right, left + 1), torch.maximum(bottom, top + 1)
        down = _side(top, bottom, row, rows, height, sampling_ratio)
        across = _side(left, right, column, columns, width, sampling_ratio)
        for channel in range(group.begin, group.end):
            mean = pool(planes, channel, image, down, across)
            out_planes[channel, box, row, column] = torch.where(exists, mean, float("nan"))
    return out
