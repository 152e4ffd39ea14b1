"""Atomics between real threads, long scans and sorts, bits, printing and limits on the CPU."""

import inspect
import time

import pytest
import torch

import deuteron
import deuteron.language as dl

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
on_both = pytest.mark.parametrize("backend", ["interpreter", "cpu"], indirect=True)
pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def _many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


@on_cpu
@pytest.mark.usefixtures("_many_threads")
def test_no_update_is_lost_between_threads():
    @deuteron.kernel
    def count(ids, floats, halves, bytes_, tickets, next_ticket):
        for t in dl.tile(ids.size(0)):
            dl.atomic_add(floats, [ids[t]], 1.0)
            dl.atomic_add(halves, [ids[t]], 1 - 2 * (t.index // 3 % 2))
            dl.atomic_add(bytes_, [ids[t]], 1)
            tickets[t] = dl.atomic_add(next_ticket, [ids[t] * 0], 1)

    n = 6 * 100_001
    floats, halves = torch.zeros(3), torch.zeros(3, dtype=torch.float16)
    bytes_, tickets = torch.zeros(3, dtype=torch.uint8), torch.zeros(n, dtype=torch.int64)
    count(torch.arange(n) % 3, floats, halves, bytes_, tickets, torch.zeros(1, dtype=torch.int64))
    assert floats.tolist() == [n // 3] * 3
    assert halves.tolist() == [0] * 3
    assert bytes_.tolist() == [n // 3 % 256] * 3
    assert torch.equal(tickets.sort()[0], torch.arange(n))


@on_cpu
@pytest.mark.usefixtures("_many_threads")
def test_a_lock_guards_plain_stores():
    @deuteron.kernel
    def column_sums(x, lock, total):
        for i in dl.grid(x.size(0)):
            while dl.atomic_cas(lock, [0], 0, 1, sem="acquire") != 0:
                pass
            total[:] = total[:] + x[i, :]
            dl.atomic_xchg(lock, [0], 0, sem="release")

    x, total = torch.randint(9, (50_000, 70)), torch.zeros(70, dtype=torch.int64)
    column_sums(x, torch.zeros(1, dtype=torch.int32), total)
    assert torch.equal(total, x.sum(0))


@on_cpu
def test_long_scans_stay_accurate_and_long_sorts_quick():
    @deuteron.kernel
    def scan_and_sort(x, sums, ordered):
        for t in dl.tile(x.size(0)):
            sums[t, :] = torch.cumsum(x[t, :], 1)
            ordered[t, :] = torch.sort(x[t, :], dim=1)[0]

    x = torch.rand(2, 500_000, generator=torch.Generator().manual_seed(0))
    sums, ordered = torch.empty_like(x), torch.empty_like(x)
    began = time.process_time()
    scan_and_sort(x, sums, ordered)
    assert time.process_time() - began < 5  # Comparing all pairs would take minutes.
    torch.testing.assert_close(sums.double(), x.double().cumsum(1), rtol=1e-5, atol=0)
    assert torch.equal(ordered, x.sort(1)[0])


@on_both
@pytest.mark.parametrize(
    ("whole", "real", "nan"),
    [
        (torch.int32, torch.float32, 0x7F800001),
        (torch.int16, torch.float16, 0x7C01),
        (torch.int8, torch.float8_e5m2, 0x7C),
    ],
)
def test_nan_payloads_pass_unchanged(whole, real, nan):
    @deuteron.kernel
    def shuffle(packed, out, real: dl.constexpr):
        for t in dl.tile(packed.size(0)):
            x, first = packed[t].view(real), packed[0].view(real)
            out[t] = torch.where(t.index % 2 == 0, x, first).view(packed.dtype)

    lane = torch.arange(70)
    packed = torch.where(lane < 35, nan + lane % 3, -1 - lane).to(whole)
    out = torch.zeros_like(packed)
    shuffle(packed, out, real)
    assert torch.equal(out, torch.where(lane % 2 == 0, packed, packed[0]))


@on_both
def test_printing_gives_a_line_for_each_valid_lane(capfd):
    @deuteron.kernel
    def show(x):
        for t in dl.tile(x.size(0), block_size=2):
            dl.device_print('5% "é" \\', t.index, x[t], x[t] > 0)

    show(torch.tensor([1 / 3, -float("nan"), 1e10]))
    lines = ["0 0.333333 True", "1 nan False", "2 1e+10 True"]
    assert capfd.readouterr().out.splitlines() == [f'5% "é" \\ {line}' for line in lines]


@on_both
def test_assembly_needs_a_gpu():
    @deuteron.kernel
    def copy(x):
        for t in dl.tile(x.size(0)):
            x[t] = dl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x[t]], x.dtype, True, 1)

    with pytest.raises(deuteron.Error, match=r"(?s)needs a GPU.*inline_asm_elementwise.*help: "):
        copy(torch.zeros(4, dtype=torch.int32))


@on_both
def test_tiles_of_many_gigabytes_are_refused_at_once():
    @deuteron.kernel(config=deuteron.Config(block_sizes=[2**15, 2**15]))
    def scan(x, out):
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j].cumsum(1)

    began = time.process_time()
    with pytest.raises(deuteron.Error, match=r"(?s)too large.*cumsum.*help: "):
        scan(torch.ones(5, 5), torch.ones(5, 5))
    assert time.process_time() - began < 1


@on_cpu
def test_generated_code_has_the_users_names_and_lines():
    def ranks(scores, tally):
        for row in dl.tile(scores.size(0)):
            running = torch.cumsum(scores[row, :], 1)
            dl.atomic_add(tally, [row, slice(None)], running)

    code = deuteron.kernel(ranks).bind((torch.ones(9, 20), torch.ones(9, 20))).to_code("cpp")
    lines, first = inspect.getsourcelines(ranks)
    assert all(f"// {first + i}: {lines[i].strip()}" in code for i in (1, 2, 3))
    assert all(f" {name}_0 " in code for name in ("scores", "tally", "running", "row"))
