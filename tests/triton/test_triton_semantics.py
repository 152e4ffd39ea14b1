"""Where Triton's meaning is not PyTorch's, imported code has Triton's."""

import math
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice

import deuteron


@pytest.fixture
def run(backend):
    """Launches a kernel on copies of the tensors, and gives those."""

    def launch(kernel, *args, grid=(1,), **kwargs):
        args = [x.to(backend.device, copy=True) if torch.is_tensor(x) else x for x in args]
        deuteron.from_triton(kernel)[grid](*args, **kwargs)
        return [x.cpu() for x in args if torch.is_tensor(x)]

    return launch


@triton.jit
def divide(a, b, out):
    i = tl.arange(0, 8)
    x, y = tl.load(a + i), tl.load(b + i)
    tl.store(out + i, x // y)
    tl.store(out + 8 + i, x % y)
    tl.store(out + 16 + i, x // 2 + 100 * (x % 2))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_division_truncates(run, dtype):
    a = torch.tensor([-7, 7, -7, 7, 0, torch.iinfo(dtype).min, -1, 6], dtype=dtype)
    b = torch.tensor([2, -2, -2, 2, -3, 3, 5, -3], dtype=dtype)
    out = run(divide, a, b, torch.zeros(3, 8, dtype=dtype))[2]
    halves = a.div(2, rounding_mode="trunc") + 100 * a.fmod(2)
    assert_close(out, torch.stack([a.div(b, rounding_mode="trunc"), a.fmod(b), halves]))


@triton.jit
def extremes(x, out):
    i = tl.arange(0, 4)
    v = tl.load(x + i[:, None] * 4 + i[None, :])
    first = tl.load(x + i)
    tl.store(out + i, tl.max(v, 1))
    tl.store(out + 4 + i, tl.min(v, 0))
    tl.store(out + 8 + i, tl.maximum(first, 0.5))
    tl.store(out + 12 + i, tl.minimum(first, 0.5, tl.PropagateNan.ALL))
    tl.store(out + 16 + i, tl.clamp(first, -1.0, 1.0))
    tl.store(out + 20 + i, tl.argmax(tl.where(v == v, v, 0), 1))


def test_maxima_skip_nan_and_ties_go_to_the_first(run):
    nan = math.nan
    x = torch.tensor([[nan, 2, -3, 2], [nan] * 4, [5, 5, 1, 5], [-1, nan, 7, 0]])
    expected = [[2, nan, 5, 7], [-1, 2, -3, 0], [0.5, 2, 0.5, 2], [nan, 0.5, -3, 0.5]]
    expected += [[-1, 1, -1, 1], [1, 0, 0, 2]]
    assert_close(run(extremes, x, torch.zeros(6, 4))[1], torch.tensor(expected), equal_nan=True)


@triton.jit
def wrapping(x, out, stride):
    start = (tl.program_id(0) + 65536) * stride  # 2**32, in 32 bits.
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + (start + i)))
    tl.store(
        out + 4, tl.umulhi(tl.load(x).to(tl.uint64), tl.load(x + 1).to(tl.uint64)).to(tl.int64)
    )


def test_offsets_wrap_in_32_bits(run):
    x = torch.tensor([-3, -(2**40), 5, 6])
    high = (2**64 - 3) * (2**64 - 2**40) >> 64
    out = run(wrapping, x, torch.zeros(5, dtype=torch.int64), 65536)[1]
    assert out.tolist() == [*x.tolist(), high - 2**64]


@triton.jit
def flags(keep, x, out, seen):
    i = tl.arange(0, 8)
    wanted = tl.load(keep + i)
    tl.store(out + i, tl.load(x + i * 1000000, wanted & (i == 0), other=-i.to(tl.float32)))
    tl.store(seen + i, ~wanted)


def test_masked_lanes_touch_nothing_and_bools_are_bytes(run):
    keep = torch.arange(8) % 3 == 0
    *_, out, seen = run(flags, keep, torch.tensor([9.0]), torch.zeros(8), keep)
    assert out.tolist() == [9, -1, -2, -3, -4, -5, -6, -7] and seen.equal(~keep)


@triton.jit
def classify(v):
    if v < 0:
        if v < -10:
            return -2
        v = -v
    elif v == 0:
        return 0
    if v > 5:
        return 2
    return 1


@triton.jit
def walk_rows(x, out, begin, end, step):
    if tl.program_id(0) == 1:
        return
    for i in range(begin, end, step):
        tl.store(out + i, classify(tl.load(x + i)))
    for i in range(7, 3, -2):
        tl.store(out + 8 + i // 2 - 2, i)


def test_early_returns_and_steps(run):
    x = torch.tensor([-20, -7, -1, 0, 3, 9, 0, -11], dtype=torch.int32)
    blank = torch.full([10], 9, dtype=torch.int32)
    assert run(walk_rows, x, blank, 0, 8, 1, grid=(2,))[1].tolist() == [
        -2,
        2,
        1,
        0,
        1,
        2,
        0,
        -2,
        5,
        7,
    ]
    assert run(walk_rows, x, blank, 1, 8, 3)[1].tolist() == [9, 2, 9, 9, 1, 9, 9, -2, 5, 7]
    assert run(walk_rows, x, blank, 5, 2, 2)[1].tolist() == [9] * 8 + [5, 7]


@triton.jit
def advance(x, steps, out, rounds):
    i = tl.arange(0, 4)
    evenly, unevenly, apart = x + i, x + i, x + i
    total = tl.zeros([4], tl.float32)
    for k in range(rounds):
        for _ in range(2):
            total += tl.load(evenly)
            evenly += 4
        total += 10 * tl.load(unevenly) + 100 * tl.load(apart)
        unevenly += 4 * tl.load(steps + k)
        apart += i * k
    tl.store(out + i, total + 1000 * (tl.load(evenly) + tl.load(unevenly)))


@pytest.mark.parametrize("rounds", [0, 3])
def test_pointers_advance_through_loops(run, rounds):
    x, steps, i = torch.arange(32.0), torch.tensor([2, 0, 3]), torch.arange(4)
    expected = 1000 * (x[i + 8 * rounds] + x[i + 4 * steps[:rounds].sum()])
    for k in range(rounds):
        expected += x[i + 8 * k] + x[i + 8 * k + 4]
        expected += 10 * x[i + 4 * steps[:k].sum()] + 100 * x[i + i * sum(range(k))]
    assert_close(run(advance, x, steps, torch.zeros(4), rounds)[2], expected)


@triton.jit
def sum_under_lock(x, total, lock):
    i = tl.arange(0, 64)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + tl.load(x + 64 * tl.program_id(0) + i))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_spin_lock(run):
    x = torch.arange(40 * 64.0).view(40, 64)
    lock = torch.zeros(1, dtype=torch.int32)
    assert_close(run(sum_under_lock, x, torch.zeros(64), lock, grid=(40,))[1], x.sum(0))


@triton.jit
def wait(flag, data, out, VOLATILE: tl.constexpr, CACHE: tl.constexpr):
    while tl.load(flag, volatile=VOLATILE, cache_modifier=CACHE) == 0:
        tl.store(out, 1.0)  # Triton drops a loop that has no effect.
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(data + i, i < 3, 7, volatile=True))


@pytest.mark.parametrize("backend", ["cpu", "emulator"], indirect=True)
@pytest.mark.parametrize("style", [(True, ""), (False, ".cv")])
def test_a_volatile_load_sees_what_others_write(backend, style):
    flag, data, out = torch.ones(1, dtype=torch.int32), torch.zeros(4), torch.zeros(4)
    launch = deuteron.from_triton(wait)[(1,)]
    launch(flag, data, out, *style)  # It is compiled before the time runs.
    flag.zero_()
    writer = threading.Timer(0.05, lambda: (data.numpy().fill(5), flag.numpy().fill(1)))
    writer.start()
    launch(flag, data, out, *style)
    assert out.tolist() == [5, 5, 5, 7]


@triton.jit
def atomics(x, floats, words):
    v = tl.load(x + tl.program_id(0) * 4 + tl.arange(0, 4))
    same = tl.zeros([4], tl.int32)
    tl.atomic_max(floats + same, v)
    tl.atomic_min(floats + 1 + same, v)
    tl.atomic_max(words + same, v.to(tl.int32).to(tl.uint32))
    tl.atomic_xor(words + 1 + same, tl.abs(v).to(tl.uint32))


def test_atomics_on_floats_and_unsigned_words(run):
    x = torch.tensor([-1.0, -8, -2, -4, -16, -32, -3, -64])
    words = torch.zeros(2, dtype=torch.uint32)
    _, floats, words = run(atomics, x, torch.tensor([-math.inf, math.inf]), words, grid=(2,))
    assert floats.tolist() == [-1, -64] and words.tolist() == [2**32 - 1, 124]


@triton.jit
def follow_pointers(a, b, table, out, raw):
    i = tl.arange(0, 4)
    pid = tl.program_id(0)
    either = a if pid == 0 else b
    listed = tl.load(table + pid).to(tl.pointer_type(tl.float32))
    tl.store(out + 4 * pid + i, tl.load(either + i) + 10 * tl.load(listed + i))
    tl.store(raw.to(tl.pointer_type(tl.int16)) + 4 * pid + i, i.to(tl.int16))


def test_pointers_may_lead_anywhere(randn):
    a, b, out = randn(4), randn(4), randn(2, 4)
    table = torch.tensor([b.data_ptr(), a.data_ptr()], device=a.device)
    raw = table.new_zeros(2)
    deuteron.from_triton(follow_pointers)[(2,)](a, b, table, out, raw)
    assert_close(out, torch.stack([a + 10 * b, b + 10 * a]))
    assert raw.view(torch.int16).tolist() == [0, 1, 2, 3] * 2


@triton.jit
def rearrange(x, out):
    i = tl.arange(0, 16)
    v = tl.load(x + i)
    tl.store(out + i, tl.sort(v))
    tl.store(out + 16 + i, tl.flip(v, 0))
    tl.store(out + 32 + i, v.reshape(2, 4, 2).permute(2, 0, 1).reshape(16))
    tl.store(out + 48 + i, tl.cumprod(v, 0))
    tl.store(out + 64 + i, tl.softmax(v))
    tl.store(out + 80 + i, tl.interleave(*v.reshape(2, 8).T.split()))


def test_tritons_own_library(run):
    x = torch.randn(16, generator=torch.Generator().manual_seed(0))
    rows = x.sort()[0], x.flip(0), x.view(2, 4, 2).permute(2, 0, 1), x.cumprod(0), x.softmax(0)
    expected = torch.stack([row.flatten() for row in (*rows, x.view(2, 8).T)])
    assert_close(run(rearrange, x, torch.zeros(6, 16))[1], expected)


@triton.jit
def look_up(table, codes):
    i = tl.arange(0, 256)
    tl.store(table + i, tl.gather(tl.load(table + i), tl.load(codes + i), 0))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_narrow_indices_of_a_gather_have_no_sign(run):
    table, codes = torch.arange(256.0), torch.arange(256).flip(0).to(torch.uint8)
    assert run(look_up, table, codes)[0].equal(table.flip(0))


@triton.jit
def philox(out):
    zero = tl.zeros([1], tl.uint32)
    words = tl.philox(0, zero, zero, zero, zero)
    for i in tl.static_range(4):
        tl.store(out + i + tl.arange(0, 1), words[i])


def test_random_numbers_are_philox(run):
    (out,) = run(philox, torch.zeros(4, dtype=torch.uint32))
    assert out.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@triton.jit
def library(x, out):
    i = tl.arange(0, 8)
    v = tl.load(x + i)
    n = (v * 4).to(tl.int32)
    rows = (
        libdevice.round(v),
        libdevice.rint(v),
        libdevice.cbrt(v) + libdevice.log10(v * v + 1) + libdevice.exp10(v),
        libdevice.hypot(v, v + 1) + libdevice.copysign(v * 0 + 2, v) + libdevice.pow(v, 3),
        libdevice.atan2(v, 1 - v) + libdevice.expm1(v) + libdevice.erf(v) + libdevice.rcp_rn(v + 9),
        libdevice.isnan(v / v) + 2 * libdevice.isinf(1 / v) + 4 * libdevice.signbit(v),
        libdevice.popc(n) + 100 * libdevice.clz(n) + 10000 * libdevice.ffs(n),
    )
    for row in tl.static_range(7):
        tl.store(out + 8 * row + i, rows[row])


def test_libdevice(run):
    x = torch.tensor([0.5, -0.5, 2.5, -1.5, 0, 0.25, -2, 1.75])
    words = [int(n) % 2**32 for n in x * 4]
    bits = [
        w.bit_count() + 100 * (32 - w.bit_length()) + 10000 * (w & -w).bit_length() for w in words
    ]
    expected = (
        torch.tensor([1, -1, 3, -2, 0, 0, -2, 2]),
        x.round(),
        x.sign() * x.abs() ** (1 / 3) + (x * x + 1).log10() + 10**x,
        x.hypot(x + 1) + torch.copysign(x * 0 + 2, x) + x**3,
        x.atan2(1 - x) + x.expm1() + x.erf() + 1 / (x + 9),
        3 * (x == 0) + 4 * (x < 0),
        torch.tensor(bits),
    )
    assert_close(run(library, x, torch.zeros(7, 8))[1], torch.stack(expected))


@triton.jit
def multiply(a, b, out, B: tl.constexpr, M: tl.constexpr, N: tl.constexpr, SUM: tl.constexpr):
    batch, m, n, k = tl.arange(0, B), tl.arange(0, M), tl.arange(0, N), tl.arange(0, 32)
    left = tl.load(a + (batch[:, None, None] * M + m[None, :, None]) * 32 + k[None, None, :])
    right = tl.load(b + (batch[:, None, None] * 32 + k[None, :, None]) * N + n[None, None, :])
    place = out + (batch[:, None, None] * M + m[None, :, None]) * N + n[None, None, :]
    tl.store(place, tl.dot(left, right, input_precision="ieee", out_dtype=SUM))


@pytest.mark.parametrize(
    ("shape", "dtypes", "total"),
    [
        ((2, 16, 16), (torch.float32, torch.float32), tl.float32),
        ((1, 1, 16), (torch.float16, torch.float16), tl.float16),
        ((1, 16, 1), (torch.bfloat16, torch.bfloat16), tl.float32),
        ((1, 32, 32), (torch.float8_e4m3fn, torch.float8_e5m2), tl.float32),
        ((1, 16, 32), (torch.int8, torch.int8), tl.int32),
    ],
)
def test_dots(run, shape, dtypes, total):
    torch.manual_seed(0)
    batch, m, n = shape
    a, b = (
        torch.randint(-3, 4, (batch, m, 32)).float(),
        torch.randint(-3, 4, (batch, 32, n)).float(),
    )
    out = run(multiply, a.to(dtypes[0]), b.to(dtypes[1]), torch.zeros(shape), *shape, total)[2]
    assert out.equal(a @ b)


@triton.jit
def _larger_in_size(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def largest_in_size(x, out):
    tl.store(out, tl.reduce(tl.load(x + tl.arange(0, 4)), 0, _larger_in_size))


def test_a_combiner_may_branch(run):
    x = torch.tensor([1, -5, 4, 2], dtype=torch.float16)
    assert run(largest_in_size, x, torch.zeros(1))[1].item() == -5


@triton.jit
def checked_gather(x, places, out):
    i = tl.arange(0, 4)
    place = tl.load(places + i)
    tl.device_assert(place < 4, "a place is too large")
    tl.store(out + i, tl.load(x + place))


def test_a_failed_assertion_raises_and_stops_the_accesses(run):
    x, out = torch.arange(4.0), torch.zeros(4)
    assert run(checked_gather, x, torch.tensor([3, 2, 1, 0]), out, debug=True)[2].equal(x.flip(0))
    with pytest.raises(AssertionError, match="a place is too large") as caught:
        run(checked_gather, x, torch.tensor([0, 2**40, 0, 0]), out, debug=True)
    assert "tl.device_assert" in caught.value.source


@triton.jit
def follow_links(links, n):
    i = 0
    while i != -1:
        tl.device_assert(i < n, "a link is bad")
        i = tl.load(links + i)


def test_a_failed_assertion_ends_a_while_loop(run):
    with pytest.raises(AssertionError, match="a link is bad"):
        run(follow_links, torch.tensor([1, 9, -1]).int(), 3, debug=True)


@pytest.mark.parametrize("backend", ["interpreter", "emulator"], indirect=True)
def test_a_stray_access_is_found(run):
    with pytest.raises(deuteron.Error, match="out-of-bounds"):
        run(checked_gather, torch.arange(4.0), torch.tensor([0, 2**40, 0, 0]), torch.zeros(4))
