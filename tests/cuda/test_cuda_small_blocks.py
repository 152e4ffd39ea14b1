"""Blocks without producers, whose own threads start TMA."""

import pytest
import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl
from deuteron import ops
from deuteron.bench.accuracy import Gate

pytestmark = pytest.mark.cuda_only

ALONE = {"producers": 0, "lacks": ["warp < 4"]}


@pytest.fixture
def signs(randn):
    return lambda *shape: randn(*shape).sign().half()


@pytest.mark.parametrize(
    ("config", "lead"),
    [
        ({"max_stages": 3, "threads": 256}, 1),
        ({"max_stages": 2, "persistent": 1}, 0),
        ({"max_stages": 3, "overlap": 0, "cluster": 2}, 2),
    ],
)
def test_a_product_fills_as_far_ahead_as_slots_are_free(config, lead, scheduled, signs):
    c, a, b = signs(200, 136), signs(200, 328), signs(328, 136)
    config = {"block_sizes": [128, 64, 64], "transposed": 0, "cluster": 1, **ALONE, **config}
    got = scheduled(ops.addmm, c, a, b, has=["tma_load", f"lead_0 = {lead};"], **config)
    assert torch.equal(got.float(), c + a.float() @ b.float())


@pytest.mark.parametrize(("threads", "stages"), [(128, 1), (128, 3), (256, 2)])
def test_attention_with_its_second_dot_put_off(threads, stages, scheduled, randn):
    q, k, v = (randn(1, 2, 330, 64, dtype=torch.bfloat16) for _ in range(3))
    config = {"block_sizes": [threads // 2, 64], "threads": threads, "max_stages": stages}
    got = scheduled(ops.flash_attention, q, k, v, True, has=["wgmma_wait<1>"], **ALONE, **config)
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert Gate(want, torch.bfloat16).objection(got) is None


@pytest.mark.parametrize("keys", [128, 1024])
def test_the_first_tiles_of_all_rings_start_before_any_wait_for_one(keys):
    q, k = (torch.empty(4, 48, n, 64, dtype=torch.bfloat16, device="meta") for n in (128, keys))
    config = deuteron.Config(block_sizes=[64, 128], producers=0)
    code = ops.flash_attention.bind((q, k, k)).to_code("cuda", "sm_90a", config=config)
    start = code.split("__global__")[1].split("_next_0.phase")[0]
    assert all(f"{name}_map_0, smem" in start for name in "qkv")


def test_a_start_that_the_loop_carries_is_fetched_in_its_own_turn(scheduled, signs):
    def chased(a, b, links):
        out = a.new_empty([a.size(0), b.size(2)])
        for i in dl.tile(a.size(0), block_size=64):
            acc = dl.zeros([i, b.size(2)], dtype=torch.float32)
            page = links[0]
            for k in dl.tile(a.size(1), block_size=64):
                acc = dl.dot(a[i, k], b[page, :, :], acc=acc)
                page = links[page]
            out[i, :] = acc
        return out

    a, b = signs(70, 256), signs(3, 64, 64)
    links = torch.tensor([2, 0, 1], dtype=torch.int32, device=a.device)
    got = scheduled(chased, a, b, links, has=["b_map"], transposed=0, cluster=1, **ALONE)
    assert torch.equal(got.float(), a.float() @ b[[2, 1, 0, 2]].flatten(0, 1).float())


def test_a_table_is_not_read_beyond_the_end_of_its_loop(scheduled, signs):
    def paged(a, b, pages, lengths):
        out = a.new_empty([pages.size(0), a.size(0), b.size(2)])
        for s in dl.grid(pages.size(0)):
            acc = dl.zeros([a.size(0), b.size(2)], dtype=torch.float32)
            for k in dl.grid(lengths[s]):
                acc = dl.dot(a[:, :], b[pages[s, k], :, :], acc=acc)
            out[s, :, :] = acc
        return out

    a, b, lengths = signs(64, 64), signs(3, 64, 64), [1, 0, 5]
    pages = torch.arange(15, device=a.device).view(3, 5) % 3
    args = a, b, pages, torch.tensor(lengths, device=a.device)
    got = scheduled(paged, *args, has=["k_ahead"], transposed=0, cluster=1, **ALONE)
    for s, length in enumerate(lengths):
        assert torch.equal(got[s].float(), a.float() @ b[pages[s, :length]].float().sum(0))


@pytest.mark.parametrize("keys", [64, 200])
def test_a_long_chain(keys, randn):
    q, k, v, g = (randn(1, 2, n, 64, dtype=torch.bfloat16) for n in (200, keys, keys, 200))
    args = q, k, v, False
    usual = ops.flash_attention.bind(args).to_code("cuda", "sm_90a", backward=True)
    config = deuteron.Config(backward_launches=[{"producers": 0}] * usual.count("__global__"))
    kernel = deuteron.kernel(ops.flash_attention.fn, config=config)
    assert "warp < 4" not in kernel.bind(args).to_code("cuda", "sm_90a", backward=True)
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    F.scaled_dot_product_attention(*wide).backward(g.double())
    gate = Gate([x.grad for x in wide], torch.bfloat16)
    assert gate.objection(list(kernel.vjp(args, g, wrt=[0, 1, 2])[:3])) is None


def test_other_gpus_ignore_the_hint():
    bound = ops.gemm.bind((torch.empty(512, 512, dtype=torch.float16, device="meta"),) * 2)
    hinted = bound.to_code("cuda", "sm_80", config=deuteron.Config(producers=0))
    assert hinted == bound.to_code("cuda", "sm_80")


@pytest.mark.parametrize(
    ("batch", "length", "config", "has_producers"),
    [
        (4, 128, {}, False),
        (4, 128, {"producers": 1}, True),
        (4, 1024, {}, True),
        (64, 128, {}, True),
    ],
)
def test_few_items_of_one_step_need_no_producers(batch, length, config, has_producers):
    q = torch.empty(batch, 48, length, 64, dtype=torch.bfloat16, device="meta")
    code = ops.flash_attention.bind((q, q, q)).to_code("cuda", "sm_90a", config=config)
    assert ("warp < 4" in code) == has_producers
