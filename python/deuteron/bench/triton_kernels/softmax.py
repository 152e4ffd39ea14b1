# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from ._launch import ROW_CONFIGS, whole_row
from ._occupancy import sharing
from ._peers import all_arrive
from ._pullback import Pullback

CONFIGS = ROW_CONFIGS
# With a `part`, a long row is split among programs that each hold that many elements, and of which
# `resident` share a multiprocessor.
BACKWARD_CONFIGS = [
    *ROW_CONFIGS,
    {"per_thread": 64, "part": 8192, "warps": 8, "resident": 4},
    {"per_thread": 64, "part": 8192, "warps": 4, "resident": 5},
]
MAX_WHOLE_ROW = 32768  # Half of a multiprocessor's registers.


@triton.jit
def row_max_and_sum(row, n, BLOCK: tl.constexpr):
    """The maximum of a row, and the sum of exp(x - maximum), in one pass."""
    top = float("-inf")
    total = 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(row + i, i < n, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    return top, total


@triton.jit
def _softmax_whole(x, out, n, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    i = tl.arange(0, BLOCK)
    values = tl.load(x + first + i, i < n, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + first + i, weights * (1 / tl.sum(weights)), i < n)


@triton.jit
def _softmax_two_passes(x, out, n, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    top, total = row_max_and_sum(x + first, n, BLOCK)
    # Backwards, because the end of the row is the likeliest to be in L2 still.
    blocks = tl.cdiv(n, BLOCK)
    for step in range(blocks):
        i = (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + first + i, i < n, eviction_policy="evict_first").to(tl.float32)
        tl.store(out + first + i, tl.exp(values - top) * (1 / total), i < n, cache_modifier=".cs")


@triton.jit
def _backward_whole(g, y, dx, n, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    i = tl.arange(0, BLOCK)
    incoming = tl.load(g + first + i, i < n, 0.0).to(tl.float32)
    shares = tl.load(y + first + i, i < n, 0.0).to(tl.float32)
    tl.store(dx + first + i, shares * (incoming - tl.sum(incoming * shares)), i < n)


@triton.jit
def _row_dot(g, y, first, n, BLOCK: tl.constexpr):
    dot = 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        incoming = tl.load(g + first + i, i < n, 0.0).to(tl.float32)
        dot += tl.sum(incoming * tl.load(y + first + i, i < n, 0.0))
    return dot


@triton.jit
def _backward_two_passes(g, y, dx, n, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    dot = _row_dot(g, y, first, n, BLOCK)
    blocks = tl.cdiv(n, BLOCK)
    for step in range(blocks):
        i = (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)
        incoming = tl.load(g + first + i, i < n, eviction_policy="evict_first").to(tl.float32)
        shares = tl.load(y + first + i, i < n, eviction_policy="evict_first")
        tl.store(dx + first + i, shares * (incoming - dot), i < n, cache_modifier=".cs")


@triton.jit
def _backward_held(g, y, dx, dots, counts, n, BLOCK: tl.constexpr):
    peers = tl.cdiv(n, BLOCK)
    row = tl.program_id(0) // peers
    first = row.to(tl.int64) * n
    i = tl.program_id(0) % peers * BLOCK + tl.arange(0, BLOCK)
    incoming, shares = tl.load(g + first + i, i < n, 0.0), tl.load(y + first + i, i < n, 0.0)
    # The signs cancel. Without them, LLVM would hold these float32 copies through the wait.
    tl.atomic_add(dots + row, tl.sum((-incoming).to(tl.float32) * -shares), sem="relaxed")
    if all_arrive(counts + row, peers):
        dot = tl.load(dots + row)
    else:
        dot = _row_dot(g, y, first, n, BLOCK // 16)
    tl.store(dx + first + i, shares * (incoming.to(tl.float32) - dot), i < n)


def run(x: torch.Tensor, *, per_thread: int) -> torch.Tensor:
    m, n = x.shape
    out = torch.empty_like(x)
    if n <= MAX_WHOLE_ROW:
        _softmax_whole[(m,)](x, out, n, **whole_row(n, per_thread))
    else:
        block = min(1024 * per_thread, MAX_WHOLE_ROW)
        _softmax_two_passes[(m,)](x, out, n, BLOCK=block, num_warps=32)
    return out


def with_pullback(
    x: torch.Tensor, *, per_thread: int, part: int = 0, warps: int = 0, resident: int = 0
) -> Pullback:
    m, n = x.shape
    y = run(x, per_thread=per_thread)
    most = MAX_WHOLE_ROW // 2  # It holds two rows.

    def pullback(g: torch.Tensor) -> list[torch.Tensor]:
        dx = torch.empty_like(x)
        if n <= most:
            _backward_whole[(m,)](g, y, dx, n, **whole_row(n, per_thread))
        elif part:
            dots, counts = x.new_zeros(2, m, dtype=torch.int32)
            _backward_held[(m * triton.cdiv(n, part),)](
                g, y, dx, dots.view(torch.float32), counts, n, part, **sharing(warps, resident)
            )
        else:
            _backward_two_passes[(m,)](
                g, y, dx, n, BLOCK=min(1024 * per_thread, most), num_warps=32
            )
        return [dx]

    return pullback
