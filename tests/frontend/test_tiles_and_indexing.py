"""Tile attributes, loops and subscripts, against PyTorch."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


def randn(backend, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        backend.device
    )


def test_tile_attributes(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[8]))
    def attributes(x):
        out = torch.zeros([x.size(0), 6], dtype=torch.int64, device=x.device)
        for t in dl.tile(11, x.size(0)):
            out[t, 0] = t.begin
            out[t, 1] = t.end
            out[t, 2] = dl.tile_block_size(t)
            out[t, 3] = t.index
            out[t, 4] = t.id
            out[t, 5] = t.count
        return out

    want = [[0] * 6] * 11
    for i in range(11, 30):
        begin = 11 + (i - 11) // 8 * 8
        want.append([begin, min(begin + 8, 30), 8, i, begin // 8, 3])
    assert attributes(randn(backend, 30)).tolist() == want


def test_a_tuple_of_tiles_is_a_subscript(backend):
    @deuteron.kernel
    def add(x, y):
        x, y = torch.broadcast_tensors(x, y)
        out = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, y.dtype), device=x.device)
        for tile in dl.tile(out.size()):
            out[tile] = x[tile] + y[tile]
        return out

    x, y = randn(backend, 3, 1, 9).half(), randn(backend, 5, 9)
    assert_close(add(x, y), x + y)


@pytest.mark.parametrize("bounds", [(2, 17, 3), (17, 2, -4), (5, 5, 1), (9, 3, 2)])
def test_grid_steps(backend, bounds):
    @deuteron.kernel
    def mark(like, begin, end, step):
        outer = torch.zeros([20], dtype=torch.int32, device=like.device)
        inner = torch.zeros([2], dtype=torch.int64, device=like.device)
        for i in dl.grid(begin, end, step):
            outer[i] = i
        for _ in dl.grid(1):
            digits = 0
            for i in range(begin, end, step):
                digits = digits * 100 + i
            inner[0] = digits
            for i in range(7, 0, -3):
                digits = digits * 10 + i
            inner[1] = digits
        return outer, inner

    outer, inner = mark(randn(backend, 1), *bounds)
    assert outer.tolist() == [i if i in range(*bounds) else 0 for i in range(20)]
    digits = int("0" + "".join(f"{i:02}" for i in range(*bounds)))
    assert inner.tolist() == [digits, digits * 1000 + 741]


def test_a_top_level_bound_may_lie_in_a_tensor(backend):
    @deuteron.kernel
    def head(x, length):
        out = torch.zeros_like(x)
        for i, j in dl.tile([length, x.size(1)]):
            out[i, j] = x[i, j]
        return out

    x = randn(backend, 40, 5)
    got = head(x, torch.tensor(23, device=backend.device))
    assert_close(got, torch.cat([x[:23], torch.zeros_like(x[23:])]))


@pytest.mark.parametrize("block", [4, 16])
def test_a_registered_block_size_sizes_partial_sums(backend, block):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[block]))
    def column_sums(x):
        m, n = x.shape
        rows = dl.register_block_size(m)
        partial = x.new_empty([dl.cdiv(m, rows), n])
        for outer in dl.tile(m, block_size=rows):
            acc = dl.zeros([n])
            for inner in dl.tile(outer.begin, outer.end):
                acc += x[inner, :].sum(0)
            partial[outer.id, :] = acc
        return partial

    x = randn(backend, 37, 6)
    assert_close(column_sums(x), torch.stack([part.sum(0) for part in x.split(block)]))


def test_an_accumulator_may_span_a_block_size(backend):
    @deuteron.kernel
    def row_sums(x):
        m, n = x.shape
        width = dl.register_block_size(n)
        out = x.new_empty([2, m])
        for i in dl.tile(m):
            tuned = dl.zeros([i, width])
            for j in dl.tile(n, block_size=width):
                tuned += x[i, j]
            fixed = dl.zeros([i, 8])
            for j in dl.tile(n, block_size=8):
                fixed += x[i, j]
            out[0, i] = tuned.sum(-1)
            out[1, i] = fixed.sum(-1)
        return out

    x = randn(backend, 5, 43)
    assert_close(row_sums(x), x.sum(1).expand(2, 5))


def test_constant_slices_follow_python(backend):
    @deuteron.kernel
    def pieces(x):
        out = x.new_zeros([x.size(0), 16])
        for t in dl.tile(x.size(0)):
            out[t, :4] = x[t, -4:]
            out[t, 4:8] = x[t, 1:12:3]
            out[t, 8:11] = x[t, 47:99]
            out[t, slice(11, 12)] = x[t, 2:3]
            out[t, 12:12] = x[t, 30:20]
        return out

    x = randn(backend, 7, 50)
    want = torch.cat([x[:, -4:], x[:, 1:12:3], x[:, 47:], x[:, 2:3], x[:, :4] * 0], 1)
    assert_close(pieces(x), want)


def test_slices_with_run_time_bounds(backend):
    @deuteron.kernel
    def windows(x, shift):
        out = x.new_empty([4, 6])
        copy = torch.empty_like(x)
        for i in dl.grid(4):
            out[i, :] = x[i * 6 : (i + 1) * 6] + x[shift : shift + 6]
        for t in dl.tile(x.size(0)):
            copy[t.begin : t.end] = x[t.begin : t.begin + t.block_size]
        return out, copy

    x = randn(backend, 27)
    for shift in (0, 5):
        assert_close(windows(x, shift), (x[:24].view(4, 6) + x[shift : shift + 6], x))


def test_shifted_tiles_are_affine(backend):
    @deuteron.kernel
    def differences(x, starts):
        out = x.new_empty([starts.size(0), 10])
        for s in dl.grid(starts.size(0)):
            start = starts[s]
            for t in dl.tile(10):
                out[s, t] = x[start + t.index] - x[t + 1] + x[2 * t.index]
        return out

    x, starts = randn(backend, 30), torch.tensor([7, 0, 20], device=backend.device)
    want = torch.stack([x[s : s + 10] - x[1:11] + x[:20:2] for s in starts])
    assert_close(differences(x, starts), want)
    assert "iota" not in differences.bind((x, starts)).to_code("ir")


def test_index_tensors(backend):
    @deuteron.kernel
    def gathers(x, rows, columns):
        m, n = rows.size(0), columns.size(0)
        outer = x.new_empty([m, n])
        paired = x.new_empty([m, n])
        flat = x.view(-1)
        flipped = x.new_empty([m, n])
        for i, j in dl.tile([m, n]):
            r, c = rows[i], columns[j]
            outer[i, j] = x[r, c]
            paired[i, j] = x[r[:, None], c[None, :]] + flat[r[:, None] * x.size(1) + c[None, :]]
            flipped[m - 1 - i.index, j] = x[r, j]
        return outer, paired, flipped

    x = randn(backend, 9, 14)
    rows = torch.tensor([8, 0, 3, 3, 5], device=backend.device)
    columns = torch.tensor([13, 1, 2], dtype=torch.uint8, device=backend.device)
    want = x[rows][:, columns.long()]
    assert_close(gathers(x, rows, columns), (want, want * 2, x[rows, :3].flip(0)))


def test_extra_masks(backend):
    @deuteron.kernel
    def masked(x):
        n = x.size(0)
        shifted = torch.empty_like(x)
        evens = torch.full_like(x, 9)
        lowest = x.new_empty([])
        for t in dl.tile(n):
            shifted[t] = dl.load(x, [t + 3], extra_mask=t.index + 3 < n)
            dl.store(evens, [t], x[t], extra_mask=t.index % 2 == 0)
        for _ in dl.grid(1):
            dl.store(lowest, [], dl.load(x, [slice(None)], extra_mask=dl.arange(n) > 0).amin())
        return shifted, evens, lowest

    x = randn(backend, 21).abs() + 1
    shifted, evens, lowest = masked(x)
    assert_close(shifted, torch.cat([x[3:], x[:3] * 0]))
    assert_close(evens, torch.where(torch.arange(21, device=x.device) % 2 == 0, x, 9))
    assert lowest.item() == 0


def test_broadcasting(backend):
    @deuteron.kernel
    def mix(x, by_row, by_column, single):
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j] + by_row[i] - by_column[j] + single[i, j]
        return out

    x, a, b, c = (randn(backend, *shape) for shape in [(11, 11), (11,), (12,), (1, 11)])
    assert_close(mix(x, a, b, c), x + a[:, None] - b[:11] + c)


def test_slices_of_one_length_align_as_in_pytorch(backend):
    @deuteron.kernel
    def outer(a, b):
        out = a.new_empty([6, 6])
        for _ in dl.grid(1):
            out[:, :] = a[:, None] * b[:]
        return out

    a, b = randn(backend, 6), randn(backend, 7)[:6]
    assert_close(outer(a, b), a[:, None] * b)


def test_stores_broadcast_and_convert(backend):
    @deuteron.kernel
    def fill(row, scale):
        out = torch.empty([3, 7, row.size(0)], dtype=torch.int32, device=row.device)
        for t in dl.tile(7):
            out[0, t] = 2.9
            out[1, t, :] = row
            out[2, t, ...] = row[None, None, :] * scale
            out[2, t, :] += 1
        return out

    row = randn(backend, 5) * 9
    want = torch.stack([row * 0 + 2, row, (row * 3).trunc() + 1]).int()
    assert_close(fill(row, row.new_tensor(3.0)), want[:, None].expand(3, 7, 5))


def test_device_views(backend):
    @deuteron.kernel
    def views(x):
        b, m, n = x.shape
        swapped = x.new_empty([n, b, m])
        halves = x.new_empty([b, m, 2])
        for i, j in dl.tile([b, m]):
            v = x[i, j, :]
            w = v.permute(2, 0, 1).unsqueeze(0).squeeze(0)
            swapped[:, i, j] = w + v.transpose(0, 2).mT + v.sum(2).T.t().expand_as(w)
            halves[i, j, :] = v.reshape(i, j, 2, -1).sum(-1).view([i, j, 1, 2]).squeeze(2)
        return swapped, halves

    x = randn(backend, 3, 5, 6)
    assert_close(views(x), (x.permute(2, 0, 1) * 2 + x.sum(2), x.view(3, 5, 2, 3).sum(-1)))


def test_merged_tile_axes_keep_their_masks(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[4, 8]), dot_precision="ieee")
    def merged(x, w, table):
        b, m, _ = x.shape
        total = x.new_empty([2])
        product = x.new_empty([b, m, w.size(1)])
        for i, j in dl.tile([b, m]):
            flat = (x[i, j, :] + 1).reshape(i.block_size * j.block_size, -1)
            total[0] = flat.sum()
            total[1] = table[(i.index[:, None] * m + j.index[None, :]).flatten()].sum()
            product[i, j, :] = (flat @ w[:, :]).reshape(i, j, -1)
        return total, product

    x, w, table = randn(backend, 3, 5, 4), randn(backend, 4, 2), randn(backend, 15)
    assert_close(merged(x, w, table), (torch.stack([(x + 1).sum(), table.sum()]), (x + 1) @ w))


def test_a_constant_size_is_exact(backend):
    @deuteron.kernel
    def count(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            ones = dl.zeros([t, 50]) + 1
            out[t] = ones.sum(-1) + dl.arange(3, 20, 4).sum() + x[t].new_full([t, 3], 2).sum(1)
        return out

    assert count(randn(backend, 5)).tolist() == [50 + 55 + 6] * 5


def test_indices_widen_for_large_tensors():
    @deuteron.kernel
    def spread(x, rows):
        out = x.new_empty([rows, x.size(0)])
        for i, j in dl.tile(out.shape):
            out[i, j] = x[j] + i.index[:, None]
        return out

    x = torch.empty(1024, device="meta")
    assert "i64" not in spread.bind((x, 2**20)).to_code("ir")
    assert "i64" in spread.bind((x, 2**21)).to_code("ir")


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_an_argument_as_a_slice_bound_follows_python(backend):
    @deuteron.kernel
    def mark(x, n):
        for _ in dl.grid(1):
            x[0, :n] = 1
            x[1, n:] = 1
            x[2, 1:n] = 1

    for n in (3, -2, 50):
        got, want = torch.zeros(2, 3, 7)
        mark(got, n)
        want[0, :n] = want[1, n:] = want[2, 1:n] = 1
        assert torch.equal(got, want)


def test_a_slice_may_span_a_multiple_of_a_block(backend):
    @deuteron.kernel
    def sum_pairs(x):
        out = x.new_empty([x.size(0) // 2])
        block = dl.register_block_size(out.size(0))
        for t in dl.tile(out.size(0), block_size=block):
            pairs = x[2 * t.begin : 2 * t.begin + block * 2]
            out[t] = pairs.view(t, 2).sum(1)
        return out

    x = torch.arange(74.0, device=backend.device)
    assert torch.equal(sum_pairs(x), x[::2] + x[1::2])


@pytest.mark.parametrize("block_sizes", [[4, 64], [None, 64], [2, None]], ids=str)
def test_a_loop_within_a_tile_has_no_larger_block(backend, block_sizes):
    @deuteron.kernel(config=deuteron.Config(block_sizes=block_sizes))
    def blocks(x):
        for outer in dl.tile(x.size(0)):
            for inner in dl.tile(outer.begin, outer.end):
                x[inner] = outer.block_size // inner.block_size

    x = torch.zeros(20, device=backend.device)
    blocks(x)
    assert x.min() >= 1


def test_a_tensor_of_one_element_may_be_a_bound(backend):
    @deuteron.kernel
    def prefixes(x, lengths):
        for i in dl.tile(x.size(0), block_size=1):
            length = lengths[i]
            for j in dl.tile(length):
                x[i, j] = 1
            x[i, length : length + 2] = 2

    x = torch.zeros(2, 5, device=backend.device)
    prefixes(x, torch.tensor([0, 3], device=backend.device))
    assert x.tolist() == [[2, 2, 0, 0, 0], [1, 1, 1, 2, 2]]


def test_index_tensors_that_are_not_adjacent_stay_in_place(backend):
    @deuteron.kernel
    def pick(x, rows, columns, layer):
        m, n = rows.size(0), columns.size(0)
        apart, together = x.new_empty([m, x.size(1), n]), x.new_empty([m, n])
        table, spread = x.new_empty([m, n, x.size(2)]), torch.zeros_like(x)
        for i, j in dl.tile([m, n]):
            r, c, at = rows[i], columns[j], dl.load(layer, [])
            apart[i, :, j] = x[r, :, c]
            together[i, j] = x[r[:, None], at, c[None, :]]
            table[i, j] = x[(r[:, None] + c) % 5, layer]
            spread[r[:, None], at, c[None, :]] = i.index[:, None] + 1
        return apart, together, table, spread

    x, layer = randn(backend, 5, 3, 7), torch.tensor(2, device=backend.device)
    r, c = (torch.tensor(v, device=backend.device) for v in ([4, 0, 2], [6, 1]))
    spread = torch.zeros_like(x)
    spread[r[:, None], 2, c] = x.new_tensor([[1], [2], [3]])
    want = x[r][:, :, c], x[r[:, None], 2, c], x[(r[:, None] + c) % 5, 2], spread
    assert_close(pick(x, r, c, layer), want)


def test_a_dimension_of_size_one_ignores_every_index(backend):
    @deuteron.kernel
    def pick(x, index, at):
        out = x.new_empty([4, index.size(0), 3])
        for t in dl.tile(index.size(0)):
            out[0, t] = x[t + 5]
            out[1, t] = x[index[t]]
            out[2, t] = x[at] + x[7]
            out[3, t] = x[t.begin : t.end]
        return out

    x = randn(backend, 1, 3)
    got = pick(x, torch.arange(6, device=backend.device), 9)
    assert_close(got, torch.stack([x, x, 2 * x, x]).expand(4, 6, 3))


def test_a_shifted_tile_is_an_index_tensor(backend):
    @deuteron.kernel
    def following(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = dl.load(x, [t + 1], extra_mask=t + 1 < x.size(0))
        return out

    x = randn(backend, 9)
    assert_close(following(x), torch.cat([x[1:], x[:1] * 0]))


@pytest.mark.parametrize("config", [None, deuteron.Config(block_sizes=[4])], ids=["free", "4"])
def test_whole_dimensions_that_depend_on_a_block_size(backend, config):
    @deuteron.kernel(config=config)
    def two_stages(x):
        block = dl.register_block_size(x.size(0))
        partial = x.new_zeros([dl.cdiv(x.size(0), block), block])
        out = x.new_empty([])
        for t in dl.tile(x.size(0), block_size=block):
            partial[t.id, :] = x[t]
        dl.barrier()
        for _ in dl.grid(1):
            out[...] = partial[:, :].sum()
        return out

    x = randn(backend, 21)
    assert_close(two_stages(x), x.sum())


def test_slices_of_run_time_sizes(backend):
    @deuteron.kernel(static_shapes=False)
    def slices(x, flat):
        m, n = x.shape
        steps, halves = x.new_empty([m, n - 1]), x.new_empty([m, n // 2])
        sums, rows = x.new_empty([4, m]), torch.empty_like(x)
        for t in dl.tile(m):
            steps[t, :] = x[t, 1:] - x[t, :-1]
            halves[t, :] = x[t, : n // 2] * x[t, n - n // 2 :]
            sums[0, t] = x[t, -1] + x[t, -3:].sum(1)
            sums[1, t] = x[t, 1::3].sum(1)
            sums[2, t] = x[t, :5].sum(1)
            sums[3, t] = (x[t, :] * dl.arange(n)).view(t, 1, n).sum(2).view(t)
        for i in dl.grid(m):
            rows[i, :] = flat[i * n : (i + 1) * n]
        return steps, halves, sums, rows

    codes = []
    for m, n in [(3, 27), (5, 29), (2, 2), (1, 4)]:
        x = randn(backend, m, n)
        sums = [x[:, -1] + x[:, -3:].sum(1), x[:, 1::3].sum(1), x[:, :5].sum(1)]
        sums.append((x * torch.arange(n, device=x.device)).sum(1))
        want = x.diff(), x[:, : n // 2] * x[:, n - n // 2 :], torch.stack(sums), x
        assert_close(slices(x, x.flatten()), want)
        codes.append(slices.bind((x, x.flatten())).to_code("ir"))
    assert codes[0] == codes[1]


def test_the_bounds_of_a_slice_cancel(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[8]))
    def windows(x, n):
        out, firsts = x.new_empty([4, n]), x.new_empty([x.size(0) // 2])
        for i in dl.grid(4):
            out[i, :] = x[i * n : (i + 1) * n] + x[i // 2 : i // 2 + n]
        for t in dl.tile(x.size(0)):
            half = t.block_size // 2
            firsts[t.begin // 2 : t.begin // 2 + half] = x[t.begin : t.begin + half]
        return out, firsts

    x = randn(backend, 24)
    want = torch.stack([x[i * 5 : i * 5 + 5] + x[i // 2 : i // 2 + 5] for i in range(4)])
    assert_close(windows(x, 5), (want, x.view(3, 8)[:, :4].flatten()))


@pytest.mark.parametrize("block", [None, 4])
def test_a_stepped_range_over_a_scaled_tile_has_its_axis(backend, block):
    @deuteron.kernel
    def pairs(x, block: dl.constexpr):
        out = x.new_empty([3, x.size(0) // 2])
        for t in dl.tile(out.size(1), block_size=block):
            start = t.begin * 2
            out[0, t] = dl.arange(start, start + t.block_size * 2, step=2)
            out[1, t] = x[start : 2 * t.end : 2] - x[start + 1 : 2 * t.end : 2]
            out[2, t] = dl.split(x[start : 2 * t.end].view(t, 2))[1]
        return out

    x = randn(backend, 22)
    evens = torch.arange(0.0, 22, 2, device=x.device)
    assert_close(pairs(x, block), torch.stack([evens, x[::2] - x[1::2], x[1::2]]))


def test_a_tile_may_index_two_dimensions_and_fill_a_slice(backend):
    @deuteron.kernel
    def diagonal_blocks(x):
        out, padded, corner = torch.zeros_like(x), x.new_empty([3, 4]), x.new_empty([])
        for t in dl.tile(x.size(0), block_size=4):
            out[t, t] = x[t, t].T
            padded[t.id, :] = x[t, 0]
            if t.begin == 0:
                corner[()] = x[-1, -1]
        return out, padded, corner

    x = randn(backend, 10, 10)
    out = torch.block_diag(*(x[i : i + 4, i : i + 4].T for i in (0, 4, 8)))
    padded = torch.cat([x[:, 0], x.new_zeros(2)]).view(3, 4)
    assert_close(diagonal_blocks(x), (out, padded, x[-1, -1]))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_ints_of_the_host_count_from_the_end(backend):
    @deuteron.kernel(static_shapes=False)
    def pick(x, w, given):
        out = x.new_empty([4, x.size(0)])
        for t in dl.tile(x.size(0)):
            out[0, t] = x[t, low]
            out[1, t] = x[t, low:high].sum(-1)
            out[2, t] = x[t, -w.size(0)]
            out[3, t] = x[t, given]
        return out

    x = torch.arange(32.0).view(4, 8)
    # From their third change on, captured numbers are inputs.
    for low, high in [(0, 2), (1, 3), (2, 4), (3, 5), (4, -1), (5, 11), (-3, -1)]:
        want = torch.stack([x[:, low], x[:, low:high].sum(-1), x[:, -2], x[:, low]])
        assert torch.equal(pick(x, torch.ones(2), low), want)
