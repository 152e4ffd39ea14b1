"""Losses that compare two distributions in each row."""

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# Added inside a logarithm, since the hardware's takes a denormal number for 0.
TINY = torch.finfo(torch.float32).tiny
HUGE = 1e4


def check_labels(name: str, labels: torch.Tensor, rows: int) -> None:
    assert labels.dim() == 1 and labels.size(0) == rows, (
        f"{name} must be [{rows}], not {labels.shape}"
    )
    assert labels.dtype in (torch.int32, torch.int64), (
        f"{name} must be int64 or int32, not {labels.dtype}"
    )


def check_jsd_options(labels: torch.Tensor | None, rows: int, beta: float) -> None:
    assert 0 < beta < 1, f"beta must lie strictly between 0 and 1, not {beta}"
    if labels is not None:
        check_labels("labels", labels, rows)


def jsd_sides(
    log_q: torch.Tensor, log_p: torch.Tensor, beta: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The student's and the teacher's terms."""
    p, q = beta * torch.exp(log_p), (1 - beta) * torch.exp(log_q)
    log_m = torch.log(p + q + TINY)
    # The bound makes a term 0, and not NaN, where its logarithm is -inf.
    return q * (log_q - log_m).clamp(min=-HUGE), p * (log_p - log_m).clamp(min=-HUGE)


def jsd_terms(log_q: torch.Tensor, log_p: torch.Tensor, beta: float) -> torch.Tensor:
    of_q, of_p = jsd_sides(log_q, log_p, beta)
    return of_p + of_q


def mean_of_kept(
    losses: torch.Tensor, labels: torch.Tensor | None, ignore_index: int
) -> torch.Tensor:
    """The mean of the losses [R] whose label is not `ignore_index`; 0 if there is none."""
    if labels is None:
        return losses[:].sum(0) / max(losses.size(0), 1)
    kept = labels[:] != ignore_index
    return torch.where(kept, losses[:], 0.0).sum(0) / kept.float().sum(0).clamp(min=1)


def _check_pair(names: str, a: torch.Tensor, b: torch.Tensor) -> None:
    assert a.dim() == 2 and a.shape == b.shape, (
        f"{names} must be matrices of one shape, not {a.shape} and {b.shape}"
    )
    assert a.dtype in FLOATS and b.dtype in FLOATS, (
        f"{names} must be float16, bfloat16 or float32, not {a.dtype} and {b.dtype}"
    )


@deuteron.kernel(fast_math=True)
def kl_div(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Returns the Kullback-Leibler divergence, averaged over the rows, in float32.

    `x` [R, V] holds log-probabilities and `target` [R, V] probabilities. A row's loss is the sum
    of `target * (log(target) - x)`, in which a target of 0 gives 0.
    """
    _check_pair("x and target", x, target)
    losses = torch.empty([x.size(0)], dtype=torch.float32, device=x.device)
    for rows in dl.tile(x.size(0)):
        t = target[rows, :].float()
        terms = t * (torch.log(t + TINY) - x[rows, :].float())
        losses[rows] = torch.where(t == 0, 0.0, terms).sum(1)
    mean = losses.new_empty([])
    for _ in dl.grid(1):
        dl.store(mean, [], losses[:].mean(0))
    return mean


@deuteron.kernel(fast_math=True)
def jsd(
    log_q: torch.Tensor,
    log_p: torch.Tensor,
    labels: torch.Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> torch.Tensor:
    """Returns the Jensen-Shannon divergence, averaged over the rows, in float32.

    The student's `log_q` and the teacher's `log_p`, both [R, V], hold log-probabilities. A row's
    loss is `beta * KL(p, m) + (1 - beta) * KL(q, m)`, with `m = beta * p + (1 - beta) * q`. Rows
    whose entry of `labels` [R] is `ignore_index` do not count. The loss is 0 if no row counts.
    """
    _check_pair("log_q and log_p", log_q, log_p)
    r = log_q.size(0)
    check_jsd_options(labels, r, beta)
    losses = torch.empty([r], dtype=torch.float32, device=log_q.device)
    for rows in dl.tile(r):
        loss = jsd_terms(log_q[rows, :].float(), log_p[rows, :].float(), beta).sum(1)
        # An ignored row has the gradient 0, whatever it holds.
        losses[rows] = loss if labels is None else loss.where(labels[rows] != ignore_index, 0.0)
    mean = losses.new_empty([])
    for _ in dl.grid(1):
        dl.store(mean, [], mean_of_kept(losses, labels, ignore_index))
    return mean
