"""Losses. Each pass of ours is a kernel of its own here, as one kernel is one launch in Helion."""

import helion
import helion.language as hl
import torch
from torch import Tensor

from deuteron.ops._fused_linear import CHUNK_ROWS

from .tuned import Tuned

MERGING = {"block_sizes": [8], "num_warps": 8}


@helion.kernel
def _mean_of_kept(losses: Tensor, target: Tensor | None) -> Tensor:
    mean = losses.new_empty([1])
    for one in hl.grid(1):
        if target is None:
            mean[one] = losses[:].sum(0) / losses.size(0)
        else:
            kept = target[:] != -100
            mean[one] = torch.where(kept, losses[:], 0.0).sum(0) / kept.float().sum(0)
    return mean.view([])


def _mean(run: Tuned, losses: Tensor, target: Tensor | None = None) -> Tensor:
    return run(_mean_of_kept, {"num_warps": 32 if len(losses) > 4096 else 8}, losses, target)


@helion.kernel(fast_math=True)
def _cross_entropies(logits: Tensor, target: Tensor) -> Tensor:
    r, v = logits.size()
    flat = logits.view(-1)
    losses = logits.new_empty([r], dtype=torch.float32)
    for rows in hl.tile(r):
        label = target[rows]
        is_class = (label >= 0) & (label < v)
        chosen = hl.load(flat, [rows.index.long() * v + label], extra_mask=is_class).float()
        top, total = hl.full([rows], float("-inf")), hl.zeros([rows])
        for j in hl.tile(v):
            values = logits[rows, j].float()
            new_top = torch.maximum(top, values.amax(1))
            total = total * torch.exp(top - new_top) + torch.exp(values - new_top[:, None]).sum(1)
            top = new_top
        losses[rows] = torch.where(is_class, top - chosen + torch.log(total), float("nan"))
    return losses


def cross_entropy(run: Tuned, logits: Tensor, target: Tensor) -> Tensor:
    config = run.rows(logits.size(1), own_loop=True)
    return _mean(run, run(_cross_entropies, config, logits, target), target)


@helion.kernel(fast_math=True)
def _kl_divergences(x: Tensor, target: Tensor) -> Tensor:
    losses = x.new_empty([x.size(0)], dtype=torch.float32)
    for rows in hl.tile(x.size(0)):
        t = target[rows, :].float()
        terms = t * (torch.log(t) - x[rows, :].float())
        losses[rows] = torch.where(t == 0, 0.0, terms).sum(1)
    return losses


def kl_div(run: Tuned, x: Tensor, target: Tensor) -> Tensor:
    return _mean(run, run(_kl_divergences, run.rows(x.size(1)), x, target))


def _jsd_terms(log_q: Tensor, log_p: Tensor) -> Tensor:
    """For a beta of one half."""
    p, q = 0.5 * torch.exp(log_p), 0.5 * torch.exp(log_q)
    log_m = torch.log(p + q + 1.2e-38)
    return q * (log_q - log_m).clamp(min=-1e4) + p * (log_p - log_m).clamp(min=-1e4)


@helion.kernel(fast_math=True)
def _js_divergences(log_q: Tensor, log_p: Tensor) -> Tensor:
    losses = log_q.new_empty([log_q.size(0)], dtype=torch.float32)
    for rows in hl.tile(log_q.size(0)):
        losses[rows] = _jsd_terms(log_q[rows, :].float(), log_p[rows, :].float()).sum(1)
    return losses


def jsd(run: Tuned, log_q: Tensor, log_p: Tensor) -> Tensor:
    return _mean(run, run(_js_divergences, run.rows(log_q.size(1)), log_q, log_p))


@helion.kernel(fast_math=True)
def _logit_statistics(
    x: Tensor, weight: Tensor, target: Tensor | None, kept: Tensor, part: hl.constexpr
) -> tuple[Tensor, Tensor]:
    """The maximum and the sum of exponentials of each part of each row of `x @ weight.T`.

    `kept` gets each row's logit of `target`, or else all logits, less the maximum of their part.
    """
    r, v = x.size(0), weight.size(0)
    tops = x.new_empty([(v + part - 1) // part, r], dtype=torch.float32)
    totals = torch.empty_like(tops)
    for rows, classes in hl.tile([r, v], block_size=[None, part]):
        logits = hl.zeros([rows, classes])
        for k in hl.tile(x.size(1)):
            logits = hl.dot(x[rows, k], weight[classes, k].T, acc=logits)
        top = logits.amax(1)
        gap = logits - top[:, None]
        if target is None:
            kept[rows, classes] = gap
        else:
            label = target[rows].int()
            chosen = torch.where(classes.index[None, :] == label[:, None], logits, 0.0).sum(1)
            is_here = (label >= classes.begin) & (label < classes.begin + part)
            hl.store(kept, [rows], chosen, extra_mask=is_here)
        tops[classes.id, rows] = top
        totals[classes.id, rows] = torch.exp(gap).sum(1)
    return tops, totals


@helion.kernel(fast_math=True)
def _log_sums(tops: Tensor, totals: Tensor, less: Tensor | None) -> Tensor:
    out = tops.new_empty([tops.size(1)])
    for rows in hl.tile(tops.size(1)):
        own = tops[:, rows]
        top = own.amax(0)
        log_sum = top + torch.log((totals[:, rows] * torch.exp(own - top[None, :])).sum(0))
        if less is not None:
            log_sum = log_sum - less[rows]
        out[rows] = log_sum
    return out


def _statistics(
    run: Tuned, x: Tensor, weight: Tensor, target: Tensor | None, kept: Tensor
) -> tuple[Tensor, Tensor]:
    rows, part, depth_bytes = run.choice.sizes
    config = run.choice.config(rows, depth_bytes // x.itemsize)
    return run(_logit_statistics, config, x, weight, target, kept, part)


def fused_linear_cross_entropy(run: Tuned, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    chosen = x.new_empty([len(x)], dtype=torch.float32)
    losses = run(_log_sums, MERGING, *_statistics(run, x, weight, target, chosen), chosen)
    return _mean(run, losses, target)


@helion.kernel(fast_math=True)
def _jsd_of_gaps(
    student: list[Tensor], teacher: list[Tensor], losses: Tensor, span: hl.constexpr
) -> None:
    """Each side has its gaps [R, V], the maxima of their parts, and each row's logsumexp."""
    q_gaps, q_tops, q_log_sums = student
    p_gaps, p_tops, p_log_sums = teacher
    for row in hl.grid(losses.size(0)):
        q_log_sum, p_log_sum = q_log_sums[row], p_log_sums[row]
        total = hl.zeros([span])
        for parts in hl.tile(q_tops.size(0)):
            classes = parts.index[:, None] * span + hl.arange(span)[None, :]
            inside = classes < q_gaps.size(1)
            log_q = hl.load(q_gaps, [row, classes], extra_mask=inside).float()
            log_p = hl.load(p_gaps, [row, classes], extra_mask=inside).float()
            log_q = log_q + (q_tops[parts, row] - q_log_sum)[:, None]
            log_p = log_p + (p_tops[parts, row] - p_log_sum)[:, None]
            total = total + torch.where(inside, _jsd_terms(log_q, log_p), 0.0).sum(0)
        losses[row] = total.sum(0)


def fused_linear_jsd(
    run: Tuned, student_x: Tensor, student_weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor
) -> Tensor:
    def side(x: Tensor, weight: Tensor) -> list[Tensor]:
        dtype = torch.float32 if x.dtype == torch.float32 else torch.float16
        gaps = x.new_empty([len(x), len(weight)], dtype=dtype)
        tops, totals = _statistics(run, x, weight, None, gaps)
        return [gaps, tops, run(_log_sums, MERGING, tops, totals, None)]

    part = run.choice.sizes[1]
    losses = student_x.new_empty([len(student_x)], dtype=torch.float32)
    for start in range(0, len(losses), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        sides = side(student_x[rows], student_weight), side(teacher_x[rows], teacher_weight)
        run(_jsd_of_gaps, {"block_sizes": [4096 // part]}, *sides, losses[rows], part)
    return _mean(run, losses)
