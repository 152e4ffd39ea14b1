"""Loads beside a loop of dots that start early, and slots that serve several iterations."""

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only

PLAIN = {"wgmma": 1, "transposed": 0, "cluster": 1}


def product(a, b, i, j):
    acc = dl.zeros([i, j], dtype=torch.float32)
    for k in dl.tile(a.size(1)):
        acc = dl.dot(a[i, k], b[k, j], acc=acc)
    return acc


@pytest.fixture
def signs(randn):
    return lambda *shape: randn(*shape).sign().half()


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_whole_tile_of_the_epilogue_comes_by_a_ring(transposed, scheduled, signs):
    c, a, b = signs(200, 136), signs(200, 72), signs(72, 136)
    config = {**PLAIN, "block_sizes": [64, 64, 64], "transposed": transposed}
    got = scheduled(ops.addmm, c, a, b, has=["c_tile"], lacks=["c_at"], **config)
    assert torch.equal(got.float(), c + a.float() @ b.float())


def test_nothing_that_the_kernel_writes_is_fetched_early(scheduled, signs):
    def twice(a, b, c):
        for i, j in dl.tile(c.shape, block_size=[64, 64]):
            c[i, j] = product(a, b, i, j)
            acc = product(a, b, i, j)
            c[i, j] = acc + c[i, j] + c[i, j.begin][:, None]
        return c

    a, b = signs(70, 64), signs(64, 64)
    want = a.float() @ b.float()
    got = scheduled(twice, a, b, signs(70, 64), lacks=["c_tile"], **PLAIN)
    assert torch.equal(got.float(), 2 * want + want[:, :1])


def test_vectors_of_the_epilogue_are_loaded_before_the_loop(scheduled, signs):
    def scaled(a, b, rows, columns):
        out = a.new_empty([a.size(0), b.size(1)])
        for i, j in dl.tile(out.shape, block_size=[64, 64]):
            out[i, j] = product(a, b, i, j) * rows[i][:, None] + columns[j][None, :]
        return out

    args = a, b, rows, columns = signs(200, 72), signs(72, 136), signs(200), signs(136)
    kernel = deuteron.kernel(scaled, config=deuteron.Config(**PLAIN))
    code = kernel.bind(args).to_code("cuda", "sm_90a").split("__global__")[1]
    assert max(code.rindex("rows_at"), code.rindex("columns_at")) < code.index("wgmma_shared")
    want = a.float() @ b.float() * rows[:, None] + columns
    assert torch.equal(scheduled(scaled, *args, **PLAIN).float(), want)


@pytest.mark.parametrize("rows", [72, 40], ids=["at_the_end", "inside"])
def test_tma_takes_over_a_mask_only_at_the_end_of_a_tensor(rows, scheduled, signs):
    def masked(a, b, rows: dl.constexpr):
        out = a.new_zeros([a.size(0), b.size(1)])
        for i, j in dl.tile([200, b.size(1)], block_size=[64, 64]):
            inside = (i.index < rows)[:, None]
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(a.size(1)):
                acc = dl.dot(dl.load(a, [i, k], extra_mask=inside), b[k, j], acc=acc)
            dl.store(out, [i, j], acc + 1, extra_mask=inside)
        return out

    a, b = signs(72, 64), signs(64, 64)
    code = (
        {"has": ["tma_store"], "lacks": ["shared_load"]} if rows == 72 else {"lacks": ["tma_store"]}
    )
    got = scheduled(masked, a, b, rows, **code, launch=1, **PLAIN)
    assert torch.equal(got[:rows].float(), a[:rows].float() @ b.float() + 1)
    assert not got[rows:].any()


@pytest.mark.parametrize(("block", "cluster"), [(16, 1), (32, 2), (64, 1)])
def test_iterations_share_the_rows_of_a_slot(block, cluster, scheduled, signs, randn):
    a, w = signs(3, 4 * 336).bfloat16(), randn(72, 336).mul(999).int().to(torch.int8)
    config = {"block_sizes": [8, 64, block], "transposed": 1, "cluster": cluster}
    got = scheduled(ops.mixed_gemm, a, w, has=["k_panel"], **config)
    codes = w[:, :, None] >> 2 * torch.arange(4, device=w.device) & 3
    assert torch.equal(got, (a.float() @ (codes - 2).flatten(1).float().T).bfloat16())


def test_signed_fields_of_2_bits(scheduled, signs, randn):
    def signed_product(a, w):
        out = a.new_empty([a.size(0), w.size(1)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(w.size(0)):
                weights = torch.stack([(w[k, j] << 6) >> 6, w[k, j] >> 6], dim=1).flatten(0, 1)
                acc = dl.dot(a[i, 2 * k.begin : 2 * k.end], weights.to(a.dtype), acc=acc)
            out[i, j] = acc
        return out

    a, w = signs(3, 256).bfloat16(), randn(128, 64).mul(999).int().to(torch.int8)
    got = scheduled(signed_product, a, w, has=["(64u >>"], transposed=1)
    weights = torch.stack([(w << 6) >> 6, w >> 6], dim=1).flatten(0, 1)
    assert torch.equal(got, a.float() @ weights.float())


@pytest.mark.parametrize("wgmma", [0, 1])
@pytest.mark.parametrize(("depth", "size"), [(330, 4), (76, 8)])
def test_unaligned_operands_are_copied_ahead(depth, size, wgmma, scheduled, signs):
    a, b = signs(200, depth), signs(72, depth).T
    config = {**PLAIN, "block_sizes": [64, 64, 64], "wgmma": wgmma, "max_stages": 4}
    got = scheduled(ops.gemm, a, b, has=[f"copy_async<{size}>"], lacks=["global_load"], **config)
    assert torch.equal(got.float(), a.float() @ b.float())


def test_gathered_operands_are_copied_ahead(scheduled, randn):
    def paged(q, k, v, places, lengths):
        out = q.new_empty(q.size())
        for b, i in dl.tile(q.shape[:2], block_size=[1, 128]):
            query = q[b.begin, i, :]
            acc = dl.zeros([i, v.size(1)], dtype=torch.float32)
            for j in dl.tile(lengths[b.begin], block_size=64):
                rows = places[b.begin, j]
                acc = dl.dot(dl.dot(query, k[rows, :].T).sign().half(), v[rows, :], acc=acc)
            out[b.begin, i, :] = acc
        return out

    q, k, v = (randn(*shape, 64).sign().half() for shape in [(4, 130), (90,), (90,)])
    places, lengths = randn(4, 300).argsort() % 90, [300, 0, 3, 130]
    args = q, k, v, places, torch.tensor(lengths, device=q.device)
    has = ["copy_async<16>", "wgmma_wait<1>", "named_arrive"]
    got = scheduled(paged, *args, has=has, **PLAIN, threads=256, max_stages=3)
    for b, length in enumerate(lengths):
        rows = places[b, :length]
        want = (q[b].float() @ k[rows].float().T).sign() @ v[rows].float()
        assert torch.equal(got[b].float(), want)


def test_an_address_that_the_loop_carries_is_not_copied_ahead(scheduled, signs):
    def chased(a, b, links):
        out = a.new_empty([a.size(0), b.size(1)])
        for i in dl.tile(a.size(0), block_size=64):
            acc = dl.zeros([i, b.size(1)], dtype=torch.float32)
            rows = i.index
            for k in dl.tile(a.size(1), block_size=64):
                acc = dl.dot(a[rows, k], b[k, :], acc=acc)
                rows = links[rows]
            out[i, :] = acc
        return out

    a, b = signs(64, 128), signs(128, 64)
    links = torch.arange(64, dtype=torch.int32, device=a.device).flip(0)
    got = scheduled(chased, a, b, links, lacks=["copy_async"], **PLAIN)
    assert torch.equal(got, torch.cat([a[:, :64], a.flip(0)[:, 64:]], 1) @ b)
