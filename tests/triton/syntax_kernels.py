"""Kernels that between them have every op that the importer knows.

Running this file rewrites the fixtures for the installed release of Triton.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.language.extra import libdevice

from deuteron._triton import adapter
from deuteron._triton.protocol import Argument

FIXTURES = Path(__file__).parent / "fixtures"


@triton.jit
def arithmetic(x, out):
    i = tl.arange(0, 16)
    a = tl.load(x + i, i < 14, -1.5, cache_modifier=".ca", eviction_policy="evict_last")
    n = (a * 9).to(tl.int32)
    u = n.to(tl.uint32)
    rows = (
        tl.maximum(a, float("-inf")) + tl.minimum(a, 0.1, tl.PropagateNan.ALL) - a % 0.75,
        tl.exp(a) + tl.exp2(a) + tl.sin(a) * tl.cos(a) + tl.erf(a) + tl.floor(a) + tl.ceil(a),
        tl.log(tl.abs(a)) + tl.log2(a * a) + tl.sqrt(a * a) + tl.rsqrt(a * a) + tl.fma(a, a, a),
        tl.sqrt_rn(a * a) + tl.div_rn(a, 3.0) + tl.clamp(a, -0.5, 0.5) + libdevice.tanh(a),
        n // 4 + n % 4 + (n >> 1) + (n << 2) + (n & 5) + (n | 2) + (n ^ 3) + tl.abs(n),
        (u // 7 % 5 + (u >> 28) + tl.umulhi(u, 16) + tl.minimum(u, 3) + tl.maximum(u, 1) % 2),
        a.to(tl.float8e4nv).to(tl.float32) + a.to(tl.bfloat16, "rtz").to(tl.float32),
        a.to(tl.int32, bitcast=True) >> 23,
        tl.where((a != a) | (u > 5), n.to(tl.int64), (n >= 0).to(tl.int8)),
    )
    for row in tl.static_range(9):
        tl.store(out + 16 * row + i, rows[row])


@triton.jit
def _combine(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def tiles(x, out):
    i = tl.arange(0, 16)
    a = tl.load(x + i[:, None] * 16 + i[None, :])
    row = tl.sum(tl.dot(a, a.T, input_precision="ieee"), 1)
    even, odd = a.reshape(16, 8, 2).split()
    tl.store(out + i, row)
    tl.store(out + 16 + i, tl.argmax(a, 0))
    tl.store(out + 32 + i, tl.associative_scan((row * 0 + 0.5, row), 0, _combine)[1])
    tl.store(out + 48 + i, tl.cumsum(tl.max(a, 1), 0, reverse=True))
    tl.store(out + 64 + i, tl.join(tl.sum(odd, 0), tl.sum(even, 0)).reshape(16))
    tl.store(out + 80 + i, tl.gather(row, 15 - i, 0))
    tl.store(out + 96 + i, tl.histogram(i // 3, 16))
    tl.store(out + 112, tl.sum(tl.cat(row, row, can_reorder=True)))
    tl.store(out + 113, tl.load(x + tl.arange(0, 1)).item())


@triton.jit
def _clipped(value):
    if value < 0:
        return 0.0
    return value


@triton.jit
def control(x, out):
    pid = tl.program_id(0)
    if pid == tl.num_programs(0) - 1:
        return
    tl.assume(pid >= 0)
    total = 0.0
    at = x + tl.arange(0, 4)
    for step in tl.range(3, -1, -1, num_stages=2):
        total += _clipped(tl.sum(tl.load(at))) * step
        at += 4
    count = 0
    while count * count < 10 + pid:
        count += 1
    if pid % 2 == 0:
        place = out + 2 * pid
    else:
        place = out + 2 * pid + 1
        total = -total
    tl.debug_barrier()
    tl.store(place, total + count)


@triton.jit
def memory(x, out):
    i = tl.arange(0, 16)
    source = tl.make_tensor_descriptor(x, [12, 16], [16, 1], [8, 16])
    target = tl.make_tensor_descriptor(out, [6, 16], [16, 1], [8, 16])
    target.store([0, 0], source.load([8, 0]))
    target.atomic_add([2, 0], source.load([0, 0]))
    tl.atomic_add(out + 96 + i // 2, tl.load(x + i), i < 15, sem="relaxed")
    tl.atomic_max(out + 104, tl.load(x))
    tl.atomic_xchg(out + 105, 2.0)
    tl.atomic_cas(out.to(tl.pointer_type(tl.int32)) + 106, 0, 0x3F800000)
    far = (x.to(tl.int64) + 8).to(tl.pointer_type(tl.float32))
    tl.store(out + 107, tl.load(far))


@triton.jit
def debugging(x, out):
    a = tl.load(x + tl.arange(0, 2))
    tl.device_assert(a == a, 'a "NaN"\n')
    tl.device_print("two values", a, hex=False)
    tl.store(out + tl.arange(0, 2), a)


@triton.jit
def assembly(x, out):
    a = tl.load(x + tl.arange(0, 16))
    b = tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
    tl.store(out + tl.arange(0, 16), b)


KERNELS = (arithmetic, tiles, control, memory, debugging, assembly)


def write_fixtures():
    folder = FIXTURES / ".".join(triton.__version__.split(".")[:2])
    folder.mkdir(parents=True, exist_ok=True)
    for kernel in KERNELS:
        text, _ = adapter.lower(kernel, [Argument("pointer", "f32")] * 2, kernel is debugging)
        (folder / f"{kernel.__name__}.ttir").write_text(re.sub(r'"/[^"]*/', '"', text))


if __name__ == "__main__":
    write_fixtures()
