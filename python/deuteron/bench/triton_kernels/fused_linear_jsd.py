# mypy: allow-untyped-defs
"""The Jensen-Shannon divergence of two layers' logits, whose products are PyTorch's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ._pullback import Pullback
from .jsd import halves
from .softmax import row_max_and_sum

CONFIGS = [{"block": 2048, "warps": 4}, {"block": 4096, "warps": 8}, {"block": 16384, "warps": 32}]
BACKWARD_CONFIGS = CONFIGS


@triton.jit
def _log_sum_exp(row, n, BLOCK: tl.constexpr):
    top, total = row_max_and_sum(row, n, BLOCK)
    return top + tl.log(total)


@triton.jit
def _row_losses(student, teacher, losses, saved, n, BLOCK: tl.constexpr):
    """Saves three numbers for a row: both log-sum-exps, and the sum of the slopes."""
    row = tl.program_id(0).to(tl.int64)
    student += row * n
    teacher += row * n
    student_lse, teacher_lse = _log_sum_exp(student, n, BLOCK), _log_sum_exp(teacher, n, BLOCK)
    q_sum, p_sum = 0.0, 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        log_q, log_p = (
            tl.load(student + i, i < n) - student_lse,
            tl.load(teacher + i, i < n) - teacher_lse,
        )
        of_q, of_p = halves(log_q, log_p)
        q_sum += tl.sum(tl.where(i < n, of_q, 0.0))
        p_sum += tl.sum(tl.where(i < n, of_p, 0.0))
    tl.store(losses + row, q_sum + p_sum)
    tl.store(saved + 3 * row, student_lse)
    tl.store(saved + 3 * row + 1, teacher_lse)
    tl.store(saved + 3 * row + 2, q_sum)


@triton.jit
def _logits_backward(g, student, teacher, saved, out, n, scale, BLOCK: tl.constexpr):
    blocks = tl.cdiv(n, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    log_q = tl.load(student + row * n + i, i < n) - tl.load(saved + 3 * row)
    log_p = tl.load(teacher + row * n + i, i < n) - tl.load(saved + 3 * row + 1)
    slope, _ = halves(log_q, log_p)
    gradient = slope - tl.exp(log_q) * tl.load(saved + 3 * row + 2)
    tl.store(out + row * n + i, gradient * (tl.load(g) * scale), i < n)


def _forward(args: Sequence[torch.Tensor], block: int, warps: int) -> tuple[torch.Tensor, ...]:
    """The loss, both layers' logits, and what is saved of each row."""
    student, teacher = F.linear(*args[:2]), F.linear(*args[2:])
    rows, n = student.shape
    losses = student.new_empty(rows, dtype=torch.float32)
    saved = losses.new_empty(rows, 3)
    _row_losses[(rows,)](student, teacher, losses, saved, n, block, num_warps=warps)
    return losses.mean(), student, teacher, saved


def run(*args: torch.Tensor, block: int, warps: int) -> torch.Tensor:
    """Takes the student's input and weight, and then the teacher's."""
    return _forward(args, block, warps)[0]


def with_pullback(*args: torch.Tensor, block: int, warps: int) -> Pullback:
    x, weight = args[:2]
    _, student, teacher, saved = _forward(args, block, warps)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        rows, n = student.shape
        out = torch.empty_like(student)
        grid = (rows * triton.cdiv(n, block),)
        _logits_backward[grid](g, student, teacher, saved, out, n, 1 / rows, block, num_warps=warps)
        return [out @ weight, out.T @ x]

    return pullback
