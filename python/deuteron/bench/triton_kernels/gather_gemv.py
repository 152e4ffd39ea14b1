# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

CONFIGS = [
    {"rows": 2, "block": 2048, "warps": 4},
    {"rows": 4, "block": 2048, "warps": 4},
    {"rows": 4, "block": 512, "warps": 1},
    {"rows": 8, "block": 1024, "warps": 4},
]


@triton.jit
def _as_float(small):
    """By way of the mantissa of 1.5 * 2^23: converting instructions barely keep up with memory."""
    return (small.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def _gather_gemv(w, idx, x, out, matrices, s, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    matrix = tl.load(idx + tl.program_id(1)).to(tl.int64)
    matrix = tl.where(matrix < 0, matrix + matrices, matrix)
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = w + (matrix * s + i[:, None]) * s
    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, s, BLOCK):
        # Eight to a thread, as for `x`, which would otherwise pass through shared memory.
        j = tl.max_contiguous(start + tl.arange(0, BLOCK), 8)[None, :]
        weights = tl.load(rows + j, (i[:, None] < s) & (j < s), 0)
        acc += _as_float(weights) * tl.load(x + j, j < s, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(1) * s + i, tl.sum(acc, 1), i < s)


def run(
    w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor, *, rows: int, block: int, warps: int
) -> torch.Tensor:
    s = len(x)
    out = x.new_empty(len(idx), s)
    grid = triton.cdiv(s, rows), len(idx)
    _gather_gemv[grid](w, idx, x, out, len(w), s, ROWS=rows, BLOCK=block, num_warps=warps)
    return out
