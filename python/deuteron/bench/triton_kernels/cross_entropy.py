# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from ._pullback import Pullback
from .softmax import row_max_and_sum

CONFIGS = [{"block": 2048, "warps": 4}, {"block": 4096, "warps": 4}, {"block": 8192, "warps": 8}]
BACKWARD_CONFIGS = CONFIGS


@triton.jit
def _row_losses(logits, target, losses, log_sums, classes, ignore_index, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * classes
    label = tl.load(target + tl.program_id(0))
    chosen = tl.load(row + label, label != ignore_index, 0.0).to(tl.float32)
    top, total = row_max_and_sum(row, classes, BLOCK)
    loss = tl.where(label != ignore_index, top - chosen + tl.log(total), 0.0)
    tl.store(losses + tl.program_id(0), loss)
    tl.store(log_sums + tl.program_id(0), top + tl.log(total))


@triton.jit
def _mean(losses, target, out, kept, rows, ignore_index, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    counted = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(losses + i, i < rows, 0.0)
        counted += (tl.load(target + i, i < rows, ignore_index) != ignore_index).to(tl.float32)
    tl.store(out, tl.sum(total) / tl.sum(counted))
    tl.store(kept, tl.sum(counted))


@triton.jit
def _logits_backward(
    g, logits, target, log_sums, kept, out, classes, ignore_index, BLOCK: tl.constexpr
):
    blocks = tl.cdiv(classes, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * classes + i, i < classes)
    label = tl.load(target + row).to(tl.int32)
    scale = tl.where(label != ignore_index, tl.load(g) / tl.load(kept), 0.0)
    gradient = tl.exp(values - tl.load(log_sums + row)) - tl.where(i == label, 1.0, 0.0)
    tl.store(out + row * classes + i, gradient * scale, i < classes)


def _forward(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int, block: int, warps: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The loss, each row's log-sum-exp, and the number of rows that count."""
    rows, classes = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    log_sums, out, kept = torch.empty_like(losses), losses.new_empty(()), losses.new_empty(())
    block = min(block, triton.next_power_of_2(classes))
    _row_losses[(rows,)](
        logits, target, losses, log_sums, classes, ignore_index, block, num_warps=warps
    )
    _mean[(1,)](losses, target, out, kept, rows, ignore_index, BLOCK=8192, num_warps=32)
    return out, log_sums, kept


def run(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, *, block: int, warps: int
) -> torch.Tensor:
    return _forward(logits, target, ignore_index, block, warps)[0]


def with_pullback(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, *, block: int, warps: int
) -> Pullback:
    _, *saved = _forward(logits, target, ignore_index, block, warps)

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        rows, classes = logits.shape
        out = torch.empty_like(logits)
        size = block // 2  # It reduces nothing, and so does better with more programs.
        _logits_backward[(rows * triton.cdiv(classes, size),)](
            g, logits, target, *saved, out, classes, ignore_index, size, num_warps=warps
        )
        return [out]

    return pullback
