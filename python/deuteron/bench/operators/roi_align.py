import importlib
from typing import Any

import torch

from deuteron import ops

from ..implementations import eager, ours, torch_compile, triton
from ..model import SEED, Args, Backward, Cost, Operator, Shape, Variant

# The last number is the stride of the features: one over the spatial scale.
SUITE: list[Shape] = [
    (1, 256, 50, 68, 64, 7, 16),
    (2, 256, 100, 136, 512, 7, 8),
    (4, 256, 200, 272, 2048, 14, 4),
]
TINY: dict[str, list[Shape]] = {"tiny": [(2, 3, 11, 13, 5, 3, 2)]}
SHAPES: dict[str, list[Shape]] = {
    **TINY,
    "aligned": [(2, 20, 40, 48, 6, 7, 4)],
    "suite": SUITE,
    "sweep": SUITE,
}
# In pixels of the features. A feature pyramid sends a level the boxes of about 14 to 28.
LEAST_SIDE, MOST_SIDE = 4, 32


def _boxes(shape: Shape) -> torch.Tensor:
    """Centred anywhere, so that some cross the border. The same on each device, like the cost."""
    n, _, h, w, k, _, stride = shape
    draws = torch.rand(k, 5, generator=torch.Generator().manual_seed(SEED), device="cpu")
    extent = draws.new_tensor([w, h])
    centres = draws[:, 1:3] * extent
    sides = LEAST_SIDE + draws[:, 3:] * (extent.clamp(max=MOST_SIDE) - LEAST_SIDE)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
    return torch.cat([(draws[:, :1] * n).floor(), corners * stride], dim=1)


def inputs(shape: Shape, dtype: torch.dtype, ratio: int, aligned: bool) -> Args:
    x = torch.randn(shape[:4], dtype=dtype)
    return x, _boxes(shape).to(x), shape[5], 1 / shape[6], ratio, aligned


def _axis_weights(
    ends: torch.Tensor, size: int, bins: int, ratio: int, aligned: bool
) -> torch.Tensor:
    """The share [K, bins, size] that each bin has of each pixel, from the boxes' `ends` [K, 2]."""
    start, end = (ends - 0.5 * aligned)[:, :, None, None].unbind(1)
    step = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = torch.full_like(step, ratio) if ratio > 0 else step.ceil()
    most = ratio if ratio > 0 else max(1, int(samples.max()))
    sample, bin_, pixel = (torch.arange(n, device=ends.device) for n in (most, bins, size))
    position = start + (bin_[:, None] + (sample + 0.5) / samples.clamp(min=1)) * step
    counts = (sample < samples) & (position >= -1) & (position <= size)
    nearness = (1 - (position.clamp(0, size - 1)[..., None] - pixel).abs()).clamp(min=0)
    return (nearness * counts[..., None]).sum(2) / samples.clamp(min=1)


def _weights(
    rois: torch.Tensor, pixels: Shape, size: int | Shape, scale: float, ratio: int, aligned: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = (size, size) if isinstance(size, int) else size
    return (
        _axis_weights(rois[:, 2::2] * scale, pixels[0], rows, ratio, aligned),
        _axis_weights(rois[:, 1::2] * scale, pixels[1], columns, ratio, aligned),
    )


def as_products(x: torch.Tensor, rois: torch.Tensor, *options: Any) -> torch.Tensor:
    """Bilinear sampling is separable, so a box is a product of three matrices."""
    wide = torch.promote_types(x.dtype, torch.float32)
    down, across = _weights(rois.to(wide), x.shape[2:], *options)
    out = x.new_empty(len(rois), x.size(1), down.size(1), across.size(1))
    for image, features in enumerate(x.to(wide)):
        for boxes in (rois[:, 0] == image).nonzero()[:, 0].split(64):
            rows = torch.einsum("kph,chw->kcpw", down[boxes], features)
            out[boxes] = torch.einsum("kcpw,kqw->kcpq", rows, across[boxes]).to(x.dtype)
    return out


def reference(x: torch.Tensor, rois: torch.Tensor, *options: Any) -> torch.Tensor:
    return as_products(x.double(), rois.double(), *options)


def as_gathers(
    x: torch.Tensor, rois: torch.Tensor, size: int, scale: float, ratio: int, aligned: bool
) -> torch.Tensor:
    """For aligned boxes and a positive ratio. Inductor fuses it into one kernel."""
    corners = rois[:, 1:] * scale - 0.5

    def taps(axis: int, pixels: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        start, end = corners[:, axis, None], corners[:, axis + 2, None]
        found = []
        for sample in range(ratio):
            place = torch.arange(size, device=x.device) + (sample + 0.5) / ratio
            position = start + place * (end - start) / size
            share = ((position >= -1) & (position <= pixels)) / ratio
            position = position.clamp(0, pixels - 1)
            low, fraction = position.long(), position.frac()
            found += [
                (low, (1 - fraction) * share),
                ((low + 1).clamp(max=pixels - 1), fraction * share),
            ]
        return found

    image = rois[:, 0].long()[:, None, None, None]
    channel = torch.arange(x.size(1), device=x.device)[:, None, None]
    terms = [
        x[image, channel, row[:, None, :, None], column[:, None, None, :]]
        * (down[:, None, :, None] * across[:, None, None, :])
        for row, down in taps(1, x.size(2))
        for column, across in taps(0, x.size(3))
    ]
    return sum(terms[1:], terms[0])


def library(*args: Any) -> torch.Tensor:
    return importlib.import_module("torchvision.ops").roi_align(*args)


def cost(shape: Shape, dtype: torch.dtype, ratio: int, aligned: bool) -> Cost:
    n, c, h, w, k, p, stride = shape
    rois = _boxes(shape)
    down, across = (t.sum(1) for t in _weights(rois, (h, w), p, 1 / stride, ratio, aligned))
    of_image = [rois[:, 0] == image for image in range(n)]
    touched = sum(int((down[boxes].T @ across[boxes]).count_nonzero()) for boxes in of_image)
    return Cost(8 * k * c * p * p * max(ratio, 1) ** 2, (k * p * p + touched) * c * dtype.itemsize)


def backward_cost(shape: Shape, dtype: torch.dtype, ratio: int, aligned: bool) -> Cost:
    n, c, h, w, k, p, _ = shape
    return Cost(
        8 * k * c * p * p * max(ratio, 1) ** 2, (k * p * p + n * h * w) * c * dtype.itemsize
    )


LIBRARY = eager(library, "eager_torchvision", needs="torchvision")
PRODUCTS = eager(as_products, only_on="cpu")
TRITON = triton("roi_align")

FORWARD = Operator(
    name="roi_align",
    axes="N x C x H x W x K x P x stride",
    variants=[
        Variant("", torch.float32, SHAPES, {"ratio": 2, "aligned": True}),
        Variant(
            "adaptive",
            torch.float32,
            TINY,
            {"ratio": -1, "aligned": False},
            own={"implementations": [ours(ops.roi_align), PRODUCTS, LIBRARY, TRITON]},
        ),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[ours(ops.roi_align), PRODUCTS, LIBRARY, torch_compile(as_gathers), TRITON],
    memory_bound=True,
    backward=Backward(
        (0,), backward_cost, lambda x, rois, size, *_: (len(rois), x.size(1), size, size)
    ),
)
