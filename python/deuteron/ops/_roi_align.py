import itertools

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS


def _neighbours(
    position: torch.Tensor, size: int
) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """The two pixels round each position along an axis, each with its weight."""
    inside = (position >= -1) & (position <= size)
    clamped = torch.where(inside, position.clamp(0, size - 1), 0.0)
    low = clamped.int()
    fraction = clamped - low
    high = (low + 1).clamp(max=size - 1)
    return (low, torch.where(inside, 1 - fraction, 0.0)), (high, fraction)


@deuteron.kernel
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
    pixel. A box whose image does not exist gives NaN.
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
    out = x.new_empty([rois.size(0), channels, rows * columns])
    # Boxes vary fastest, so that those in flight share a few channels in the cache.
    for c, box in dl.tile([channels, rois.size(0)], block_size=[None, 1]):
        k = box.begin
        exists = (rois[k, 0] >= 0) & (rois[k, 0] < images)
        image = torch.where(exists, rois[k, 0], 0).int()
        left, top, right, bottom = (
            rois[k, i].float() * spatial_scale - (0.5 if aligned else 0.0) for i in (1, 2, 3, 4)
        )
        least = -float("inf") if aligned else 1.0
        bin_h = (bottom - top).clamp(min=least) / rows
        bin_w = (right - left).clamp(min=least) / columns
        samples_h = sampling_ratio if sampling_ratio > 0 else bin_h.ceil().int()
        samples_w = sampling_ratio if sampling_ratio > 0 else bin_w.ceil().int()
        bins = dl.arange(rows * columns)
        total = dl.zeros([c, rows * columns], dtype=torch.float32)
        for i in range(samples_h):
            ys = _neighbours(top + (bins // columns + (i + 0.5) / samples_h) * bin_h, height)
            for j in range(samples_w):
                xs = _neighbours(left + (bins % columns + (j + 0.5) / samples_w) * bin_w, width)
                for (row, weight_y), (column, weight_x) in itertools.product(ys, xs):
                    pixels = x[image, c.index[:, None], row[None, :], column[None, :]].float()
                    total = total + pixels * (weight_y * weight_x)[None, :]
        share = 1 / max(samples_h * samples_w, 1)
        out[k, c, :] = total * torch.where(exists, share, float("nan"))
    return out.view(rois.size(0), channels, rows, columns)
