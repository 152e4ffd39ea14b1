"""Loops that blocks share: split over a cluster, or flattened into work items."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only


def shifted_product(a, b):
    out = a.new_empty([a.size(0), b.size(1)])
    for i, j in dl.tile(out.shape):
        acc = dl.full([i, j], 3.0, dtype=torch.float32)
        for k in dl.tile(a.size(1)):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc
    return out


@pytest.mark.parametrize("cluster", [2, 8])
def test_split_sum_counts_its_start_once(cluster, scheduled, randn):
    a, b = randn(70, 328).sign().half(), randn(328, 40).sign().half()
    config = {"block_sizes": [64, 32, 64], "cluster": cluster, "transposed": 0}
    got = scheduled(shifted_product, a, b, has=["send_vector"], lacks=["zeros["], **config)
    assert_close(got.float(), a.float() @ b.float() + 3, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_split_softmax_merges_its_parts(causal, scheduled, randn):
    q, k, v = (randn(1, 2, length, 64, dtype=torch.float16) for length in (70, 300, 300))
    got = scheduled(
        ops.flash_attention,
        q * 3,
        k,
        v,
        causal,
        has=["send_vector"],
        cluster=4,
        block_sizes=[64, 64],
    )
    want = F.scaled_dot_product_attention((q * 3).float(), k.float(), v.float(), is_causal=causal)
    assert_close(got.float(), want, rtol=0, atol=4e-3)


def test_recurrence_is_not_split(scheduled, randn):
    def decayed(a, b):
        out = a.new_empty([a.size(0), b.size(1)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(a.size(1), block_size=64):
                acc = dl.dot(a[i, k], b[k, j], acc=acc * 2)
            out[i, j] = acc
        return out

    a, b = randn(16, 256).sign().half(), randn(256, 16).sign().half()
    got = scheduled(decayed, a, b, lacks=["send"], cluster=4)
    assert_close(
        got, a.float() @ (b.float() * 2 ** (3 - torch.arange(256, device=b.device) // 64)[:, None])
    )


def grouped(a, b, counts):
    out = a.new_zeros([a.size(0), b.size(2)])
    for g in dl.grid(counts.size(0)):
        start = 0
        for earlier in range(g):
            start += counts[earlier]
        for i, j in dl.tile([start, 0], [start + counts[g], b.size(2)]):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(a.size(1)):
                acc = dl.dot(a[i, k], b[g, k, j], acc=acc)
            out[i, j] = acc
    return out


@pytest.mark.parametrize("tensor_cores", [0, 1])
def test_groups_share_the_blocks(tensor_cores, scheduled, randn):
    counts = [5, 0, 200, 64, 0, 1]
    a, b = randn(280, 72).sign().half(), randn(6, 72, 136).sign().half()
    has = ["first_item", *(["tma_load", "tma_store"] if tensor_cores else [])]
    sizes = torch.tensor(counts, dtype=torch.int32, device=a.device)
    config = {"block_sizes": [64, 64, 64], "tensor_cores": tensor_cores, "transposed": 0}
    got = scheduled(grouped, a, b, sizes, has=has, launch=1, **config)
    parts = [rows.float() @ w.float() for rows, w in zip(a[:270].split(counts), b, strict=True)]
    assert_close(got.float(), F.pad(torch.cat(parts), (0, 0, 0, 10)), rtol=0, atol=0)


def grouped_by_sums(a, b, counts):
    out = a.new_zeros([a.size(0), b.size(2)])
    for g in dl.grid(counts.size(0)):
        start = torch.where(dl.arange(counts.size(0)) < g, counts[:], 0).sum().int()
        for i, j in dl.tile([start, 0], [start + counts[g], b.size(2)]):
            out[i, j] = dl.dot(a[i, :], b[g, :, j])
    return out


@pytest.mark.parametrize("groups", [1, 3, 32, 33, 70])
@pytest.mark.parametrize(
    ("fn", "config"),
    [
        (grouped, {"block_sizes": [64, 32, 64]}),
        (grouped, {"block_sizes": [64, 32, 64], "producers": 0}),
        (grouped_by_sums, {"block_sizes": [64, 32]}),
    ],
    ids=["producers", "no producers", "bounds from tiles"],
)
def test_each_item_of_many_groups_is_done_once(fn, config, groups, scheduled, randn):
    counts = [[70, 0, 0, 1, 0, 9, 0][g % 7] for g in range(groups)]
    a, b = randn(sum(counts), 64).sign().half(), randn(groups, 64, 40).sign().half()
    sizes = torch.tensor(counts, dtype=torch.int32, device=a.device)
    counted_by_warps = fn is grouped and groups > 1
    texts = {"has" if counted_by_warps else "lacks": ["= shuffle("]}
    got = scheduled(fn, a, b, sizes, **texts, launch=1, tensor_cores=1, transposed=0, **config)
    parts = [rows.float() @ w.float() for rows, w in zip(a.split(counts), b, strict=True)]
    assert_close(got.float(), torch.cat(parts), rtol=0, atol=0)


def test_loops_in_turn_use_one_ring(scheduled, randn):
    def two_products(a, b, c):
        out = a.new_empty([a.size(0), b.size(1)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for w in (b, c):
                for k in dl.tile(a.size(1), block_size=64):
                    acc = dl.dot(a[i, k], w[k, j], acc=acc)
                acc = acc.abs()
            out[i, j] = acc
        return out

    a, b, c = (randn(200, 200).sign().half() for _ in range(3))
    got = scheduled(
        two_products,
        a,
        b,
        c,
        has=["_next_0"],
        lacks=["_next_1", "_c_next"],
        tensor_cores=1,
        transposed=0,
    )
    assert_close(got, ((a.float() @ b.float()).abs() + a.float() @ c.float()).abs())


def test_uneven_items_of_groups_go_in_pairs(scheduled, randn):
    def running_products(a, b, offsets):
        out = a.new_empty([a.size(0), b.size(1)], dtype=torch.float32)
        for g in dl.grid(offsets.size(0) - 1):
            for i in dl.tile(offsets[g], offsets[g + 1], block_size=64):
                acc = dl.zeros([i, b.size(1)])
                for k in dl.tile(i.end - offsets[g], block_size=64):
                    acc = dl.dot(a[i, k], b[k, :], acc=acc)
                out[i, :] = acc
        return out

    counts = [300, 0, 64, 130, 1]
    a, b = randn(495, 304).sign().half(), randn(304, 64).sign().half()
    offsets = torch.tensor([0, *counts], device=a.device).cumsum(0).int()
    got = scheduled(running_products, a, b, offsets, has=["of_pair_"], tensor_cores=1, transposed=0)
    ends = torch.tensor([min(i // 64 * 64 + 64, n) for n in counts for i in range(n)])
    kept = (torch.arange(304) < ends[:, None]).to(a.device)
    assert_close(got, (a.float() * kept) @ b.float(), rtol=0, atol=0)


def test_threads_that_hold_only_padding_hand_nothing_over(scheduled, randn):
    a, b = randn(20, 328).sign().half(), randn(328, 40).sign().half()
    config = {"block_sizes": [32, 64, 64], "cluster": 4, "transposed": 0, "threads": 128}
    got = scheduled(shifted_product, a, b, has=["&& thread < 64)"], **config)
    assert_close(got.float(), a.float() @ b.float() + 3, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("m", "n", "config", "is_paired"),
    [
        (200, 360, {"block_sizes": [64, 128, 64], "max_stages": 2}, True),
        (136, 232, {"block_sizes": [64, 64, 64], "persistent": 0}, True),
        (136, 136, {"block_sizes": [64, 64, 64]}, False),
    ],
    ids=str,
)
def test_pairs_of_blocks_fetch_common_tiles_once(m, n, config, is_paired, scheduled, randn):
    a, b = randn(m, 200).sign().half(), randn(200, n).sign().half()
    texts = {"has" if is_paired else "lacks": ["tma_multicast", "barrier_arrive_in"]}
    got = scheduled(shifted_product, a, b, **texts, multicast=1, cluster=1, transposed=0, **config)
    assert_close(got.float(), a.float() @ b.float() + 3, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_pair_only_if_their_loops_are_in_step(causal, scheduled, randn):
    q, k, v = (randn(1, 2, 250, 64, dtype=torch.float16) for _ in range(3))
    texts = {"lacks" if causal else "has": ["tma_multicast"]}
    config = {"block_sizes": [64, 64], "cluster": 1, "multicast": 1}
    got = scheduled(ops.flash_attention, q, k, v, causal, **texts, **config)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    assert_close(got.float(), want, rtol=0, atol=4e-3)


def scaled_by_counter(a, b, counts):
    out = torch.empty(a.size(0), b.size(1), device=a.device)
    for i, j in dl.tile(out.size()):
        scale = counts[0, i].to(a.dtype)
        acc = dl.zeros([i, j])
        for k in dl.tile(a.size(1)):
            acc = dl.dot(a[i, k] * scale[:, None], b[k, j], acc=acc)
        out[i, j] = acc
        dl.atomic_add(counts, [1, i], 1)
    return out


def test_no_loop_is_split_where_one_block_would_load_for_all(scheduled, randn):
    a, b = randn(64, 512, dtype=torch.float16), randn(512, 64, dtype=torch.float16)
    counts = torch.full([2, 64], 2, device=a.device)
    out = scheduled(scaled_by_counter, a, b, counts, block_sizes=[64, 64, 64], cluster=2)
    torch.testing.assert_close(out, 2 * a.float() @ b.float(), atol=1e-2, rtol=1e-3)


def test_no_loop_is_split_that_reads_what_the_kernel_overwrites(scheduled, randn):
    def consume(x, w):
        out = x.new_empty([x.size(0), w.size(1)])
        for i in dl.tile(x.size(0), block_size=16):
            acc = dl.zeros([i, w.size(1)])
            for k in dl.tile(x.size(1), block_size=64):
                acc = dl.dot(x[i, k], w[k, :], acc=acc)
            out[i, :] = acc
            x[i, :] = 0
        return out

    x, w = randn(32, 512).sign().half(), randn(512, 64).sign().half()
    assert torch.equal(scheduled(consume, x.clone(), w, cluster=4, transposed=0), x @ w)


def test_an_empty_group_loads_no_inner_bound(scheduled, randn):
    def grouped(a, w, offsets, experts, columns):
        out = a.new_zeros([a.size(0), w.size(2)])
        for g in dl.grid(experts.size(0)):
            for i in dl.tile(offsets[g], offsets[g + 1]):
                for j in dl.tile(columns[experts[g]]):
                    out[i, j] = dl.dot(a[i, :], w[experts[g], :, j])
        return out

    a, w = randn(100, 64).sign().half(), randn(2, 64, 64).sign().half()
    tables = [[0, 50, 50, 100], [0, -(2**30), 1], [64, 32]]
    got = scheduled(grouped, a, w, *(torch.tensor(it, device=a.device) for it in tables))
    assert torch.equal(got, torch.cat([a[:50] @ w[0], F.pad(a[50:] @ w[1, :, :32], [0, 32])]))
