"""Loops of many dots that feed each other, as the gradients of attention have them."""

import re

import pytest
import torch

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.cuda_only

HOPPER = {"wgmma": 1, "cluster": 1}


def chain(q, k, v, g, top, shift, dq, causal: dl.constexpr = False):
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    for h, j in dl.tile(k.shape[:2], block_size=[1, None]):
        key, value = k[h.begin, j, :], v[h.begin, j, :]
        key_sum, value_sum = dl.zeros([j, k.size(2)]), dl.zeros([j, v.size(2)])
        for i in dl.tile(j.begin if causal else 0, q.size(1)):
            query, grad = q[h.begin, i, :], g[h.begin, i, :]
            p = (dl.dot(query, key.T) - top[h.begin, i][:, None]).clamp(-1, 1)
            if causal:
                p = torch.where(i.index[:, None] >= j.index[None, :], p, 0.0)
            ds = (p * (dl.dot(grad, value.T) - shift[h.begin, i][:, None])).to(q.dtype)
            dl.atomic_add(dq, [h.begin, i, slice(None)], dl.dot(ds, key))
            value_sum = dl.dot(p.to(q.dtype).T, grad, acc=value_sum)
            key_sum = dl.dot(ds.T, query, acc=key_sum)
        dk[h.begin, j, :], dv[h.begin, j, :] = key_sum, value_sum
    return dq, dk, dv


def gradients(q, k, v, g, top, shift, causal=False):
    """Small integers, so every order of the sums gives the same."""
    dtype = q.dtype
    q, k, v, g = (x.float() for x in (q, k, v, g))
    p = (q @ k.mT - top[..., None]).clamp(-1, 1)
    p = p.tril() if causal else p
    ds = p * (g @ v.mT - shift[..., None])
    return ds @ k, (ds.mT @ q).to(dtype), (p.mT @ g).to(dtype)


@pytest.fixture
def inputs(randn):
    def make(heads, queries, keys, d):
        tiles = [randn(heads, n, d).sign().bfloat16() for n in (queries, keys, keys, queries)]
        return *tiles, randn(heads, queries).round(), randn(heads, queries).round()

    return make


def check(got, want):
    assert [torch.equal(a, b) for a, b in zip(got, want, strict=True)] == [True] * len(want)


@pytest.mark.parametrize(
    ("d", "queries", "causal", "config", "has"),
    [
        (128, 200, True, {"block_sizes": [128, 64]}, ["tma_add", "top_tile", "buffer_0 ^="]),
        (64, 256, False, {"block_sizes": [128, 128]}, ["tma_add", "wgmma_wait<1>"]),
        (64, 131, False, {"block_sizes": [128, 64]}, ["bf16, 32, 1, 1>", "top_at"]),
        (24, 72, False, {"block_sizes": [128, 64]}, ["bf16, 16, 1, 1>", "atomic_add_floats"]),
        (64, 136, True, {"block_sizes": [128, 64], "overlap": 0}, ["tma_add"]),
        (40, 136, False, {"block_sizes": [64, 32], "wgmma": 0, "threads": 128}, ["mma<"]),
    ],
)
def test_five_dots(d, queries, causal, config, has, scheduled, inputs):
    args = inputs(2, queries, 200, d)
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    got = scheduled(chain, *args, dq, causal, has=has, **{**HOPPER, "threads": 256, **config})
    check(got, gradients(*args, causal))


@pytest.mark.parametrize(
    ("d", "config"), [(64, {"block_sizes": [192, 64], "threads": 384}), (256, {})]
)
def test_a_chain_left_in_plain_order_keeps_its_barriers(d, config, scheduled, inputs):
    args = inputs(1, 128, 384, d)
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    got = scheduled(chain, *args, dq, has=["wgmma_shared"], lacks=["buffer_0"], **HOPPER, **config)
    check(got, gradients(*args))


def test_the_spelling_of_the_transposes_does_not_matter(scheduled, inputs):
    def turned(q, k, v, g, top, shift, dq):
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        for j in dl.tile(k.size(0), block_size=128):
            key_sum, value_sum = dl.zeros([k.size(1), j]), dl.zeros([v.size(1), j])
            for i in dl.tile(q.size(0), block_size=64):
                p = (dl.dot(k[j, :], q[i, :].T) - top[i][None, :]).clamp(-1, 1).T
                ds = (p * (dl.dot(g[i, :], v[j, :].T) - shift[i][:, None])).to(q.dtype)
                key_sum += dl.dot(q[i, :].T, ds)
                value_sum += dl.dot(g[i, :].T, p.to(q.dtype))
                dl.atomic_add(dq, [i, slice(None)], dl.dot(k[j, :].T, ds.T).T)
            dk[j, :], dv[j, :] = key_sum.T, value_sum.T
        return dq, dk, dv

    args = [x[0] for x in inputs(1, 128, 256, 64)]
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    has = ["tma_add", "tma_store<", "wgmma_registers"]
    got = scheduled(turned, *args, dq, has=has, lacks=["buffer_1"], **HOPPER, threads=256)
    check(got, gradients(*args))


def test_groups_that_add_give_work_items(scheduled, inputs):
    def grouped(q, k, v, g, offsets, dq):
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        for b in dl.grid(offsets.size(0) - 1):
            for j in dl.tile(offsets[b], offsets[b + 1], block_size=128):
                key, value = k[j, :], v[j, :]
                key_sum, value_sum = dl.zeros([j, k.size(1)]), dl.zeros([j, v.size(1)])
                for i in dl.tile(offsets[b], offsets[b + 1], block_size=64):
                    p = dl.dot(q[i, :], key.T).clamp(-1, 1)
                    ds = (p * dl.dot(g[i, :], value.T)).to(q.dtype)
                    value_sum = dl.dot(p.to(q.dtype).T, g[i, :], acc=value_sum)
                    key_sum = dl.dot(ds.T, q[i, :], acc=key_sum)
                    dl.atomic_add(dq, [i, slice(None)], dl.dot(ds, key))
                dk[j, :], dv[j, :] = key_sum, value_sum
        return dq, dk, dv

    *args, top, _ = (x[0] for x in inputs(1, 230, 230, 64))
    lengths = [7, 0, 150, 73]
    offsets = torch.tensor([0, *lengths], device=top.device).cumsum(0).int()
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    has = ["tma_add", "first_group"]
    got = scheduled(grouped, *args, offsets, dq, has=has, **HOPPER, threads=256)
    groups = zip(*(x.split(lengths) for x in (*args, 0 * top, 0 * top)), strict=True)
    check(got, [torch.cat(parts) for parts in zip(*(gradients(*x) for x in groups), strict=True)])


def test_runs_of_blocks_with_a_mask_under_a_flag(scheduled, inputs):
    def sparse(q, k, v, g, top, shift, runs, is_full, dq):
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        for j in dl.tile(k.size(0), block_size=128):
            key, value = k[j, :], v[j, :]
            key_sum, value_sum = dl.zeros([j, k.size(1)]), dl.zeros([j, v.size(1)])
            for run in range(runs.size(0)):
                for i in dl.tile(64 * runs[run, 0], 64 * runs[run, 1], block_size=64):
                    s = dl.dot(q[i, :], key.T) - top[i][:, None]
                    p = s.clamp(-1, 1)
                    if not is_full[i.begin // 64]:
                        p = torch.where(i.index[:, None] >= j.index[None, :], p, 0.0)
                    # With `s` live as well, the registers do not allow for the branch.
                    ds = p * (dl.dot(g[i, :], value.T) - shift[i][:, None]) + (s - s.floor())
                    value_sum = dl.dot(p.to(q.dtype).T, g[i, :], acc=value_sum)
                    key_sum = dl.dot(ds.to(q.dtype).T, q[i, :], acc=key_sum)
                    dl.atomic_add(dq, [i, slice(None)], dl.dot(ds.to(q.dtype), key))
            dk[j, :], dv[j, :] = key_sum, value_sum
        return dq, dk, dv

    args = [x[0] for x in inputs(1, 256, 128, 128)]
    runs = torch.tensor([[2, 4], [0, 2]], dtype=torch.int32, device=args[0].device)
    is_full = torch.arange(4, device=runs.device) >= 2
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    config = {"has": ["tma_add", "top_tile"], "threads": 256, **HOPPER}
    check(scheduled(sparse, *args, runs, is_full, dq, **config), gradients(*args, True))


def test_three_dots_with_converted_operands(scheduled, inputs):
    def by_queries(q, k, v, g, top, shift):
        dq = torch.empty_like(q, dtype=torch.float32)
        for i in dl.tile(q.size(0), block_size=128):
            total = dl.zeros([i, q.size(1)])
            for j in dl.tile(k.size(0), block_size=64):
                key, value = k[j, :].to(q.dtype), v[j, :].to(q.dtype)
                p = (dl.dot(q[i, :], key.T) - top[i][:, None]).clamp(-1, 1)
                ds = p * (dl.dot(g[i, :], value.T) - shift[i][:, None])
                total = dl.dot(ds.to(q.dtype), key, acc=total)
            dq[i, :] = total
        return dq

    q, k, v, *rest = (x[0] for x in inputs(1, 150, 200, 64))
    narrow = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    got = scheduled(by_queries, q, *narrow, *rest, has=["wgmma_registers"], **HOPPER)
    assert torch.equal(got, gradients(q, k, v, *rest)[0])


def test_a_load_stays_behind_the_store_that_it_reads(scheduled, inputs):
    def fed_back(q, k, v, g, shift):
        dq = torch.empty_like(q, dtype=torch.float32)
        for i in dl.tile(q.size(0), block_size=64):
            total = dl.zeros([i, q.size(1)])
            for j in dl.tile(k.size(0), block_size=64):
                p = dl.dot(q[i, :], k[j, :].T).clamp(-1, 1)
                shift[i] = p.sum(1).clamp(-2, 2)
                ds = p * (dl.dot(g[i, :], v[j, :].T) - shift[i][:, None])
                total = dl.dot(ds.to(q.dtype), k[j, :], acc=total)
            dq[i, :] = total
        return dq

    *args, _, shift = (x[0] for x in inputs(1, 128, 128, 64))
    got = scheduled(fed_back, *args, shift, has=["wgmma_registers"], **HOPPER)
    q, k, v, g = (x.float() for x in args)
    p = (q @ k.T).clamp(-1, 1)
    shifts = p.view(128, 2, 64).sum(2).clamp(-2, 2).repeat_interleave(64, 1)
    assert torch.equal(got, (p * (g @ v.T - shifts)) @ k)


@pytest.mark.parametrize(("d", "queries"), [(64, 128), (128, 64)])
def test_the_model_fills_the_registers(d, queries):
    q = torch.empty(192, 4096, d, dtype=torch.bfloat16, device="meta")
    rows = torch.empty(192, 4096, device="meta")
    bound = deuteron.kernel(chain).bind((q, q, q, q, rows, rows, q.float()))
    code = bound.to_code("cuda", "sm_90a").split("__global__")[1]
    assert "__launch_bounds__(384, 1)" in code
    assert f"wgmma_shared<Operands::bf16, {queries}, 0, 0>" in code
    assert code.count("RingCursor<") == 2


def batched_chain(q, k, v, g, top, shift, dq):
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    for h, j in dl.tile(k.shape[:2]):
        key, value = k[h, j, :], v[h, j, :]
        key_sum, value_sum = dl.zeros([h, j, k.size(2)]), dl.zeros([h, j, v.size(2)])
        for i in dl.tile(q.size(1)):
            query, grad = q[h, i, :], g[h, i, :]
            p = (dl.dot(query, key.mT) - top[h, i][:, :, None]).clamp(-1, 1)
            ds = (p * (dl.dot(grad, value.mT) - shift[h, i][:, :, None])).to(q.dtype)
            dl.atomic_add(dq, [h, i, slice(None)], dl.dot(ds, key))
            value_sum = dl.dot(p.to(q.dtype).mT, grad, acc=value_sum)
            key_sum = dl.dot(ds.mT, query, acc=key_sum)
        dk[h, j, :], dv[h, j, :] = key_sum, value_sum
    return dq, dk, dv


@pytest.mark.parametrize("d", [64, 128])
def test_a_batch_axis_does_not_change_the_schedule(d):
    q = torch.empty(192, 4096, d, dtype=torch.bfloat16, device="meta")
    rows = torch.empty(192, 4096, device="meta")

    def outline(function):
        bound = deuteron.kernel(function).bind((q, q, q, q, rows, rows, q.float()))
        code = bound.to_code("cuda", "sm_90a").split("__global__")[1]
        return re.findall(r"__launch_bounds__\(.*?\)|wgmma_\w+<.*?>", code)

    assert outline(batched_chain) == outline(chain)


@pytest.mark.parametrize(
    ("blocks", "has"), [([None, 128, 64], ["tma_add"]), ([1, 128, 64], []), ([2, 16, 16], [])]
)
def test_five_batched_dots(blocks, has, scheduled, inputs):
    args = inputs(3, 72, 136, 64)
    dq = torch.zeros_like(args[0], dtype=torch.float32)
    got = scheduled(batched_chain, *args, dq, has=has, block_sizes=blocks, threads=256, **HOPPER)
    check(got, gradients(*args))
