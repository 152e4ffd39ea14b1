from typing import Any, NamedTuple

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# A thread takes one bin through several channels, so that it finds its pixels only once, as far as
# that leaves enough threads to fill a GPU.
MOST_CHANNELS = 8
ENOUGH_THREADS = 2**17
THREADS = 128
# Along one axis of a bin. Without a bound, an infinite box would never be done.
MOST_SAMPLES = 4096


class _Side(NamedTuple):
    """Each lane's bin along one axis of the image."""

    start: torch.Tensor
    length: torch.Tensor
    samples: torch.Tensor
    pixels: int
    ratio: int


def _side(
    low: torch.Tensor, high: torch.Tensor, place: torch.Tensor, bins: int, pixels: int, ratio: int
) -> _Side:
    length = (high - low) / bins
    samples = torch.full_like(length, ratio) if ratio > 0 else length.ceil().clamp(max=MOST_SAMPLES)
    start = low + place * length + length.clamp(max=0)  # A reversed box has the same samples.
    return _Side(start, length.abs(), samples, pixels, ratio)


def _sample(side: _Side, sample: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Its position within the image, and its share of the bin's mean."""
    position = side.start + (sample + 0.5) / side.samples * side.length
    counts = (sample < side.samples) & (position >= -1) & (position <= side.pixels)
    clamped = position.nan_to_num().clamp(0, side.pixels - 1)
    return clamped, torch.where(counts, 1 / side.samples, 0.0)


def _count_taps(side: _Side) -> torch.Tensor:
    """The most pixels that a lane reads: two for each sample, but a pair shares them."""
    if side.ratio != 2:
        return 2 * side.samples.nan_to_num().amax().clamp(min=0).int()
    span = _sample(side, 1)[0].ceil() - _sample(side, 0)[0].floor() + 1
    return span.amax().clamp(max=4).int()


def _tap(side: _Side, tap: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A pixel, and its weight in the bin's mean."""
    if side.ratio == 2:
        samples = [_sample(side, 0), _sample(side, 1)]
        first, second = (position.floor() for position, _ in samples)
        pixel = tap + (first if tap < 2 else torch.maximum(first, second - 2))
    else:
        samples = [_sample(side, tap // 2)]
        pixel = samples[0][0].floor() + tap % 2
    weights = [(1 - (position - pixel).abs()).clamp(min=0) * share for position, share in samples]
    return pixel.int(), sum(weights[1:], weights[0])


def _pool(
    planes: torch.Tensor, channels: Any, image: torch.Tensor, down: _Side, across: _Side
) -> torch.Tensor:
    # A loop of constant length is unrolled. A row's loads then share their lines of the cache.
    taps_across = 4 if across.ratio == 2 else _count_taps(across)
    mean = dl.zeros([channels, *image.shape])
    for i in range(_count_taps(down)):
        row, row_weight = _tap(down, i)
        for j in range(taps_across):
            column, column_weight = _tap(across, j)
            weight = (row_weight * column_weight)[None]
            pixel = dl.load(planes, [channels, image, row, column], extra_mask=weight != 0)
            mean = mean + weight * pixel
    return mean


@deuteron.kernel(config=deuteron.Config(threads=THREADS, resident=8))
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
        mean = _pool(planes, group, image, down, across)
        out_planes[group, box, row, column] = torch.where(exists[None], mean, float("nan"))
    return out
