"""Jagged loops, `while`, loaded bounds, barriers, tunables and run-time block sizes."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as hl
from deuteron.autotuner import BooleanFragment, EnumFragment, IntegerFragment, PowerOfTwoFragment


def ints(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)


def test_jagged_rows(backend, randn):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[4, 8, 4]))
    def centre(data, offsets):
        rows = offsets.size(0) - 1
        out, tops = torch.zeros_like(data), data.new_empty([rows])
        for b in hl.tile(rows):
            starts = offsets[b]
            lengths = offsets[b.index + 1] - starts
            total, top = hl.zeros([b]), hl.full([b], float("-inf"))
            for k in hl.jagged_tile(lengths):
                values = data[starts[:, None] + k.index[None, :]]
                total += (values + 1).sum(1)
                top = torch.maximum(top, values.amax(1))
            for k in hl.jagged_tile(lengths):
                places = starts[:, None] + k.index[None, :]
                out[places] = data[places] - total[:, None]
            tops[b] = top
        return out, tops

    lengths = [3, 0, 17, 1, 9, 8]
    data = randn(sum(lengths)) - 3
    out, tops = centre(data, ints(backend, [0, *lengths]).cumsum(0))
    rows = data.split(lengths)
    assert_close(out, torch.cat([row - (row + 1).sum() for row in rows]))
    assert tops.tolist() == [max(row.tolist(), default=float("-inf")) for row in rows]


def test_jagged_loops_nest_and_take_several_parents(backend, randn):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[2, 4, 4, 2, 4, 4]))
    def sums(x, heights, widths):
        nested, dense, first = [x.new_empty([x.size(0)]) for _ in range(3)]
        for b in hl.tile(x.size(0)):
            a, d, f = hl.zeros([b]), hl.zeros([b]), hl.zeros([b])
            for i in hl.jagged_tile(heights[b]):
                for j in hl.jagged_tile(widths[b, i] + 1):
                    a += (x[b, i, j] + 1).sum(2).sum(1)
            for i in hl.tile(x.size(1)):
                for j in hl.jagged_tile(widths[b, i]):
                    d += (x[b, i, j] + 1).sum(2).sum(1)
            for j in hl.jagged_tile(heights[0]):
                f += x[b, 0, j].sum(1)
            nested[b], dense[b], first[b] = a, d, f
        return nested, dense, first

    x, heights = randn(3, 5, 7), ints(backend, [5, 0, 2])
    widths = torch.randint(0, 7, (3, 5)).to(backend.device)
    i, j = torch.arange(5, device=x.device), torch.arange(7, device=x.device)
    nested, dense, first = sums(x, heights, widths)
    inside = (i < heights[:, None])[..., None] & (j <= widths[..., None])
    assert_close(nested, ((x + 1) * inside).sum((1, 2)))
    assert_close(dense, ((x + 1) * (j < widths[..., None])).sum((1, 2)))
    assert_close(first, x[:, 0, :5].sum(1))


def collatz(n):
    steps, top = 0, n
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if n % 2 == 0:
            continue
        top = max(top, n)
        if steps > 20:
            break
    else:
        steps = -steps
    return steps, top


def test_while_on_scalars(backend):
    @deuteron.kernel
    def walk(starts):
        out = starts.new_empty([starts.size(0), 4])
        for i in hl.grid(starts.size(0)):
            out[i, 0], out[i, 1] = collatz(starts[i].item())
            k = 0
            while True:
                k += 1
                if k * k >= starts[i]:
                    break
            total, count = 0, 0
            while (count := count + 1) < 300:
                total += count % k
            out[i, 2], out[i, 3] = k, total
        return out

    starts = [1, 6, 7, 27]
    roots = [1, 3, 3, 6]
    wanted = [
        [*collatz(n), k, sum(c % k for c in range(300))] for n, k in zip(starts, roots, strict=True)
    ]
    assert walk(ints(backend, starts)).tolist() == wanted


def test_while_on_tiles_and_with_an_effect_in_its_condition(backend, randn):
    @deuteron.kernel
    def shrink(x, tickets):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            row = x[i, :]
            while row.abs().amax(0, keepdim=True) > 0.3:
                row = row * 0.5
            rounds = torch.zeros([], dtype=torch.int32, device=x.device)
            while hl.atomic_add(tickets, [i], 1) < 3:
                rounds = rounds + 1
            out[i, :] = row + rounds
        return out

    x, tickets = randn(3, 40), ints(backend, [0, 2, 5])
    halvings = (x.abs().amax(1, keepdim=True) / 0.3).log2().ceil()
    assert_close(shrink(x, tickets), x / 2**halvings + ints(backend, [[3], [1], [0]]))
    assert tickets.tolist() == [4, 4, 6]


def test_while_in_host_code(backend, randn):
    @deuteron.kernel
    def prefix_sums(x, rounds):
        a, b, gap = x.clone(), torch.empty_like(x), 1
        while gap < x.size(0):
            for t in hl.tile(x.size(0)):
                b[t] = a[t] + hl.load(a, [t.index - gap], extra_mask=t.index >= gap)
            a, b, gap = b, a, gap * 2
        done = 0
        while done < rounds:
            done += 1
            if done == 2:
                continue
            for t in hl.tile(x.size(0)):
                a[t] += done
            if done == 4:
                break
        return a, done

    x = randn(6)
    for rounds, added, done in [(0, 0, 0), (3, 4, 3), (9, 8, 4)]:
        assert_close(prefix_sums(x, rounds), (x.cumsum(0) + added, done))


def test_loop_else(backend):
    @deuteron.kernel
    def find(keys, wanted):
        out = torch.empty_like(wanted)
        for i in hl.grid(wanted.size(0)):
            place = 0
            for k in range(keys.size(0)):
                if keys[k] == wanted[i]:
                    place = k
                    break
            else:
                place = -1
            for k in hl.static_range(3):
                if k == 1:
                    break
            else:
                place = 99
            out[i] = place * 10 + k
        return out

    assert find(ints(backend, [4, 8, 8]), ints(backend, [8, 5, 4])).tolist() == [11, -9, 1]


@pytest.mark.parametrize(("begin", "end"), [(3, 1999), (5, 5), (9, 2)])
def test_a_top_level_loop_with_loaded_bounds(backend, begin, end):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[2, 8]))
    def describe(bounds):
        out, marks = bounds.new_zeros([3, 2000, 4]), bounds.new_zeros([2000])
        for i, t in hl.tile([0, bounds[0]], [3, bounds[1]]):
            zero = hl.zeros([i, t], dtype=torch.int32)
            out[i, t, 0] += zero + t.index[None, :]
            out[i, t, 1], out[i, t, 2], out[i, t, 3] = t.id, t.count, t.end - t.begin
        for k in hl.grid(bounds[0], bounds[1], 3):
            marks[k] += 1
        return out, marks

    out, marks = describe(ints(backend, [begin, end]))
    wanted = torch.zeros(2000, 4, dtype=torch.int32)
    starts = range(begin, end, 8)
    for start in starts:
        for k in range(start, min(start + 8, end)):
            wanted[k] = torch.tensor([k, start // 8, len(starts), min(8, end - start)])
    assert_close(out.cpu(), wanted.expand(3, -1, -1))
    assert marks.tolist() == [int(k in range(begin, end, 3)) for k in range(2000)]


def test_a_loop_with_loaded_bounds_is_parallel():
    @deuteron.kernel
    def clear(x, count):
        for t in hl.tile(count[0]):
            x[t] = 0

    code = clear.bind((torch.ones(8), torch.tensor([3]))).to_code("ir")
    assert "parallel %worker" in code


SPLITS = PowerOfTwoFragment(1, 16, 2)


@pytest.mark.parametrize("chosen", [{}, {"split": 4, "gain": 3, "flip": True, "shift": 0.5}])
def test_tunables_and_a_barrier(backend, randn, chosen):
    @deuteron.kernel(config=deuteron.Config(**chosen))
    def row_sums(x):
        m, n = hl.specialize(x.shape)
        split = hl.register_tunable("split", SPLITS)
        gain = hl.register_tunable("gain", IntegerFragment(1, 4, 9))
        flip = hl.register_tunable("flip", BooleanFragment())
        shift = hl.register_tunable("shift", EnumFragment(choices=(0.25, 0.5)))
        chunk = hl.next_power_of_2(hl.cdiv(n, split))
        parts, out = x.new_zeros([m, split]), x.new_empty([m])
        for i, k in hl.tile([m, n], block_size=[None, chunk]):
            parts[i, k.id] = x[i, k].sum(1)
        hl.barrier()
        for i in hl.tile(m):
            out[i] = parts[i, :].sum(1) * (-gain if flip else gain) + shift
        return out, parts

    x = randn(5, 50)
    out, parts = row_sums(x)
    assert parts.size(1) == chosen.get("split", 2)
    assert_close(out, x.sum(1) * -3 + 0.5 if chosen else x.sum(1) * 4 + 0.25)


def test_run_time_and_derived_block_sizes(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[8]))
    def sizes(x, block):
        out = x.new_zeros([4, 20])
        shared = hl.register_block_size(20)
        for t in hl.tile(20, block_size=block):
            out[0, t] = t.begin
        for t in hl.tile(20, block_size=shared):
            for u in hl.tile(t.begin, t.end, block_size=shared // 2):
                out[1, u] = u.begin
        for k in range(2):
            for t in hl.tile(20, block_size=2 << k):
                out[2 + k, t] = t.begin
        return out

    for block in (3, 16):
        wanted = [[k // b * b for k in range(20)] for b in (block, 4, 2, 4)]
        assert sizes(ints(backend, [0]), block).tolist() == wanted
