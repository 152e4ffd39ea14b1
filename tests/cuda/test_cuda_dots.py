"""Dots through rings, wgmma and overlapped loops, in kernels that no operator has."""

import math

import pytest
import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only

F16, BF16 = torch.float16, torch.bfloat16
FAST = ["tma_load", "wgmma_shared"]


def assert_near(got, want, tolerance=1e-2):
    assert got.shape == want.shape
    assert (got.double() - want.double()).abs().max() <= tolerance * want.abs().max()


def column_major(x):
    return x.T.contiguous().T


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"block_sizes": [128, 256, 64], "threads": 256},
        {"block_sizes": [256, 64, 128], "threads": 256, "l2_group": 1},
        {"block_sizes": [192, 128, 64], "threads": 384, "max_stages": 2},
        {"block_sizes": [16, 16, 16], "threads": 128, "persistent": 0},
        {"block_sizes": [128, 32, 32], "threads": 128, "overlap": 0, "max_stages": 1},
    ],
    ids=str,
)
def test_gemm_under_each_kind_of_schedule(config, transposed, scheduled, randn):
    a, b = randn(328, 200, dtype=F16), randn(200, 264, dtype=F16)
    a, b = (column_major(a), b) if transposed else (a, column_major(b))
    got = scheduled(ops.gemm, a, b, has=FAST, tensor_cores=1, **config)
    assert_near(got, a.float() @ b.float(), 1e-3)


def test_unaligned_operands_still_use_wgmma(scheduled, randn):
    a, b = column_major(randn(131, 67, dtype=BF16)), randn(67, 77, dtype=BF16)
    got = scheduled(ops.gemm, a, b, has=["wgmma_shared"], lacks=["tma_"], tensor_cores=1)
    assert_near(got, a.float() @ b.float())


def test_older_gpus_get_no_hopper_instructions(scheduled, randn, monkeypatch):
    monkeypatch.setenv("DEUTERON_ARCH", "sm_80")
    a, b = randn(72, 64, dtype=BF16), randn(64, 80, dtype=BF16)
    got = scheduled(ops.gemm, a, b, lacks=["tma_", "wgmma"], target="sm_80")
    assert_near(got, a.float() @ b.float())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("d", "config", "has"),
    [
        (128, {"block_sizes": [128, 128], "threads": 256}, ["wgmma_wait<1>", "named_arrive"]),
        (64, {"block_sizes": [192, 128], "threads": 384}, ["wgmma_wait<1>", "named_arrive"]),
        (96, {"block_sizes": [128, 64], "threads": 128, "max_stages": 1}, ["wgmma_wait<1>"]),
        (24, {"block_sizes": [64, 32], "threads": 128, "overlap": 0}, []),
        (256, {}, ["wgmma_wait<1>"]),
    ],
    ids=str,
)
def test_attention_under_each_kind_of_schedule(d, config, has, causal, scheduled, randn):
    q, k, v = (randn(1, 424, 2, d, dtype=BF16).transpose(1, 2) for _ in range(3))
    has = [*FAST, "wgmma_registers", "tma_store", *has]
    got = scheduled(ops.flash_attention, q, k, v, causal, has=has, **config)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    assert_near(got, want)


def test_attention_with_huge_scores_in_some_rows(scheduled, randn):
    q, k, v = (randn(1, 1, 424, 64, dtype=BF16) for _ in range(3))
    q[:, :, ::5] *= 1e20
    got = scheduled(ops.flash_attention, q, k, v, block_sizes=[128, 128], threads=256, has=FAST)
    assert_near(got, (q.double() @ k.double().mT / 8).softmax(-1) @ v.double())


def test_attention_on_computed_queries_and_run_time_lengths(scheduled, randn):
    def attend(q, k, v, lengths, scale):
        out = torch.empty_like(q)
        for b, i in dl.tile([q.size(0), q.size(1)], block_size=[1, None]):
            query = q[b.begin, i, :] * scale
            top = dl.full([i], float("-inf"))
            total = dl.full([i], 1.0)
            acc = dl.zeros([i, q.size(2)])
            for j in dl.tile(lengths[b.begin]):
                scores = dl.dot(query, k[b.begin, j, :].T)
                new_top = torch.maximum(top, scores.amax(1))
                weights = torch.exp2(scores - new_top[:, None])
                alpha = torch.exp2(top - new_top)
                total = total * alpha + weights.sum(1)
                acc = dl.dot(weights.to(v.dtype), v[b.begin, j, :], acc=acc * alpha[:, None])
                top = new_top
            out[b.begin, i, :] = acc / total[:, None]
        return out

    q, k, v = (randn(4, 200, 64, dtype=BF16) for _ in range(3))
    lengths = [200, 0, 131, 3]
    want = torch.zeros_like(q).float()
    for b, n in enumerate(lengths):
        k[b, n:] = v[b, n:] = math.nan
        want[b] = (q[b].float() @ k[b, :n].float().T * math.log(2) / 8).softmax(1) @ v[
            b, :n
        ].float()
    args = q, k, v, torch.tensor(lengths, device=q.device), 0.125
    got = scheduled(attend, *args, has=[*FAST, "wgmma_wait<1>"], block_sizes=[128, 64], threads=256)
    assert_near(got, want)


@pytest.mark.parametrize("transposed", [False, True])
def test_what_lies_past_the_end_of_a_loop_stays_out(transposed, scheduled, randn):
    def leading(a, b, depth):
        out = a.new_empty([a.size(0), 72], dtype=torch.float32)
        for i, j in dl.tile(out.size()):
            acc = dl.full([i, j], 1.0)
            for k in dl.tile(depth):
                acc = dl.dot(a[i, k], b[k, j], acc=acc)
            out[i, j] = acc
        return out

    for depth in (0, 70):
        a, b = randn(136, 128, dtype=F16), randn(128, 96, dtype=F16)
        a[:, depth:] = b[depth:] = b[:, 72:] = math.nan
        a, b = (column_major(a), column_major(b)) if transposed else (a, b)
        got = scheduled(leading, a, b, depth, has=FAST, block_sizes=[128, 64, 64], threads=256)
        assert_near(got, 1 + a[:, :depth].float() @ b[:depth, :72].float(), 1e-5)


def test_a_store_stops_where_its_loop_does(scheduled, randn):
    def corner(a, b, out):
        for i, j in dl.tile([100, 40]):
            out[i, j] = dl.dot(a[i, :], b[:, j])

    a, b, out = randn(128, 64, dtype=F16), randn(64, 64, dtype=F16), randn(128, 64, dtype=F16)
    want = out.clone()
    want[:100, :40] = (a.float() @ b.float())[:100, :40]
    scheduled(corner, a, b, out, has=FAST, lacks=["tma_store"], tensor_cores=1)
    assert_near(out, want, 1e-3)


def test_two_dots_share_an_operand(scheduled, randn):
    def gated(x, gate, up):
        out = x.new_empty([x.size(0), gate.size(0)])
        for i, j in dl.tile(out.size()):
            a = dl.zeros([i, j])
            b = dl.zeros([i, j])
            for k in dl.tile(x.size(1)):
                rows = x[i, k]
                a = dl.dot(rows, gate[j, k].T, acc=a)
                b = dl.dot(rows, up[j, k].T, acc=b)
            out[i, j] = F.silu(a) * b
        return out

    x, gate, up = (
        randn(200, 136, dtype=BF16),
        randn(144, 136, dtype=BF16),
        randn(144, 136, dtype=BF16),
    )
    got = scheduled(gated, x, gate, up, has=[*FAST, "wgmma_wait<2>", "tma_store"], transposed=0)
    assert_near(got, F.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T))


def test_a_chain_of_dots_with_more_rings_than_producers(scheduled, randn):
    def chain(x, w):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0)):
            rows = x[i, :]
            for layer in dl.static_range(5):
                rows = torch.tanh(dl.dot(rows, w[layer, :, :])).to(x.dtype)
            out[i, :] = rows
        return out

    x, w = randn(328, 64, dtype=F16), randn(5, 64, 64, dtype=F16) / 8
    want = x
    for layer in w:
        want = torch.tanh(want.float() @ layer.float()).half()
    assert_near(scheduled(chain, x, w, has=[*FAST, "wgmma_registers"]), want)


@pytest.mark.parametrize("threads", [128, 384])
def test_epilogues_that_leave_the_accumulators_layout(threads, scheduled, randn):
    def summarise(a, b, c):
        flipped = a.new_empty([b.size(1), a.size(0)])
        tops = c.new_empty([b.size(1)])
        for j in dl.tile(b.size(1)):
            top = dl.full([j], float("-inf"))
            for i in dl.tile(a.size(0)):
                product = dl.dot(a[i, :], b[:, j]) + c[i, j]
                flipped[j, i] = product.T
                top = torch.maximum(top, product.amax(0))
            tops[j] = top
        return flipped, tops

    a, b, c = randn(328, 48, dtype=F16), randn(48, 72, dtype=F16), column_major(randn(328, 72)) - 50
    flipped, tops = scheduled(summarise, a, b, c, has=FAST, threads=threads, tensor_cores=1)
    want = a.float() @ b.float() + c
    assert_near(flipped, want.T, 1e-3)
    assert_near(tops, want.amax(0), 1e-5)


def test_gathered_rows_and_a_dot_in_a_branch(scheduled, randn):
    def routed(x, order, w, live):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0), block_size=64):
            acc = dl.zeros([i, x.size(1)])
            if live[i.id]:
                acc = dl.dot(x[order[i], :], w[i.id, :, :])
            out[i, :] = acc
        return out

    x, w = randn(320, 64, dtype=F16), randn(5, 64, 64, dtype=F16)
    order = torch.randperm(320).to(x.device)
    live = torch.tensor([True, False, True, True, False], device=x.device)
    want = x[order].float().view(5, 64, 64) @ w.float() * live[:, None, None]
    got = scheduled(routed, x, order, w, live, has=FAST, tensor_cores=1)
    assert_near(got, want.view(320, 64), 1e-3)


def test_an_operand_that_the_kernel_writes_is_not_fetched_ahead(scheduled, randn):
    def power(x, w):
        for i in dl.tile(x.size(0)):
            for _ in range(3):
                x[i, :] = dl.dot(x[i, :], w[:, :])

    x, w = randn(136, 64, dtype=F16), randn(64, 64, dtype=F16) / 8
    want = x
    for _ in range(3):
        want = (want.float() @ w.float()).half()
    scheduled(power, x, w, has=FAST, lacks=["x_map"], tensor_cores=1)
    assert_near(x, want)


def test_a_long_slice_as_the_inner_dimension(scheduled, randn):
    def gram(x):
        out = x.new_empty([x.size(0), x.size(0)])
        for i, j in dl.tile(out.size()):
            out[i, j] = x[i, :] @ x[j, :].T
        return out

    x = randn(72, 2056, dtype=BF16)
    assert_near(scheduled(gram, x, has=FAST), x.float() @ x.float().T)


def test_a_batch_of_dots_in_one_tile(scheduled, randn):
    def batched(a, b):
        out = a.new_empty([a.size(0), a.size(1), b.size(2)])
        for n, i, j in dl.tile(out.size()):
            out[n, i, j] = torch.bmm(a[n, i, :], b[n, :, j])
        return out

    a, b = randn(5, 72, 40, dtype=F16), randn(5, 40, 24, dtype=F16)
    want = a.float() @ b.float()
    assert_near(scheduled(batched, a, b, has=FAST, tensor_cores=1), want, 1e-3)
    assert_near(scheduled(batched, a, b, block_sizes=[2, 16, 16]), want, 1e-3)


@pytest.mark.parametrize("blocks", [[192, 256, 64], [256, 256, 64], [64, 512, 16], [512, 16, 64]])
def test_block_sizes_beyond_wgmma_still_compile(blocks):
    a = torch.empty(8192, 512, dtype=F16, device="meta")
    config = deuteron.Config(block_sizes=blocks, threads=384)
    assert ".entry gemm" in deuteron.kernel(ops.gemm.fn, config=config).bind((a, a.T)).to_code(
        "ptx", "sm_90a"
    )


def test_block_sizes_that_cannot_fit_are_explained():
    a = torch.empty(4096, 4096, dtype=F16, device="meta")
    kernel = deuteron.kernel(ops.gemm.fn, config=deuteron.Config(block_sizes=[64, 64, 2048]))
    with pytest.raises(deuteron.Error, match=r"(?s)_gemm.py.*shared memory.*smaller block sizes"):
        kernel.bind((a, a)).to_code("cuda", "sm_90a")


def test_a_nan_stays_in_its_row_of_a_softmax_with_a_huge_shift(scheduled, randn):
    def attention(q, k, v, bias):
        out = torch.empty_like(q)
        for i in dl.tile(q.size(0), block_size=64):
            top, total, acc = dl.full([i], float("-inf")), dl.zeros([i]), dl.zeros([i, v.size(1)])
            for j in dl.tile(k.size(0), block_size=64):
                s = dl.dot(q[i, :], k[j, :].T) * 0.125 + bias[j][None, :]
                new_top = torch.maximum(top, s.amax(1))
                p, rescale = torch.exp(s - new_top[:, None]), torch.exp(top - new_top)
                total, top = total * rescale + p.sum(1), new_top
                acc = dl.dot(p.half(), v[j, :], acc=acc * rescale[:, None])
            out[i, :] = acc / total[:, None]
        return out

    q, k, v = (randn(n, 64).half() for n in (64, 128, 128))
    q[40:] = float("nan")
    bias = q.new_zeros(128, dtype=torch.float32)
    bias[:70] = torch.finfo(torch.float32).min
    want = (q.float() @ k.float().T * 0.125 + bias).softmax(1) @ v.float()
    got = scheduled(attention, q, k, v, bias)
    torch.testing.assert_close(got.float(), want, atol=4e-3, rtol=0, equal_nan=True)
