"""Kernels that gather and scatter, written as Helion's users write them."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


@pytest.mark.parametrize("static_shapes", [True, False])
def test_embedding_and_its_gradient(backend, randn, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def embedding(ids, weight, upstream):
        flat = ids.reshape(-1)
        out = torch.empty([flat.size(0), weight.size(1)], dtype=weight.dtype, device=weight.device)
        gradient = torch.zeros_like(weight)
        for b, e in dl.tile(out.size()):
            out[b, e] = weight[flat[b], e]
            dl.atomic_add(gradient, [flat[b], e], upstream[b, e])
        return out.view(*ids.size(), -1), gradient

    weight, upstream = randn(6, 10), randn(21, 10)
    ids = (torch.arange(21, device=backend.device) ** 2 % 6).view(3, 7).int()
    gradient = torch.zeros_like(weight).index_add(0, ids.flatten(), upstream)
    assert_close(embedding(ids, weight, upstream), (weight[ids], gradient))


def test_segment_sums_add_once_for_each_run(backend, randn):
    def within_segment(left_sum, left_id, right_sum, right_id):
        return torch.where(left_id == right_id, left_sum + right_sum, right_sum), right_id

    @deuteron.kernel(config=deuteron.Config(block_sizes=[8, 4]))
    def segment_sums(ids, x, count: int):
        n, width = x.shape
        out = torch.zeros([count, width], dtype=x.dtype, device=x.device)
        for e, f in dl.tile([n, width]):
            v, own = x[e, f], ids[e]
            following = dl.load(ids, [e.index + 1], extra_mask=e.index < n - 1)
            sums, _ = dl.associative_scan(within_segment, (v, own.unsqueeze(1).expand_as(v)), dim=0)
            is_last = (own != following) | (e.index == e.end - 1)
            dl.atomic_add(out, [own, f], torch.where(is_last.unsqueeze(1), sums, 0.0))
        return out

    x, ids = randn(29, 6), torch.arange(29, device=backend.device) ** 2 // 150
    assert_close(segment_sums(ids, x, 7), x.new_zeros(7, 6).index_add(0, ids, x))


def test_split_k_matmul(backend, randn):
    @deuteron.kernel(dot_precision="ieee")
    def split_k(x, y, bias):
        (m, k), n = x.shape, y.size(1)
        out = torch.zeros([m, n], dtype=x.dtype, device=x.device)
        depth = dl.next_power_of_2(dl.cdiv(k, 4))
        for i, j, outer in dl.tile([m, n, k], block_size=[None, None, depth]):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for inner in dl.tile(outer.begin, outer.end):
                acc = torch.addmm(acc, x[i, inner], y[inner, j])
            if outer.begin == 0:
                acc = acc + bias[j]
            dl.atomic_add(out, [i, j], acc)
        return out

    x, y, bias = randn(9, 75), randn(75, 11), randn(11)
    assert_close(split_k(x, y, bias), x @ y + bias)


@pytest.mark.parametrize("static_shapes", [True, False])
def test_concatenation_with_extra_masks(backend, randn, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def concatenate(x, y):
        out = torch.empty([x.size(0), x.size(1) + y.size(1)], dtype=x.dtype, device=x.device)
        for i, j in dl.tile(out.size()):
            is_left = (j.index < x.size(1))[None, :]
            left = dl.load(x, [i, j], extra_mask=is_left, eviction_policy="evict_last")
            right = dl.load(y, [i, j.index - x.size(1)], extra_mask=~is_left)
            out[i, j] = torch.where(is_left, left, right)
        return out

    for widths in [(5, 9), (1, 4)]:
        x, y = randn(7, widths[0]), randn(7, widths[1])
        assert torch.equal(concatenate(x, y), torch.cat([x, y], 1))


def test_rows_gathered_for_each_expert(backend, randn):
    @deuteron.kernel(dot_precision="ieee", static_shapes=False)
    def experts(x, w, offsets, order):
        out = x.new_zeros([x.size(0), w.size(2)])
        for e in dl.grid(w.size(0)):
            start = offsets[e]
            count = offsets[e + 1] - start
            if count != 0:
                for t, j in dl.tile([x.size(0), w.size(2)]):
                    is_valid = t.index < count
                    rows = order[start + torch.where(is_valid, t.index, 0)].squeeze(0)
                    acc = dl.zeros([t, j])
                    for k in dl.tile(x.size(1)):
                        acc = torch.addmm(acc, x[rows, k], w[e, k, j])
                    dl.store(out, [rows, j], acc, extra_mask=is_valid[:, None])
        return out

    x, w = randn(10, 6), randn(3, 6, 5)
    chosen = torch.tensor([2, 0, 0, 2, 2, 0, 2, 2, 0, 2], device=x.device)
    offsets = torch.tensor([0, 4, 4, 10], device=x.device)
    assert_close(experts(x, w, offsets, chosen.argsort()), (x[:, None] @ w[chosen])[:, 0])
