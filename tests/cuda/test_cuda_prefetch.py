"""Loops without dots, whose loads run ahead and whose rows a cluster may share."""

import re

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only


def center_and_sum(x, scale, weight):
    m, n = x.size()
    out = torch.empty_like(x)
    parts = torch.empty([(m + 15) // 16, n], dtype=torch.float32, device=x.device)
    for chunk in dl.tile(m, block_size=16):
        total = dl.zeros([n], dtype=torch.float32)
        for rows in dl.tile(chunk.begin, chunk.end):
            values = x[rows, :].float() * scale[rows][:, None] * weight[None, :]
            centered = values - values.mean(1, keepdim=True)
            out[rows, :] = centered
            total = total + centered.sum(0)
        parts[chunk.id, :] = total
    return out, parts


@pytest.mark.parametrize(
    ("columns", "dtype", "config", "has"),
    [
        (1100, torch.float32, {"block_sizes": [1], "cluster": 2, "prefetch": 2}, ["++round"]),
        (333, torch.float32, {"block_sizes": [2], "cluster": 1, "prefetch": 4}, ["copy_async<4"]),
        (520, torch.bfloat16, {"block_sizes": [4], "cluster": 1, "prefetch": 1}, ["copy_async<16"]),
    ],
    ids=["cluster", "odd", "bf16"],
)
def test_rows_with_a_carried_slice(columns, dtype, config, has, scheduled, randn):
    x, scale, weight = randn(35, columns, dtype=dtype), randn(35), randn(columns)
    out, parts = scheduled(center_and_sum, x, scale, weight, has=has, threads=64, **config)
    values = x.float() * scale[:, None] * weight
    centered = values - values.mean(1, keepdim=True)
    assert_close(out, centered.to(dtype))
    assert_close(parts, torch.stack([part.sum(0) for part in centered.split(16)]))


def test_no_loop_steps_the_address_of_a_fetch():
    """ptxas 13.0 miscompiles that."""
    kernel = deuteron.kernel(center_and_sum, config=deuteron.Config(block_sizes=[2], prefetch=4))
    args = torch.empty(35, 333), torch.empty(35), torch.empty(333)
    ptx = kernel.bind(args).to_code("ptx", "sm_90a")
    targets = set(re.findall(r"cp\.async\.c\S+ \[(%r\d+)", ptx))
    assert targets and not targets & set(re.findall(r"add\.s32\s+(%r\d+), \1,", ptx))


def test_loops_in_turn_with_loaded_bounds(scheduled, randn):
    def shares(x, offsets):
        out = torch.empty_like(x)
        for b in dl.grid(offsets.size(0) - 1):
            total = dl.zeros([x.size(1)], dtype=torch.float32)
            for rows in dl.tile(offsets[b], offsets[b + 1], block_size=4):
                total = total + x[rows, :].sum(0)
            for rows in dl.tile(offsets[b], offsets[b + 1], block_size=8):
                out[rows, :] = x[rows, :] - total[None, :]
        return out

    x, lengths = randn(50, 32), [3, 0, 41, 6]
    offsets = torch.tensor([0, 3, 3, 44, 50], device=x.device)
    got = scheduled(shares, x, offsets, has=["await_fetches<2>"], threads=64, prefetch=3)
    assert_close(got, torch.cat([part - part.sum(0) for part in x.split(lengths)]))


def test_memory_that_the_loop_writes_is_not_fetched_early(scheduled, randn):
    def running(x):
        for columns in dl.tile(x.size(1), block_size=64):
            for row in dl.grid(1, x.size(0)):
                x[row, columns] = x[row, columns] + x[row - 1, columns]
        return x

    x = randn(9, 64)
    assert_close(scheduled(running, x.clone(), lacks=["copy_async"], prefetch=2), x.cumsum(0))


def test_written_memory_is_not_fetched_early_beside_memory_that_is(scheduled, randn):
    def running(x, addend):
        for columns in dl.tile(x.size(1), block_size=64):
            for row in dl.grid(1, x.size(0)):
                x[row, columns] = addend[row, columns] + x[row - 1, columns]
            for row in dl.grid(x.size(0)):
                x[row, columns] = x[row, columns] - addend[0, columns] * addend[row, columns]
        return x

    x = randn(9, 64)
    got = scheduled(running, x.clone(), x, has=["copy_async"], threads=32, prefetch=2)
    assert_close(got, x.cumsum(0) - x[0] * x)


@pytest.mark.parametrize("threads", [32, 256])
def test_a_sequence_that_fits_one_tile_is_read_once(threads, scheduled, randn):
    lengths = [0, 1, 64, 65, 200, 33]
    x = randn(sum(lengths), 24)
    x[1:65, 3] = x[70, 5] = -torch.inf
    offsets = torch.tensor([0, *lengths], device=x.device).cumsum(0)
    config = {"block_sizes": [64, 16], "single_trip": 1, "threads": threads}
    got = scheduled(ops.jagged_softmax, x, offsets, has=["<= 64"], lacks=["copy_async"], **config)
    assert_close(got, torch.cat([part.softmax(0) for part in x.split(lengths)]), equal_nan=True)


def test_weights_under_a_top_of_minus_infinity_are_nan_in_one_tile_too(scheduled, randn):
    def weights(x, lengths):
        block = dl.register_block_size(64)
        out = torch.empty_like(x)
        for b in dl.grid(x.size(0)):
            top = dl.full([], -torch.inf, dtype=torch.float32)
            total = dl.zeros([], dtype=torch.float32)
            for k in dl.tile(lengths[b], block_size=block):
                new_top = torch.maximum(top, x[b, k].amax(0))
                total = total * torch.exp(top - new_top) + torch.exp(x[b, k] - new_top).sum(0)
                top = new_top
            for k in dl.tile(lengths[b], block_size=block):
                out[b, k] = torch.exp(x[b, k] - top) + total
        return out

    x = randn(2, 40)
    x[0] = -torch.inf
    lengths = torch.tensor([40, 40], device=x.device)
    got = scheduled(weights, x, lengths, has=["<= 64"], single_trip=1)
    want = torch.exp(x - x.amax(1, keepdim=True))
    assert_close(got, want + want.sum(1, keepdim=True), equal_nan=True)


@pytest.mark.parametrize(
    ("length", "config", "is_single"),
    [(50, {}, True), (500, {}, False), (750, {}, True), (750, {"block_sizes": [64, 32]}, False)],
)
def test_short_and_long_sequences_take_a_single_trip(length, config, is_single):
    values = torch.empty(1024 * length, 64, device="meta")
    bound = ops.jagged_softmax.bind((values, torch.empty(1025, dtype=torch.int64, device="meta")))
    usual = bound.to_code("cuda", "sm_90a", config=config)
    looped = bound.to_code("cuda", "sm_90a", config=config | {"single_trip": 0})
    assert (usual != looped) == is_single
