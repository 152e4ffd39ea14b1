"""The field reports stand for twelve kinds of fault. These are other places where each could hide.

A test's name starts with its kind.
"""

import dataclasses
import math
import runpy
import types

import pytest
import torch

import deuteron
import deuteron.language as dl

NAN, INF = math.nan, math.inf
SETTINGS = types.SimpleNamespace(gain=2.0)
WEIGHTS = [1.0, 2.0]
ACTIVATION = torch.relu


@pytest.fixture
def whole(backend):
    """Small whole numbers, whose sums are exact in any order."""
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randint(-8, 9, shape).to(backend.device, dtype)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def add(a, b):
    return a + b


@pytest.mark.parametrize("static_shapes", [True, False])
def test_padding_stays_out_of_scans_sorts_and_positions(whole, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def rows(x):
        tails, ordered = torch.empty_like(x), torch.empty_like(x)
        best = x.new_empty([x.size(0), 2])
        facts = x.new_empty([4, x.size(0)])
        for r in dl.tile(x.size(0)):
            v = x[r, :]
            tails[r, :] = dl.cumsum(v + 1, 1, reverse=True)
            ordered[r, :] = torch.sort(v + 1, dim=1).values
            best[r, :] = torch.topk(-v - 1, 2, dim=1).values
            facts[0, r] = (v + 1).argmin(1)
            facts[1, r] = dl.reduce(add, v + 1, dim=1)
            facts[2, r] = torch.where(v > 15, 2.0, 1.0).prod(1)
            facts[3, r] = (v > 0).all(1)
        return tails, ordered, best, facts

    for width in (5, 19):
        x = whole(7, width) + 10
        facts = [x.argmin(1), (x + 1).sum(1), torch.where(x > 15, 2.0, 1.0).prod(1), (x > 0).all(1)]
        tails = (x + 1).flip(1).cumsum(1).flip(1)
        want = tails, (x + 1).sort(1).values, (-x - 1).topk(2).values, torch.stack(facts)
        assert_same(rows(x), want)


def test_padding_that_holds_nan_stays_out_of_products(whole):
    @deuteron.kernel(dot_precision="ieee")
    def gram(x):
        out = x.new_empty([x.size(0), x.size(0)])
        for i, j in dl.tile(out.shape, block_size=[16, 16]):
            acc = dl.zeros([i, j])
            for k in dl.tile(x.size(1), block_size=16):
                ones = x[i, k] / x[i, k]
                acc = dl.dot(ones, (x[j, k] * x[j, k] / x[j, k]).T, acc=acc)
            out[i, j] = acc
        return out

    x = whole(19, 21) + 9
    torch.testing.assert_close(gram(x), torch.ones_like(x) @ x.T)


def test_padding_stays_out_of_pieces_and_jagged_rows(whole):
    @deuteron.kernel
    def pieces(x, lengths):
        out = x.new_empty([4, x.size(0)])
        for r in dl.tile(x.size(0)):
            v = x[r, :] + 1
            out[0, r] = torch.cat([v, v[:, :3]], dim=1).sum(1)
            out[1, r] = torch.chunk(v, 2, dim=1)[1].amin(1)
            out[2, r] = (dl.zeros([r, 50]) + 1).sum(1)
            lowest = dl.full([r], INF)
            for c in dl.jagged_tile(lengths[r]):
                lowest = torch.minimum(lowest, (x[r, c] + 1).amin(1))
            out[3, r] = lowest
        return out

    x = whole(5, 11) + 10
    lengths = torch.tensor([11, 0, 1, 7, 3], device=x.device)
    v = x + 1
    outside = torch.arange(11, device=x.device) >= lengths[:, None]
    want = [v.sum(1) + v[:, :3].sum(1), v[:, 6:].amin(1), v[:, 0] * 0 + 50]
    assert_same(pieces(x, lengths), torch.stack([*want, v.masked_fill(outside, INF).amin(1)]))


@pytest.mark.parametrize("static_shapes", [True, False])
def test_layout_of_targets_indices_and_operands(whole, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def scatter(x, keys, sums, products):
        for r in dl.tile(x.size(0)):
            dl.atomic_add(sums, [keys[r], slice(None)], x[r, :])
            products[r, :] = dl.dot(x[r, :].half(), x[:8, :].half().T)

    def views(*shape):
        rows, columns = shape
        pool = whole(100, 100)
        return pool[:columns, :rows].T, pool[1 : 2 * rows : 2, 3 : 3 + columns]

    keys = (whole(38, dtype=torch.int64) % 4)[::2]
    for x, sums, products in zip(views(19, 24), views(4, 24)[::-1], views(19, 8), strict=True):
        want = sums.index_add(0, keys, x)
        scatter(x, keys, sums, products)
        assert_same((sums, products), (want, x @ x[:8].T))


def test_layout_alignment_is_not_taken_from_the_first_call(whole):
    @deuteron.kernel(static_shapes=False)
    def double(x, out):
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j] * 2

    pool = whole(4000, dtype=torch.float16)
    for offset, pitch, width in [(0, 64, 64), (1, 64, 64), (0, 65, 64), (0, 64, 63), (8, 72, 32)]:
        got, want = torch.zeros_like(pool), torch.zeros_like(pool)
        x, out, place = (t.as_strided((32, width), (pitch, 1), offset) for t in (pool, got, want))
        double(x, out)
        place.copy_(x * 2)
        assert_same(got, want)


def test_layout_in_host_code(whole):
    @deuteron.kernel(static_shapes=False)
    def flat(x):
        line = x.reshape(-1)
        out = torch.empty_like(line)
        for t in dl.tile(line.size(0)):
            out[t] = line[t] + t.index
        return out, x.sum(0), x.contiguous(), x.to(torch.float64)

    pool = whole(12, 12)
    for x in (pool[:6, :4].contiguous(), pool[:4, :6].T, pool[::2, ::3], pool[0, :4].expand(6, 4)):
        line = x.reshape(-1) + torch.arange(24, device=x.device)
        assert_same(flat(x), (line, x.sum(0), x, x.double()))


@pytest.mark.parametrize("static_shapes", [True, False])
def test_sizes_of_0_and_1_in_scans_products_and_host_sums(whole, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes, dot_precision="ieee")
    def many(a, b):
        product = a.new_full([a.size(0), b.size(1)], -5.0)
        running = torch.empty_like(a)
        total = a.new_zeros([1])
        for r in dl.tile(a.size(0)):
            acc = dl.zeros([r, 3])
            for k in dl.tile(a.size(1)):
                acc = torch.addmm(acc, a[r, k], b[k, :3])
            product[r, :3] = acc
            running[r, :] = a[r, :].cumsum(1)
            dl.atomic_add(total, [0], (a[r, :] + 1).sum())
        return product, running, total, running.sum(0)

    for rows, inner in [(1, 1), (0, 4), (4, 0), (5, 6)]:
        a, b = whole(rows, inner), whole(inner, 3)
        assert_same(many(a, b), (a @ b, a.cumsum(1), (a + 1).sum()[None], a.cumsum(1).sum(0)))


def test_sizes_of_1_broadcast_only_when_they_are_1(whole):
    @deuteron.kernel(static_shapes=False)
    def shifted(x, shift):
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j] + shift[i, j]
        return out

    x = whole(6, 9)
    for shape in [(1, 9), (6, 9), (6, 1), (1, 1)]:
        shift = whole(*shape)
        assert_same(shifted(x, shift), x + shift)


def weighted(v):
    return ACTIVATION(v) * SETTINGS.gain * WEIGHTS[-1]


def test_stale_attributes_items_and_functions_of_a_called_function(whole, monkeypatch):
    @deuteron.kernel
    def apply(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = weighted(x[t])
        return out

    x = whole(20)
    monkeypatch.setitem(globals(), "WEIGHTS", [1.0, 2.0])
    for change in (
        lambda: None,
        lambda: monkeypatch.setattr(SETTINGS, "gain", -3.0),
        lambda: WEIGHTS.append(5.0),
        lambda: monkeypatch.setitem(globals(), "ACTIVATION", torch.abs),
    ):
        change()
        assert_same(apply(x), weighted(x))


def test_stale_closures_defaults_and_fields(whole):
    @dataclasses.dataclass
    class Options:
        shift: torch.Tensor
        mode: str

    @deuteron.kernel
    def apply(x, function, options):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            shift = options.shift[t]
            out[t] = function(x[t]) * outer + (shift if options.mode == "add" else -shift)
        return out

    def scaling(gain, offset):
        return lambda v, offset=offset: v * gain + offset

    x, options = whole(20), Options(whole(20), "add")
    for outer, gain, offset, mode in [
        (1.0, 2.0, 0.0, "add"),
        (3.0, 5.0, 0.0, "add"),
        (3.0, 5.0, 7.0, "sub"),
    ]:
        options.shift, options.mode = whole(20), mode
        want = (x * gain + offset) * outer + options.shift * (1 if mode == "add" else -1)
        assert_same(apply(x, scaling(gain, offset), options), want)


def test_stale_values_that_compare_equal(whole):
    @deuteron.kernel
    def scale(x, factor: dl.constexpr):
        out = torch.empty(x.shape, device=x.device)
        for t in dl.tile(x.size(0)):
            out[t] = 1 / (x[t] * factor + x[t] * factor)
        return out

    x = whole(9, dtype=torch.int8).abs() + 100
    for factor in (0.0, -0.0, 1, 1.0):
        torch.testing.assert_close(scale(x, factor), 1 / (x * factor + x * factor))


def test_stale_sizes_and_items_under_run_time_shapes(whole):
    @deuteron.kernel(static_shapes=False)
    def head_mean(x, count):
        n = count.item()
        out = x.new_empty([n])
        halve = x.size(1) % 2 == 0
        for r in dl.tile(n):
            total = x[r, :].mean(1) * dl.full([r, x.size(1)], 1.0).sum(1)
            out[r] = total / 2 if halve else total
        return out

    for width, n in [(6, 3), (7, 5), (10, 2), (6, 4)]:
        x = whole(8, width)
        got = head_mean(x, torch.tensor(n, device=x.device))
        torch.testing.assert_close(got, x[:n].sum(1) / (2 - width % 2))


def test_aliasing_through_atomics_lists_and_loops(whole):
    @deuteron.kernel
    def bump(reader, writers):
        seen = torch.empty_like(reader)
        for t in dl.tile(reader.size(0)):
            total = reader[t]
            for _ in range(3):
                dl.atomic_add(writers[0], [t], 1.0)
                total = total + reader[t]
            writers[1][t] = 0.0
            seen[t] = total + reader[t]
        return seen

    start = whole(40)
    assert_same(bump(start.clone(), [start.clone(), start.clone()]), start * 5)
    shared = start.clone()
    assert_same(bump(shared, [shared[:], start.clone()]), start * 5 + 9)
    shared = start.clone()
    assert_same(bump(shared, [start.clone(), shared[:]]), start * 4)


def test_aliasing_of_host_results_follows_pytorch(whole):
    def clear(x):
        same, copy, maybe = x.to(torch.float32), x.clone(), x.contiguous()
        before = x.sum()
        for t in dl.tile(x.size(0)):
            same[t, 0] = 1.0
            maybe[t, 1] = 2.0
            copy[t, 2] = 3.0
        return before, x.sum()

    kernel = deuteron.kernel(clear)
    for x in (whole(5, 3), whole(3, 5).T, whole(5, 3, dtype=torch.float64)):
        want = x.clone()
        before = want.sum()
        want.to(torch.float32)[:, 0] = 1.0
        want.contiguous()[:, 1] = 2.0
        assert_same(kernel(x), (before, want.sum()))
        assert_same(x, want)


def test_aliasing_in_place_scan_and_swap(whole):
    @deuteron.kernel(static_shapes=False)
    def in_place(a, b):
        for r in dl.tile(a.size(0)):
            a[r, :], b[r, :] = b[r, :].cumsum(1), a[r, :] - a[r, :].sum(1, keepdim=True)

    pool = whole(9, 2, 300)
    a, b = pool.clone().unbind(1)
    in_place(a, b)
    assert_same((a, b), (pool[:, 1].cumsum(1), pool[:, 0] - pool[:, 0].sum(1, keepdim=True)))


@pytest.mark.parametrize("static_shapes", [True, False])
def test_overflow_in_gathers_scatters_and_host_views(backend, whole, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def move(x, rows):
        last = x[-1]
        out = x.new_empty(x.shape)
        for t in dl.tile(rows.size(0)):
            out[t, :] = x[rows[t], :] + last[None, :]
        dl.barrier()
        for t in dl.tile(rows.size(0)):
            x[rows[t], 0] = t.index
        return out

    rows = torch.arange(9, -1, -1, dtype=torch.int32, device=backend.device)
    for pitch in (40, 2**31 // 9 + 1001):
        pool = torch.empty(9 * pitch + 24, dtype=torch.int8, device=backend.device)
        start = whole(10, 24, dtype=torch.int8)
        x = pool.as_strided((10, 24), (pitch, 1)).copy_(start)
        assert_same(move(x, rows), start.flip(0) + start[-1])
        assert_same(x[:, 0], rows.to(torch.int8))


def test_overflow_of_scalars_bounds_and_counts(backend):
    @deuteron.kernel
    def far(out, big, edge):
        for t in dl.tile(4):
            out[0, t] = t.index.to(torch.int64) + big
            out[1, t] = dl.full([t, 8], 2**30, dtype=torch.int32).sum(1)
            count = dl.zeros([t], dtype=torch.int64)
            for k in dl.tile(edge - 20, edge, block_size=16):
                count = count + (k.index > 0).sum()
            out[2, t] = count

    out = torch.zeros(3, 4, dtype=torch.int64, device=backend.device)
    for big, edge in [(5, 100), (2**40, 100), (-(2**35), 2**31 - 1), (5, 2**33)]:
        far(out, big, edge)
        assert out.tolist() == [[big + i for i in range(4)], [2**33] * 4, [20] * 4]


def test_negative_scalars_shifts_and_casts(backend):
    @deuteron.kernel
    def signs(a, n):
        out = a.new_empty([8, a.size(0)])
        on_host = n // 4 * 100 + n % 4
        for t in dl.tile(a.size(0)):
            v = a[t]
            out[0, t] = on_host
            out[1, t] = (t.begin * 0 + n) // 4 * 100 + (t.begin * 0 + n) % -4
            out[2, t] = (t.index - 11) // 8 * 100 + (t.index - 11) % 8
            out[3, t] = v >> 1
            out[4, t] = torch.div(v, 4, rounding_mode="trunc")
            out[5, t] = torch.fmod(v, -4)
            out[6, t] = (v * 0.75).to(torch.int32)
            out[7, t] = v**3
        return out

    a = torch.arange(-11, 12, dtype=torch.int32, device=backend.device)
    for n in (9, -9):
        scalars = [a * 0 + n // 4 * 100 + n % divisor for divisor in (4, -4)]
        rest = [a >> 1, a.div(4, rounding_mode="trunc"), a.fmod(-4), (a * 0.75).int(), a**3]
        assert_same(signs(a, n), torch.stack([*scalars, a // 8 * 100 + a % 8, *rest]))


@pytest.mark.parametrize("static_shapes", [True, False])
def test_negative_slices_dimensions_and_atomic_targets(whole, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def ends(x):
        out = x.new_zeros([x.size(-2), 6])
        inner = x[:, 1:-1]
        for r in dl.tile(x.size(0)):
            out[r, :3] = x[r, -3:].cumsum(-1)
            out[r, -3] = x[r, :-2].sum(-1) + inner[r, -1]
            out[r, -2] = x[r, -4:][:, -1]
            dl.atomic_add(out, [r, -1], x[r, -2])
        return out

    for width in (5, 12):
        x = whole(7, width)
        rest = torch.stack([x[:, :-2].sum(1) + x[:, -2], x[:, -1], x[:, -2]], 1)
        assert_same(ends(x), torch.cat([x[:, -3:].cumsum(1), rest], 1))


def test_dtypes_widen_in_scans_and_wrap_in_arithmetic(backend):
    @deuteron.kernel
    def narrow(octets):
        out = torch.empty([6, *octets.shape], dtype=torch.int64, device=octets.device)
        for r in dl.tile(octets.size(0)):
            v = octets[r, :]
            flags = v > 3
            out[0, r, :] = flags.cumsum(1)
            out[1, r, :] = v.cumsum(1)
            out[2, r, :] = (v + v) // 2
            out[3, r, :] = flags + flags
            out[4, r, :] = ~flags
            out[5, r, :] = (v * 0.25).to(torch.bool)
        return out, (octets > 3).sum(), octets.sum(1)

    v = (torch.arange(900, device=backend.device) % 256).to(torch.uint8).view(3, 300)
    flags = v > 3
    want = [flags.cumsum(1), v.cumsum(1), (v + v) // 2, flags + flags, ~flags, (v * 0.25).bool()]
    assert_same(narrow(v), (torch.stack(want), flags.sum(), v.sum(1)))


def test_dtypes_of_16_and_64_bits_keep_their_accuracy(backend):
    @deuteron.kernel
    def exact(ones, longs):
        running, ordered = torch.empty_like(ones), torch.empty_like(longs)
        top = longs.new_empty([longs.size(0)])
        for r in dl.tile(ones.size(0)):
            running[r, :] = ones[r, :].cumsum(1)
            ordered[r, :] = torch.sort(longs[r, :], dim=1).values
            top[r] = longs[r, :].amax(1) // 3
        return running, ordered, top, ones.sum(1)

    ones = torch.ones(2, 600, dtype=torch.bfloat16, device=backend.device)
    longs = torch.tensor([[3, 1, 2], [-1, -3, -2]], device=backend.device) + 2**62
    running = ones.float().cumsum(1).bfloat16()
    want = running, longs.sort(1).values, longs.amax(1) // 3, running[:, -1]
    assert_same(exact(ones, longs), want)


def test_nan_in_sorts_scans_clamps_and_positions(whole):
    @deuteron.kernel
    def special(x):
        out = x.new_empty([7, *x.shape])
        places = torch.empty([2, x.size(0)], dtype=torch.int64, device=x.device)
        for r in dl.tile(x.size(0)):
            v = x[r, :]
            out[0, r, :] = torch.sort(v, dim=1).values
            out[1, r, :] = torch.sort(v, dim=1, descending=True).values
            out[2, r, :] = v.cumsum(1)
            out[3, r, :] = v.clamp(-1, 1) + v.relu()
            out[4, r, :] = v * 0 + (v - v)
            out[5, r, :] = torch.where(v == v, 1.0, v) + (~(v < 0)).float()
            out[6, r, :] = v.bfloat16().float()
            places[0, r], places[1, r] = v.argmax(1), v.argmin(1)
        return out, places

    x = whole(5, 11)
    x[0, 4] = x[0, 9] = x[1, 10] = NAN
    x[1, 2] = x[2, 3] = x[3] = INF
    x[2, 7] = x[4] = -INF
    want = [x.sort(1).values, x.sort(1, descending=True).values, x.cumsum(1)]
    want += [x.clamp(-1, 1) + x.relu(), x * 0 + (x - x)]
    want += [torch.where(x == x, 1.0, x) + (~(x < 0)).float(), x.bfloat16().float()]
    assert_same(special(x), (torch.stack(want), torch.stack([x.argmax(1), x.argmin(1)])))


def test_nan_and_infinity_in_softmax_and_as_arguments(whole):
    @deuteron.kernel
    def normalise(x, floor):
        out = x.new_empty([2, *x.shape])
        for r in dl.tile(x.size(0)):
            out[0, r, :] = torch.softmax(x[r, :], 1)
            out[1, r, :] = torch.clamp(x[r, :], min=floor)
        return out

    x = whole(4, 37)
    x[0, :36] = x[1] = -INF
    x[2, 5], x[3, 36] = INF, NAN
    for floor in (-INF, 0.0, NAN):
        want = torch.stack([x.softmax(1), torch.maximum(x, x.new_tensor(floor))])
        torch.testing.assert_close(normalise(x, floor), want, equal_nan=True)


def test_atomics_of_every_kind_skip_padding_and_count_once(whole):
    @deuteron.kernel
    def cells(x, keys):
        ints = torch.zeros([5, 4], dtype=torch.int32, device=x.device)
        ints[1].fill_(-99)
        floats = torch.full([2, 4], -99.0, device=x.device)
        tickets = torch.empty_like(keys)
        for i in dl.tile(x.size(0), block_size=16):
            key = keys[i]
            for j in dl.tile(x.size(1), block_size=8):
                dl.atomic_add(ints, [0, key], (x[i, j] + 1).sum(1))
                dl.atomic_add(ints, [2, 0], 1)
            dl.atomic_max(ints, [1, key], x[i, 0] - 20)
            dl.atomic_xor(ints, [3, key], x[i, 0] + 1)
            tickets[i] = dl.atomic_add(ints, [4, key * 0], 1)
            dl.atomic_max(floats, [0, key], x[i, 0] - 20.0)
            dl.atomic_min(floats, [1, key], x[i, 0] - 100.0)
        return ints, floats, tickets

    x = whole(37, 20, dtype=torch.int32)
    keys = torch.arange(37, device=x.device) % 3 + 1
    ints, floats = [[0] * 4, [-99] * 4, [9, 0, 0, 0], [0] * 4, [37, 0, 0, 0]], [-99.0] * 4
    for key, row in zip(keys.tolist(), x.tolist(), strict=True):
        ints[0][key] += sum(row) + 20
        ints[1][key] = max(ints[1][key], row[0] - 20)
        ints[3][key] ^= row[0] + 1
        floats[key] = min(floats[key], row[0] - 100)
    got_ints, got_floats, tickets = cells(x, keys)
    assert (got_ints.tolist(), got_floats.tolist()) == (ints, [ints[1], floats])
    assert sorted(tickets.tolist()) == list(range(37))


def test_atomics_are_neither_merged_hoisted_nor_dropped(whole):
    @deuteron.kernel
    def repeat(cells, halves, n):
        for t in dl.tile(cells.size(0)):
            unused = dl.atomic_add(cells, [t], 1)  # noqa: F841
            dl.atomic_add(cells, [t], 1)
            for _ in range(n):
                dl.atomic_add(cells, [t], 10)
            if n > 2:
                dl.atomic_add(cells, [t], 100)
            dl.atomic_add(halves, [t.index % 3], 1.0)

    for n, gain in [(0, 2), (3, 132)]:
        start, halves = whole(21, dtype=torch.int64), whole(4, dtype=torch.float16) * 0
        cells = start.clone()
        repeat(cells, halves, n)
        assert_same(cells, start + gain)
        assert halves.tolist() == [7, 7, 7, 0]


def test_loops_of_every_kind_may_run_no_times(backend):
    @deuteron.kernel
    def trips(bounds):
        out = bounds.new_empty([bounds.size(0), 5])
        for s in dl.grid(bounds.size(0)):
            begin, end = bounds[s, 0], bounds[s, 1]
            up = down = steps = quotient = begin * 0
            for k in range(begin, end, 3):
                up = up + k
                quotient = 100 // (end - begin)
            for k in range(begin, end, -2):
                down = down + k
            while begin + steps < end:
                steps = steps + 1
            cells = begin * 0
            for i, j in dl.tile([begin, begin], [end, end]):
                cells = cells + (dl.zeros([i, j], dtype=torch.int64) + 1).sum()
            out[s, 0], out[s, 1], out[s, 2], out[s, 3], out[s, 4] = up, down, steps, quotient, cells
        return out

    spans = [(0, 10), (4, 4), (9, 2), (-7, -3), (-3, -7), (5, 6)]
    want = [
        [sum(range(b, e, 3)), sum(range(b, e, -2)), n, n and 100 // n, n * n]
        for b, e in spans
        for n in [max(e - b, 0)]
    ]
    assert trips(torch.tensor(spans, device=backend.device)).tolist() == want


def test_loops_at_the_top_level_may_be_empty_or_backward(whole):
    @deuteron.kernel
    def mark(x, begin, end, lengths):
        for i, j in dl.tile([begin, begin], [end, end]):
            x[i, j] = x[i, j] + 100
        dl.barrier()
        for r in dl.tile(x.size(0)):
            for c in dl.jagged_tile(lengths[r]):
                x[r, c] = x[r, c] + 1

    for begin, end, lengths in [(2, 5, [0] * 6), (5, 2, [-3] * 6), (3, 3, [6, -1, 0, 2, 0, 1])]:
        x = whole(6, 6)
        want = x.clone()
        want[begin:end, begin:end] += 100
        for row, length in zip(want, lengths, strict=True):
            row[: max(length, 0)] += 1
        mark(x, begin, end, torch.tensor(lengths, device=x.device))
        assert_same(x, want)


SLIPS = """\
import torch, deuteron, deuteron.language as dl

@deuteron.kernel
def kernel(x, out):
    m, n = x.size()
    for i in dl.tile(m):
        {}
"""


@pytest.mark.parametrize(
    "line",
    [
        "for j, k in dl.grid(m, n): pass",
        "for j, k in dl.tile([m, n, n]): pass",
        "for j in dl.tile(x): pass",
        "for j in dl.tile(n / 2): pass",
        "for j in n: pass",
        "acc = dl.zeros(i, n)",
        "acc = dl.zeros([i, n], dtype='float32')",
        "acc = dl.full([i, n])",
        "out = x[i, :]",
        "out[i, :] = x[i, :].sum",
        "out[i, :] = x[i, :] if x[i, :] > 0 else 0",
        "out[i, :] = x[i, :] * x.size[1]",
        "out[i, :] = dl.cumsum(x[i, :])",
        "out[i, :] = dl.rand([i, n])",
        "out[i, :] = dl.associative_scan(x[i, :], torch.add, 1)",
        "out[i, :] = torch.cat(x[i, :], x[i, :])",
        "dl.atomic_add(out[i, :], x[i, :])",
        "dl.atomic_add(x[i, :], [i], 1.0)",
        "dl.store(out, x[i, :], [i])",
        "dl.barrier()",
    ],
)
def test_messages_for_common_slips_quote_the_line_and_give_advice(tmp_path, line):
    path = tmp_path / "slip.py"
    path.write_text(SLIPS.format(line))
    with pytest.raises(deuteron.Error) as caught:
        runpy.run_path(str(path))["kernel"].bind((torch.ones(4, 6), torch.ones(4, 6))).to_code("ir")
    assert caught.value.code != "internal"
    for part in ("slip.py:7:", line, "\nhelp: "):
        assert part in str(caught.value)
