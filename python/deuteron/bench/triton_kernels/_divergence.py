# mypy: allow-untyped-defs
"""The forward of a loss that adds up a function of two tensors, element by element."""

import torch
import triton
import triton.language as tl

from . import sum as sums

CONFIGS = [{"block": 1024, "warps": 4}, {"block": 2048, "warps": 4}, {"block": 4096, "warps": 8}]
MAX_PROGRAMS = 8192  # Several waves, whose sums one more program takes in a single step.


@triton.jit
def _partial_sums(a, b, out, n, scale, TERM: tl.constexpr, BLOCK: tl.constexpr):
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        acc += TERM(
            tl.load(a + i, i < n, 0.0).to(tl.float32), tl.load(b + i, i < n, 0.0).to(tl.float32)
        )
    tl.store(out + tl.program_id(0), tl.sum(acc) * scale)


def mean_of_rows(
    term: triton.JITFunction, a: torch.Tensor, b: torch.Tensor, block: int, warps: int
) -> torch.Tensor:
    """The sum of `term(a, b)`, over the number of rows. `term(0, 0)` must be 0."""
    n = a.numel()
    parts = a.new_empty(min(triton.cdiv(n, block), MAX_PROGRAMS), dtype=torch.float32)
    _partial_sums[(len(parts),)](a, b, parts, n, 1 / len(a), term, block, num_warps=warps)
    return sums.run(parts, 0, block=MAX_PROGRAMS, warps=16)
