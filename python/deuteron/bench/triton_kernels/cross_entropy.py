# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from .softmax import row_max_and_sum

CONFIGS = [{"block": 2048, "warps": 4}, {"block": 4096, "warps": 4}, {"block": 8192, "warps": 8}]


@triton.jit
def _row_losses(logits, target, losses, classes, ignore_index, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * classes
    label = tl.load(target + tl.program_id(0))
    chosen = tl.load(row + label, label != ignore_index, 0.0).to(tl.float32)
    top, total = row_max_and_sum(row, classes, BLOCK)
    loss = tl.where(label != ignore_index, top - chosen + tl.log(total), 0.0)
    tl.store(losses + tl.program_id(0), loss)


@triton.jit
def _mean(losses, target, out, rows, ignore_index, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    counted = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(losses + i, i < rows, 0.0)
        counted += (tl.load(target + i, i < rows, ignore_index) != ignore_index).to(tl.float32)
    tl.store(out, tl.sum(total) / tl.sum(counted))


def run(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, *, block: int, warps: int
) -> torch.Tensor:
    rows, classes = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    out = losses.new_empty(())
    block = min(block, triton.next_power_of_2(classes))
    _row_losses[(rows,)](logits, target, losses, classes, ignore_index, block, num_warps=warps)
    _mean[(1,)](losses, target, out, rows, ignore_index, BLOCK=8192, num_warps=32)
    return out
