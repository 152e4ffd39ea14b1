"""Reductions through registers, warps, blocks, clusters and loops."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only

SCHEDULES = {
    "warps": ({"block_sizes": [4], "threads": 128, "tiled_slices": 0}, []),
    "block": (
        {"block_sizes": [1], "threads": 256, "cluster": 1, "tiled_slices": 0},
        ["named_sync"],
    ),
    "cluster": ({"block_sizes": [1], "threads": 64, "cluster": 4, "tiled_slices": 0}, ["send<"]),
    "loop": (
        {"block_sizes": [1], "threads": 64, "tiled_slices": 1, "slice_block": 512, "prefetch": 0},
        ["+= 512"],
    ),
}
each_schedule = pytest.mark.parametrize(("config", "has"), SCHEDULES.values(), ids=SCHEDULES)


@each_schedule
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_softmax_with_infinities(config, has, dtype, scheduled, randn):
    x = randn(6, 2504, dtype=dtype)
    x[0, :2000] = -math.inf
    x[1] = -math.inf
    x[2, 77] = math.nan
    x[3] += 30000
    got = scheduled(ops.softmax, x, has=[*has, "global_load<4>"], **config)
    assert_close(got, x.float().softmax(1).to(dtype), equal_nan=True)


@each_schedule
def test_two_dependent_reductions_on_an_odd_row(config, has, scheduled, randn):
    x, weight, bias = randn(5, 2501) + 3, randn(2501), randn(2501)
    got = scheduled(ops.layer_norm, x, weight, bias, has=has, lacks=["global_load"], **config)
    assert_close(got, F.layer_norm(x, [2501], weight, bias))


@each_schedule
def test_reductions_of_wide_and_narrow_integers(config, has, scheduled, randn):
    def extremes(x, small):
        total = x.new_empty([x.size(0)])
        lowest = small.new_empty([x.size(0)])
        for rows in dl.tile(x.size(0)):
            total[rows] = x[rows, :].sum(1)
            lowest[rows] = small[rows, :].amin(1)
        return total, lowest

    x, small = (randn(5, 2504) * 2**40).long(), (randn(5, 2504) * 20).to(torch.int8)
    assert_close(scheduled(extremes, x, small, has=has, **config), (x.sum(1), small.amin(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_all_threads_agree_on_the_sign_of_a_zero(dtype, scheduled, randn):
    def inverted_extremes(x):
        tops, bottoms = torch.empty_like(x), torch.empty_like(x)
        for r in dl.grid(x.size(0)):
            tops[r, :], bottoms[r, :] = 1 / x[r, :].amax(0), 1 / x[r, :].amin(0)
        return tops, bottoms

    tops, bottoms = scheduled(inverted_extremes, randn(2, 256, dtype=dtype) * 0, threads=64)
    assert tops.isposinf().all() and bottoms.isneginf().all()


def test_softmax_exchanges_once_in_a_cluster(scheduled, randn):
    x = randn(1, 131072, dtype=torch.float16)
    got = scheduled(ops.softmax, x, has=["__cluster_dims__", "merge_totals"], lacks=["named_sync"])
    assert_close(got, x.float().softmax(1).half())


def test_a_cluster_shares_the_loops_of_a_very_long_softmax(scheduled, randn):
    x = randn(1, 1_200_004) * 4
    x[0, :300_000] = -math.inf
    got = scheduled(ops.softmax, x, has=["__cluster_dims__", "for (i32"])
    assert_close(got, x.double().softmax(1).float(), rtol=1e-4, atol=0)


def test_a_cluster_takes_whole_softmaxes_in_turn(scheduled, randn):
    def in_turn(x):
        out = torch.empty_like(x)
        for b in dl.grid(x.size(0)):
            for row in dl.grid(x.size(1)):
                out[b, row, :] = x[b, row, :].softmax(0)
        return out

    x = randn(1, 70, 8196)
    got = scheduled(in_turn, x, has=["send<", "merge_totals"], cluster=4, tiled_slices=0)
    assert_close(got, x.softmax(2))


def test_a_row_too_long_for_a_cluster_becomes_a_loop(scheduled, randn):
    def row_sums(x):
        out = x.new_empty([x.size(0)])
        for r in dl.tile(x.size(0)):
            out[r] = x[r, :].sum(1)
        return out

    x = randn(1, 3_000_001)
    assert_close(scheduled(row_sums, x, has=["for (i32"]), x.sum(1), rtol=0, atol=0.02)


def test_a_cluster_shares_out_columns(scheduled, randn):
    x = randn(3000, 24)
    got = scheduled(ops.sum, x, 0, has=["send<"], cluster=4, threads=128)
    assert_close(got, x.sum(0), rtol=0, atol=1e-3)


def three_passes(x):
    out = torch.empty_like(x)
    for rows in dl.tile(x.size(0)):
        total, square = dl.zeros([rows]), dl.zeros([rows])
        for columns in dl.tile(x.size(1)):
            total = total + x[rows, columns].sum(1)
        mean = total[:, None] / x.size(1)
        for columns in dl.tile(x.size(1)):
            square = square + (x[rows, columns] - mean).square().sum(1)
        for columns in dl.tile(x.size(1)):
            out[rows, columns] = (x[rows, columns] - mean) * (square / x.size(1)).rsqrt()[:, None]
    return out


@pytest.mark.parametrize("shape", [(1, 2**22), (8, 131072), (32, 131072)], ids=str)
def test_a_cluster_shares_out_every_pass_over_few_rows(shape):
    code = deuteron.kernel(three_passes).bind((torch.empty(shape),)).to_code("cuda", "sm_90a")
    body = code.split("__global__")[1]
    assert "__cluster_dims__" in body
    assert max(map(int, re.findall(r"f32 \w+\[(\d+)\];", body))) <= 64


@pytest.mark.parametrize("blocks", [[1, 2048, 4096, 1024], [2, 1000, 256, 3000], [4, 64, 2048, 8]])
def test_loops_of_different_blocks_in_one_cluster(blocks, scheduled, randn):
    x = randn(min(blocks[0], 3), 9004) + 3
    got = scheduled(three_passes, x, has=["send<"], block_sizes=blocks, cluster=4, threads=32)
    assert_close(got, F.layer_norm(x, [9004], eps=0), rtol=0, atol=1e-4)


def test_a_cluster_shares_out_one_axis_of_a_tile(scheduled, randn):
    def spread(x, y):
        out, outer = torch.empty_like(y), x.new_empty([x.size(0), 512, 4])
        for r in dl.grid(x.size(0)):
            total = x[r, :].sum(0)
            out[r, :] = y[r, :] * total
            outer[r, :, :] = x[r, :512][:, None] * y[r, :4][None, :] + total
        return out, outer

    x, y = randn(2, 4096).mul(4).round(), randn(2, 3000).mul(4).round()
    total = x.sum(1, keepdim=True)
    want = y * total, x[:, :512, None] * y[:, None, :4] + total[:, None]
    got = scheduled(spread, x, y, has=["send<"], cluster=4, threads=32, tiled_slices=0)
    assert_close(got, want)


def test_blocks_of_a_cluster_do_not_race_on_a_row_in_place(scheduled, randn):
    def relative(x):
        for rows in dl.tile(x.size(0)):
            values = x[rows, :]
            x[rows, :] = (values - x[rows, 0][:, None]) / values.amax(1, keepdim=True)

    x = randn(3, 4096)
    want = (x - x[:, :1]) / x.amax(1, keepdim=True)
    scheduled(relative, x, lacks=["__cluster_dims__"], cluster=4)
    assert_close(x, want)


@pytest.mark.parametrize("threads", [32, 256])
def test_a_scalar_reduction_reaches_every_lane_of_a_carry(threads, scheduled, randn):
    def shifted(x, y):
        sums, tops = torch.empty_like(y), torch.empty_like(y)
        for r in dl.grid(x.size(0)):
            total, top = y[r, :], y[r, :]
            for k in dl.tile(x.size(1), block_size=512):
                total = total + x[r, k].sum(0)
                top = torch.maximum(top, x[r, k].amax(0))
            sums[r, :], tops[r, :] = total, top
        return sums, tops

    x, y = randn(2, 1500).mul(4).round(), randn(2, 70).mul(20).round()
    want = y + x.sum(1, keepdim=True), y.maximum(x.amax(1, keepdim=True))
    assert_close(scheduled(shifted, x, y, threads=threads), want, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [32, 256])
def test_a_running_sum_counts_its_start_once(threads, scheduled, randn):
    def decayed(x):
        out = x.new_empty([x.size(0)])
        for rows in dl.tile(x.size(0)):
            total = dl.full([rows], 100.0)
            for columns in dl.tile(x.size(1), block_size=1024):
                total = total * 0.5 + x[rows, columns].sum(1)
            out[rows] = total
        return out

    x = randn(3, 2500)
    want = torch.full_like(x[:, 0], 100.0)
    for part in x.split(1024, 1):
        want = want * 0.5 + part.sum(1)
    got = scheduled(decayed, x, block_sizes=[1], threads=threads)
    assert_close(got, want, rtol=0, atol=1e-4)


def test_a_growing_sum_is_not_carried_in_parts_that_cancel(scheduled, randn):
    def recurrence(x, gain):
        out = x.new_empty([x.size(0)])
        for i in dl.tile(x.size(0), block_size=1):
            acc = dl.zeros([i])
            for t in dl.grid(x.size(1)):
                acc = acc * gain[t] + x[i, t, :].sum(-1)
            out[i] = acc
        return out

    x = torch.ones_like(randn(2, 40, 128))
    x[:, :, 64:] = -1
    x[:, -1, 0] = 6
    assert scheduled(recurrence, x, x.new_full([40], 2)).tolist() == [5, 5]


def test_a_sum_that_only_shrinks_is_carried_in_parts():
    @deuteron.kernel(config=deuteron.Config(threads=32, cluster=1, prefetch=0))
    def fading(x, levels):
        out = x.new_empty([x.size(0)])
        for i in dl.grid(x.size(0)):
            top, total = levels[0], dl.zeros([])
            for t in dl.grid(x.size(1)):
                new_top = torch.maximum(top, levels[t])
                total, top = total * torch.exp(top - new_top) + x[i, t, :].sum(), new_top
            out[i] = total
        return out

    code = fading.bind((torch.ones(2, 40, 128), torch.ones(40))).to_code("cuda", "sm_90a")
    body = code.split("__global__")[1].split("#pragma nv_diag_suppress")[0]
    in_loop = body[body.index("for (i32 t") : body.index("\n  }\n", body.index("for (i32 t"))]
    assert "shuffle" in body and "shuffle" not in in_loop


def test_a_load_sees_what_other_threads_stored(scheduled, randn):
    def mirrored(x, scratch):
        out = torch.empty_like(x)
        for row in dl.grid(x.size(0)):
            scratch[row, :] = x[row, :] * 2
            out[row, :] = scratch[row, 1023 - dl.arange(1024)]
        return out

    x = randn(3, 1024)
    got = scheduled(mirrored, x, torch.zeros_like(x), has=["named_sync"], threads=256)
    assert_close(got, x.flip(1) * 2)


@pytest.mark.parametrize("gap", [256, 255, 1])
def test_stores_need_a_barrier_only_where_they_may_meet(gap, scheduled, randn):
    def twice(x, gap: dl.constexpr):
        out = x.new_zeros([x.size(0), 512])
        for row in dl.grid(x.size(0)):
            out[row, :256] = x[row, :]
            out[row, gap : gap + 256] = -x[row, :]
        return out

    x, want = randn(3, 256), randn(3, 512).zero_()
    want[:, :256], want[:, gap : gap + 256] = x, -x
    texts = {"lacks" if gap == 256 else "has": ["named_sync"]}
    assert torch.equal(scheduled(twice, x, gap, launch=-2, threads=128, **texts), want)


def test_rows_that_lie_apart_in_one_iteration_meet_in_the_next(scheduled, randn):
    def handed_on(x):
        for b in dl.grid(x.size(0)):
            for row in range(x.size(1) - 1):
                x[b, row + 1, :] = x[b, row, 255 - dl.arange(256)]
        return x

    x = randn(2, 4, 256)
    want = torch.stack([x[:, 0], x[:, 0].flip(1)] * 2, dim=1)
    assert torch.equal(scheduled(handed_on, x, has=["named_sync"], threads=256), want)


def test_a_transpose_is_coalesced_on_both_sides(scheduled, randn):
    def transposed(x):
        out = x.new_empty([x.size(1), x.size(0)])
        for i, j in dl.tile(x.size()):
            out[j, i] = x[i, j].T
        return out

    x = randn(200, 136, dtype=torch.bfloat16)
    has = ["global_load<4>", "global_store<4>", "shared_"]
    assert torch.equal(scheduled(transposed, x, has=has, block_sizes=[64, 64]), x.T)


def test_rows_of_run_time_length_stay_on_chip(randn):
    kernel = deuteron.kernel(ops.softmax.fn, static_shapes=False)
    for length in (4, 128, 132, 512, 2048, 2052, 4096, 4100, 16384, 16388):
        x = randn(3, length)
        assert_close(kernel(x), x.softmax(1))
    assert kernel.variant_count == 2
    assert "<= 16384" in kernel.bind((x,)).to_code("cuda", "sm_90a")
