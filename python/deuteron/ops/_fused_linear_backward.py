"""The backwards of the fused losses, which compute the logits again, a chunk of classes at a time.

The forward saves a few numbers for each row, so a tile of logits turns into its gradient before it
leaves the chip. A chunk completes its rows of the weight's gradient, and adds to that of `x`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._divergences import TINY
from ._fused_linear import (
    PART,
    Statistics,
    cross_entropy_and_statistics,
    fused_linear_cross_entropy,
    fused_linear_jsd,
    jsd_and_statistics,
    logits_tile,
)

# A chunk has this many logits, but enough classes that adding to a sum in memory costs little.
CHUNK_LOGITS = 2**27
LEAST_CLASSES = 4096
# A row loss's derivative by a logit lies in [-1, 1]. Times this, float16 holds the small ones too.
GAIN = 2.0**14

Layer = tuple[torch.Tensor, torch.Tensor]
Gradients = tuple[torch.Tensor | None, ...]


def _empty_chunk(x: torch.Tensor, classes: int) -> torch.Tensor:
    """Its rows are aligned for any number of classes."""
    return x.new_empty([x.size(0), dl.cdiv(classes, 8) * 8])[:, :classes]


@deuteron.kernel(dot_precision="ieee")
def _mean_product(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    earlier: torch.Tensor | None,
    grad: torch.Tensor,
    kept: torch.Tensor,
    scale: float,
) -> None:
    """Stores `earlier + a @ b * grad * scale / kept`."""
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(a.size(1)):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        acc = acc * (dl.load(grad, []) * scale / dl.load(kept, []).clamp(min=1))
        out[i, j] = acc if earlier is None else acc + earlier[i, j]


def _layer_gradients(
    layer: Layer,
    needs: Sequence[bool],
    of_logits: Callable[[slice], torch.Tensor],
    grad: torch.Tensor,
    kept: torch.Tensor,
    temperature: float = 1.0,
) -> Gradients:
    """`of_logits(classes)` gives the derivatives of the rows' losses, times `GAIN`."""
    if not any(needs):
        return None, None
    x, weight = layer
    factors = grad, kept, 1 / (GAIN * temperature)
    width = max(CHUNK_LOGITS // max(len(x), 1) // PART * PART, LEAST_CLASSES)
    dx, dw = None, weight.new_empty(weight.shape) if needs[1] else None
    for start in range(0, len(weight), width):
        classes = slice(start, start + width)
        chunk = of_logits(classes)
        if dw is not None:
            _mean_product(dw[classes], chunk.T, x, None, *factors)
        if needs[0]:
            dtype = x.dtype if classes.stop >= len(weight) else torch.float32
            earlier, dx = dx, x.new_empty(x.shape, dtype=dtype)
            _mean_product(dx, chunk, weight[classes], earlier, *factors)
            del earlier
        del chunk  # The next one takes its memory.
    return dx, dw


@deuteron.kernel(dot_precision="ieee")
def _saving_cross_entropy(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int
) -> tuple[torch.Tensor, Statistics]:
    return cross_entropy_and_statistics(x, weight, target, ignore_index, saves=True)


@deuteron.kernel(dot_precision="ieee")
def _cross_entropy_chunk(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    log_sums: torch.Tensor,
    first_class: int,
    ignore_index: int,
) -> torch.Tensor:
    out = _empty_chunk(x, weight.size(0))
    for rows, classes in dl.tile(out.shape):
        label, log_sum = target[rows].long(), log_sums[rows]
        place = (label - first_class).clamp(-1, weight.size(0)).int()
        chances = torch.exp(logits_tile(x, weight, rows, classes) - log_sum[:, None])
        errors = torch.where(classes.index[None, :] == place[:, None], chances - 1, chances)
        out[rows, classes] = torch.where((label == ignore_index)[:, None], 0.0, errors * GAIN)
    return out


@fused_linear_cross_entropy.backward(forward=_saving_cross_entropy)
def _cross_entropy_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int,
    *,
    needs: Sequence[bool],
    saved: Statistics,
) -> Gradients:
    log_sums, kept = saved

    def of_logits(classes: slice) -> torch.Tensor:
        return _cross_entropy_chunk(
            x, weight[classes], target, log_sums, classes.start, ignore_index
        )

    return *_layer_gradients((x, weight), needs[:2], of_logits, grad, kept), None, None


@deuteron.kernel(dot_precision="ieee", fast_math=True)
def _saving_jsd(
    student_x: torch.Tensor,
    student_weight: torch.Tensor,
    teacher_x: torch.Tensor,
    teacher_weight: torch.Tensor,
    labels: torch.Tensor | None,
    beta: float,
    temperature: float,
    ignore_index: int,
) -> tuple[torch.Tensor, Statistics]:
    sides = [(student_x, student_weight), (teacher_x, teacher_weight)]
    return jsd_and_statistics(sides, labels, beta, temperature, ignore_index, saves=True)


@deuteron.kernel(dot_precision="ieee", fast_math=True)
def _jsd_chunk(
    layers: Sequence[Layer],
    side: dl.constexpr,
    log_sums: torch.Tensor,
    side_losses: torch.Tensor,
    labels: torch.Tensor | None,
    beta: float,
    temperature: float,
    ignore_index: int,
) -> torch.Tensor:
    x, weight = layers[side]
    out = _empty_chunk(x, weight.size(0))
    scale, share = 1 / temperature, beta if side else 1 - beta

    def log_chances(which: int, rows: Any, classes: Any) -> torch.Tensor:
        log_sum = log_sums[which, rows]
        return logits_tile(*layers[which], rows, classes) * scale - log_sum[:, None]

    for rows, classes in dl.tile(out.shape):
        # In 16 bits, the other side's tile leaves registers for a product of the largest size.
        others = torch.exp(log_chances(1 - side, rows, classes)) * GAIN
        others = others if x.dtype == torch.float32 else others.half()
        log_own = log_chances(side, rows, classes)
        own = torch.exp(log_own)
        log_mixture = torch.log(share * own + others.float() * ((1 - share) / GAIN) + TINY)
        errors = own * (share * (log_own - log_mixture) - side_losses[side, rows][:, None]) * GAIN
        if labels is not None:
            errors = torch.where((labels[rows] == ignore_index)[:, None], 0.0, errors)
        out[rows, classes] = errors
    return out


@fused_linear_jsd.backward(forward=_saving_jsd)
def _jsd_backward(
    grad: torch.Tensor,
    student_x: torch.Tensor,
    student_weight: torch.Tensor,
    teacher_x: torch.Tensor,
    teacher_weight: torch.Tensor,
    labels: torch.Tensor | None,
    beta: float,
    temperature: float,
    ignore_index: int,
    *,
    needs: Sequence[bool],
    saved: Statistics,
) -> Gradients:
    log_sums, side_losses, kept = saved
    layers = [(student_x, student_weight), (teacher_x, teacher_weight)]

    def of_logits(side: int, classes: slice) -> torch.Tensor:
        chunk = [(x, weight[classes]) for x, weight in layers]
        return _jsd_chunk(
            chunk, side, log_sums, side_losses, labels, beta, temperature, ignore_index
        )

    student, teacher = (
        _layer_gradients(
            layer, needs[2 * side :][:2], partial(of_logits, side), grad, kept, temperature
        )
        for side, layer in enumerate(layers)
    )
    return *student, *teacher, None, None, None, None
