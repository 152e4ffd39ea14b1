# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

CONFIGS = [{"block": 2048, "warps": 4}, {"block": 4096, "warps": 8}, {"block": 8192, "warps": 16}]
COLUMNS = 32  # Summed by one program: 128 bytes of each row.


@triton.jit
def _sum_runs(x, out, length, total, BLOCK: tl.constexpr):
    """Sums one run of `length` elements; the last run may be cut short by `total`."""
    first = tl.program_id(0).to(tl.int64) * length
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        acc += tl.load(x + first + i, (i < length) & (first + i < total), 0.0)
    tl.store(out + tl.program_id(0), tl.sum(acc))


@triton.jit
def _sum_columns(x, out, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, m, ROWS):
        i = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        acc += tl.load(x + i * n + j[None, :], (i < m) & (j[None, :] < n), 0.0)
    tl.store(out + j, tl.sum(acc, 0), j < n)


def run(x: torch.Tensor, dim: int, *, block: int, warps: int) -> torch.Tensor:
    def sum_runs(x: torch.Tensor, length: int) -> torch.Tensor:
        out = x.new_empty(triton.cdiv(x.numel(), length))
        size = min(block, triton.next_power_of_2(length))
        _sum_runs[(len(out),)](x, out, length, x.numel(), BLOCK=size, num_warps=warps)
        return out

    if x.dim() == 1:
        partial_sums = sum_runs(x, block) if len(x) > block else x
        return sum_runs(partial_sums, len(partial_sums)).view(())
    m, n = x.shape
    if dim != 0:
        return sum_runs(x, n)
    out = x.new_empty(n)
    _sum_columns[(triton.cdiv(n, COLUMNS),)](
        x, out, m, n, ROWS=block // COLUMNS, COLUMNS=COLUMNS, num_warps=warps
    )
    return out
