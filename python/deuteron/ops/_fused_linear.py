"""Losses of the logits `x @ weight.T`, which are never held all at once."""

from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._divergences import check_jsd_options, check_labels, jsd_sides, jsd_terms, mean_of_kept
from ._dtypes import FLOATS

# A row of logits is summarised by a maximum and a sum for each part of this many classes.
PART = 256
# Enough for products that fill a GPU, and that reuse each weight many times.
CHUNK_ROWS = 1024

Statistics = tuple[torch.Tensor, ...]
"""What a backward needs, beside the arguments, to compute any tile of the logits' gradient."""


def _check_layer(side: str, x: torch.Tensor, weight: torch.Tensor) -> None:
    assert x.dim() == 2 and weight.dim() == 2 and x.size(1) == weight.size(1), (
        f"{side}x and {side}weight must be [R, H] and [V, H], not {x.shape} and {weight.shape}"
    )
    assert weight.size(0) > 0, f"{side}weight has no rows, so there are no classes"
    assert x.dtype in FLOATS, f"{side}x must be float16, bfloat16 or float32, not {x.dtype}"
    assert weight.dtype == x.dtype, f"{side}x is {x.dtype}, but {side}weight is {weight.dtype}"


def logits_tile(x: torch.Tensor, weight: torch.Tensor, rows: Any, classes: Any) -> torch.Tensor:
    acc = dl.zeros([rows, classes], dtype=torch.float32)
    for k in dl.tile(x.size(1)):
        acc = dl.dot(x[rows, k], weight[classes, k].T, acc=acc)
    return acc


def _top_and_log_total(
    tops: torch.Tensor, totals: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges the maxima and the sums of exponentials [parts, rows] of the parts of each row."""
    top = tops.amax(0)
    return top, torch.log((totals * torch.exp(tops - top[None, :])).sum(0))


def cross_entropy_and_statistics(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int, saves: bool
) -> tuple[torch.Tensor, Statistics]:
    """With `saves`, the statistics are each row's logsumexp, and the number of rows that count."""
    _check_layer("", x, weight)
    r, v = x.size(0), weight.size(0)
    check_labels("target", target, r)
    tops = torch.empty([dl.cdiv(v, PART), r], dtype=torch.float32, device=x.device)
    totals = torch.empty_like(tops)
    chosen = tops.new_empty([r])
    for rows, classes in dl.tile([r, v], block_size=[None, PART]):
        place = (target[rows].long() - classes.begin).clamp(-1, PART).int()
        logits = logits_tile(x, weight, rows, classes)
        is_label = (classes.index - classes.begin)[None, :] == place[:, None]
        label_logit = torch.where(is_label, logits, 0.0).sum(1)
        top = logits.amax(1)
        total = torch.exp(logits - top[:, None]).sum(1)
        tops[classes.id, rows] = top
        totals[classes.id, rows] = total
        dl.store(chosen, [rows], label_logit, extra_mask=(place >= 0) & (place < PART))
    losses, log_sums = torch.empty_like(chosen), chosen.new_empty([r * saves])
    for rows in dl.tile(r):
        top, log_total = _top_and_log_total(tops[:, rows], totals[:, rows])
        label = target[rows]
        is_class = (label >= 0) & (label < v)
        loss = top - dl.load(chosen, [rows], extra_mask=is_class) + log_total
        loss = torch.where(is_class, loss, float("nan"))
        losses[rows] = torch.where(label == ignore_index, 0.0, loss)
        if saves:
            log_sums[rows] = torch.where(is_class, top + log_total, float("nan"))
    mean, kept = losses.new_empty([]), losses.new_empty([] if saves else [0])
    for _ in dl.grid(1):
        total_loss, count = losses[:].sum(0), (target[:] != ignore_index).float().sum(0)
        dl.store(mean, [], total_loss / count)
        if saves:
            dl.store(kept, [], count)
    return mean, (log_sums, kept)


@deuteron.kernel(dot_precision="ieee")
def fused_linear_cross_entropy(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, ignore_index: int = -100
) -> torch.Tensor:
    """Returns the mean cross entropy of the logits `x @ weight.T`, in float32.

    `x` is [R, H], `weight` [V, H] and `target` [R]. The logits never reach memory. Rows labelled
    `ignore_index` do not count. The loss is NaN if no row counts, or if any other label lies
    outside [0, V).
    """
    return cross_entropy_and_statistics(x, weight, target, ignore_index, saves=False)[0]


def jsd_and_statistics(
    sides: list[tuple[torch.Tensor, torch.Tensor]],
    labels: torch.Tensor | None,
    beta: float,
    temperature: float,
    ignore_index: int,
    saves: bool,
) -> tuple[torch.Tensor, Statistics]:
    """With `saves`, the statistics are each side's logsumexp and part of the loss, both [2, R], and
    the number of rows that count.
    """
    (student_x, student_weight), (teacher_x, teacher_weight) = sides
    _check_layer("student_", student_x, student_weight)
    _check_layer("teacher_", teacher_x, teacher_weight)
    r, v = student_x.size(0), student_weight.size(0)
    assert teacher_x.size(0) == r and teacher_weight.size(0) == v, (
        f"the student's logits are [{r}, {v}], "
        f"but the teacher's are [{teacher_x.size(0)}, {teacher_weight.size(0)}]"
    )
    assert temperature > 0, f"temperature must be positive, not {temperature}"
    check_jsd_options(labels, r, beta)
    scale = 1 / temperature
    parts, chunk = dl.cdiv(v, PART), min(r, CHUNK_ROWS)
    # A logit is kept as its distance from the top of its tile, so the likeliest lose the least.
    dtype = torch.float32 if torch.float32 in (student_x.dtype, teacher_x.dtype) else torch.float16
    gaps = torch.empty([2, chunk, v], dtype=dtype, device=student_x.device)
    tops = gaps.new_empty([2, parts, chunk], dtype=torch.float32)
    totals = torch.empty_like(tops)
    losses = tops.new_empty([r])
    log_sums, side_losses = tops.new_empty([2, r * saves]), tops.new_empty([2, r * saves])
    for start in range(0, r, CHUNK_ROWS):
        count = min(r - start, CHUNK_ROWS)
        for side, (x, weight) in enumerate(sides):
            x_chunk = x[start : start + count]
            for rows, classes in dl.tile([count, v], block_size=[None, PART]):
                logits = logits_tile(x_chunk, weight, rows, classes)
                top = logits.amax(1)
                gap = (logits - top[:, None]) * scale
                gaps[side, rows, classes] = gap
                tops[side, classes.id, rows] = top * scale
                totals[side, classes.id, rows] = torch.exp(gap).sum(1)
        shifts = torch.empty_like(tops)
        for side, rows in dl.tile([2, count], block_size=[1, None]):
            own = tops[side.begin, :, rows]
            top, log_total = _top_and_log_total(own, totals[side.begin, :, rows])
            shifts[side.begin, :, rows] = own - top[None, :] - log_total[None, :]
            if saves:
                log_sums[side.begin, rows + start] = top + log_total
        shares = tops.new_empty([2 if saves else 1, parts, chunk])
        for rows, classes in dl.tile([count, v], block_size=[None, PART]):
            log_q = gaps[0, rows, classes].float() + shifts[0, classes.id, rows][:, None]
            log_p = gaps[1, rows, classes].float() + shifts[1, classes.id, rows][:, None]
            if saves:
                for which, terms in enumerate(jsd_sides(log_q, log_p, beta)):
                    shares[which, classes.id, rows] = terms.sum(1)
            else:
                shares[0, classes.id, rows] = jsd_terms(log_q, log_p, beta).sum(1)
        chunk_losses = losses[start : start + count]
        for rows in dl.tile(count):
            row_shares = shares[:, :, rows].sum(1)
            chunk_losses[rows] = row_shares.sum(0)
            if saves:
                side_losses[:, rows + start] = row_shares
    mean, kept = losses.new_empty([]), losses.new_empty([] if saves else [0])
    for _ in dl.grid(1):
        dl.store(mean, [], mean_of_kept(losses, labels, ignore_index))
        if saves:
            dl.store(kept, [], r if labels is None else (labels[:] != ignore_index).float().sum(0))
    return mean, (log_sums, side_losses, kept)


@deuteron.kernel(dot_precision="ieee", fast_math=True)
def fused_linear_jsd(
    student_x: torch.Tensor,
    student_weight: torch.Tensor,
    teacher_x: torch.Tensor,
    teacher_weight: torch.Tensor,
    labels: torch.Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> torch.Tensor:
    """Returns `jsd` of the two sides' `log_softmax(x @ weight.T / temperature)`, in float32.

    Each `x` is [R, H] and each `weight` [V, H]; the sides may differ in H. The logits of at most
    1024 rows are held at a time, in 16 bits if the inputs have 16.
    """
    sides = [(student_x, student_weight), (teacher_x, teacher_weight)]
    return jsd_and_statistics(sides, labels, beta, temperature, ignore_index, saves=False)[0]
