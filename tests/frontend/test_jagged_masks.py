"""What `dl.jagged_tile` masks, in kernels written as Helion's users write them."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

LENGTHS = [3, 0, 11, 1, 8, 5, 2]


def offsets_of(backend, lengths):
    return torch.tensor([0, *lengths], device=backend.device).cumsum(0)


def blocks(*sizes):
    return deuteron.Config(block_sizes=list(sizes))


@pytest.mark.parametrize("rows", [1, 4])
def test_reductions_of_a_flat_gather(backend, randn, rows):
    @deuteron.kernel(config=blocks(rows, 4))
    def statistics(x, offsets):
        count = offsets.size(0) - 1
        out = x.new_empty([3, count])
        for b in dl.tile(count):
            starts = offsets[b]
            total, top, lanes = dl.zeros([b]), dl.full([b], float("-inf")), dl.zeros([b])
            for k in dl.jagged_tile(offsets[b.index + 1] - starts):
                v = x[starts[:, None] + k.index[None, :]] - 9
                total = total + v.sum(dim=1)
                top = torch.maximum(top, v.T.amax(0))
                lanes += dl.full([b, k], 1.0).sum(1)
            out[0, b], out[1, b], out[2, b] = total, top, lanes
        return out

    x = randn(sum(LENGTHS))
    parts = (x - 9).split(LENGTHS)
    want = [[p.sum(), p.max() if len(p) else -torch.inf, len(p)] for p in parts]
    assert_close(statistics(x, offsets_of(backend, LENGTHS)), x.new_tensor(want).T)


def test_jagged_mean(backend, randn):
    @deuteron.kernel(config=blocks(4, 4, 8))
    def jagged_mean(x, offsets, feature_counts):
        rows, width = offsets.size(0) - 1, x.size(1)
        out = torch.zeros([rows, width], dtype=x.dtype, device=x.device)
        flat = x.view(-1)
        for b in dl.tile(rows):
            starts = offsets[b]
            counts = offsets[b.index + 1] - starts
            for m in dl.jagged_tile(feature_counts[b]):
                sums = dl.zeros([b, m], dtype=x.dtype)
                for k in dl.jagged_tile(counts):
                    base = starts[:, None] + k.index[None, :]
                    sums += dl.load(flat, [base[:, :, None] * width + m.index[None, None, :]]).sum(
                        1
                    )
                divisor = counts.to(x.dtype)[:, None]
                out[b, m] = torch.where(divisor > 0, sums / divisor, 0.0) + 1
        return out

    x, widths = randn(sum(LENGTHS), 6), [6, 2, 0, 5, 1, 6, 3]
    want = torch.stack([p.mean(0).nan_to_num() + 1 for p in x.split(LENGTHS)])
    for row, width in zip(want, widths, strict=True):
        row[width:] = 0
    got = jagged_mean(x, offsets_of(backend, LENGTHS), torch.tensor(widths, device=x.device))
    assert_close(got, want)


def test_jagged_softmax(backend, randn):
    @deuteron.kernel(config=blocks(4, 4, 4, 8))
    def jagged_softmax(x, offsets):
        width = x.size(1)
        out = torch.empty_like(x)
        x_flat, out_flat = x.view(-1), out.view(-1)
        for b in dl.tile(offsets.size(0) - 1):
            starts = offsets[b]
            lengths = offsets[b.index + 1] - starts
            for m in dl.tile(width):
                top, total = dl.full([b, m], float("-inf")), dl.zeros([b, m])
                for k in dl.jagged_tile(lengths):
                    at = (starts[:, None] + k.index[None, :])[:, :, None] * width + m.index
                    v = x_flat[at]
                    new_top = torch.maximum(top, v.amax(dim=1))
                    total = total * torch.exp(top - new_top)
                    total = total + torch.exp(v - new_top[:, None, :]).sum(dim=1)
                    top = new_top
                for k in dl.jagged_tile(lengths):
                    at = (starts[:, None] + k.index[None, :])[:, :, None] * width + m.index
                    out_flat[at] = torch.exp(x_flat[at] - top[:, None, :]) / total[:, None, :]
        return out

    x = randn(sum(LENGTHS), 6)
    want = torch.cat([p.softmax(0) for p in x.split(LENGTHS)])
    assert_close(jagged_softmax(x, offsets_of(backend, LENGTHS)), want)


def test_stores_atomics_and_sums_over_the_parent(backend, randn):
    @deuteron.kernel(config=blocks(4, 8, 8))
    def dense_add(x, offsets, y):
        out = torch.empty_like(y)
        hits = torch.zeros_like(y)
        total = y.new_zeros([2])
        for b in dl.tile(y.size(0)):
            starts = offsets[b]
            for j in dl.tile(y.size(1)):
                out[b, j] = y[b, j]
            for k in dl.jagged_tile(offsets[b + 1] - starts):
                v = x[starts[:, None] + k.index[None, :]]
                out[b, k] = y[b, k] + v
                dl.atomic_add(hits, [b, k], 1)
                dl.atomic_add(total, [0], (v + 1).flatten().sum())
                dl.atomic_add(total, [1], ((v + 1).sum(0) * dl.full([b, k], 1.0)).amax())
        return out, hits, total

    x, y = randn(sum(LENGTHS)).abs(), randn(7, 12)
    dense, valid = torch.zeros_like(y), torch.zeros_like(y)
    for i, part in enumerate(x.split(LENGTHS)):
        dense[i, : len(part)], valid[i, : len(part)] = part, 1
    tops = sum(k.sum(0).max() for b in (dense + valid).split(4) for k in b.split(8, 1))
    want = y + dense, valid, torch.stack([(x + 1).sum(), tops])
    assert_close(dense_add(x, offsets_of(backend, LENGTHS), y), want)


def test_nested_jagged_loops(backend, randn):
    @deuteron.kernel(config=blocks(2, 2, 4))
    def nested(x, outer, inner):
        out = x.new_empty([x.size(0)])
        for b in dl.tile(x.size(0)):
            total = dl.zeros([b])
            for k in dl.jagged_tile(outer[b]):
                sums = dl.full([b, k], 100.0)
                for j in dl.jagged_tile(inner[b, k]):
                    sums += (x[b, k, j] + 1).sum(2)
                total += sums.sum(1)
            out[b] = total
        return out

    x = randn(3, 5, 9)
    outer = torch.tensor([5, 0, 3], device=x.device)
    inner = torch.arange(15, device=x.device).view(3, 5) * 7 % 10
    lanes = torch.arange(9, device=x.device)
    sums = ((x + 1) * (lanes < inner[..., None])).sum(2) + 100
    assert_close(nested(x, outer, inner), (sums * (lanes[:5] < outer[:, None])).sum(1))


def test_dots_over_a_jagged_axis(backend, randn):
    @deuteron.kernel(config=blocks(4, 4), dot_precision="ieee")
    def products(x, offsets, w):
        count, width = offsets.size(0) - 1, x.size(1)
        gram, mixed = x.new_empty([count, width, width]), x.new_empty([count, w.size(1)])
        flat = x.view(-1)
        for b in dl.tile(count):
            starts = offsets[b]
            acc, row = dl.zeros([b, width, width]), dl.zeros([b, w.size(1)])
            for k in dl.jagged_tile(offsets[b + 1] - starts):
                at = starts[:, None] + k.index[None, :]
                v = flat[at[:, :, None] * width + dl.arange(width)] + 1
                acc = torch.baddbmm(acc, v.transpose(1, 2), v)
                row = dl.dot(x[at, 0] + 1, w[k, :], acc=row)
            gram[b, :, :], mixed[b, :] = acc, row
        return gram, mixed

    x, w = randn(sum(LENGTHS), 3), randn(11, 5)
    parts = (x + 1).split(LENGTHS)
    want = (
        torch.stack([p.T @ p for p in parts]),
        torch.stack([p[:, 0] @ w[: len(p)] for p in parts]),
    )
    assert_close(products(x, offsets_of(backend, LENGTHS), w), want)
