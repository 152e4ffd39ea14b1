"""Scans, sorts and extracts, whose lanes meet in registers, by shuffles or in shared memory."""

import math

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.cuda_only

SPREADS = {
    "one warp": ({"block_sizes": [2], "threads": 32}, ["shuffle_xor"], ["named_sync"]),
    "a warp a row": ({"block_sizes": [4], "threads": 128}, ["shuffle_xor"], ["named_sync"]),
    "a block a row": ({"block_sizes": [1], "threads": 128}, ["named_sync"], []),
}
each_spread = pytest.mark.parametrize(("config", "has", "lacks"), SPREADS.values(), ids=SPREADS)


def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


def recurrences(scale, shift):
    forward = torch.empty_like(shift)
    backward = torch.empty_like(shift)
    for r in dl.tile(shift.size(0)):
        steps = (scale[r, :], shift[r, :])
        forward[r, :] = dl.associative_scan(compose, steps, dim=1)[1]
        backward[r, :] = dl.associative_scan(compose, steps, dim=1, reverse=True)[1]
    return forward, backward


def solved(scale, shift):
    states = [shift[:, 0]]
    for i in range(1, shift.size(1)):
        states.append(states[-1] * scale[:, i] + shift[:, i])
    return torch.stack(states, 1)


@each_spread
def test_scans_keep_their_order(config, has, lacks, scheduled, randn):
    scale, shift = (randn(5, 724).mul(3).int() * 2 + 1 for _ in range(2))
    got = scheduled(recurrences, scale, shift, has=has, lacks=lacks, tiled_slices=0, **config)
    assert_close(got, (solved(scale, shift), solved(scale.flip(1), shift.flip(1)).flip(1)))


def sorted_rows(x, descending: dl.constexpr):
    values = torch.empty_like(x)
    places = torch.empty(x.shape, dtype=torch.int64, device=x.device)
    for r in dl.tile(x.size(0)):
        values[r, :], places[r, :] = torch.sort(x[r, :], dim=1, descending=descending)
    return values, places


@each_spread
@pytest.mark.parametrize(("dtype", "descending"), [(torch.float32, False), (torch.float64, True)])
def test_sort_is_stable(config, has, lacks, dtype, descending, scheduled, randn):
    x = randn(3, 300, dtype=dtype).mul(4).round()
    x[0, ::7] = math.nan
    x[1, ::5] = -math.inf
    x[1, 1::5] = math.inf
    got = scheduled(sorted_rows, x, descending, has=has, lacks=lacks, **config)
    want = x.cpu().sort(dim=1, descending=descending, stable=True)
    assert_close(got, tuple(want), rtol=0, atol=0, equal_nan=True, check_device=False)
    zeros = want.values == 0
    assert torch.equal(got[0].cpu().signbit()[zeros], want.values.signbit()[zeros])


def running_sums(x):
    out = torch.empty_like(x)
    for r in dl.tile(x.size(0)):
        out[r, :] = dl.cumsum(x[r, :], dim=1, reverse=True)
    return out


@pytest.mark.parametrize(
    ("function", "shape", "others"),
    [
        (running_sums, (128, 50257), ()),
        (running_sums, (8192, 32000), ()),
        (recurrences, (4096, 1001), (torch.empty(4096, 1001, device="meta"),)),
        (sorted_rows, (4096, 4096), (False,)),
    ],
)
def test_untuned_butterflies_spill_next_to_nothing(function, shape, others, ptxas_faults):
    args = torch.empty(shape, device="meta"), *others
    faults = ptxas_faults(deuteron.kernel(function), args)
    assert [fault for fault in faults if int(fault.split()[0]) > 64] == []


def test_row_too_long_for_one_exchange(scheduled, randn):
    x = randn(1, 9001).mul(50).long()
    got = scheduled(running_sums, x, has=["for (int k"], threads=256, tiled_slices=0)
    assert_close(got, x.flip(1).cumsum(1).flip(1))


def test_products_feed_scans_and_extracts(scheduled, randn):
    def gated_sums(a, b):
        out = a.new_empty([a.size(0), 24], dtype=torch.float32)
        for i in dl.tile(a.size(0)):
            gate, value = dl.dot(a[i, :], b[:, :]).cumsum(1).chunk(2, dim=1)
            out[i, :] = gate * value
        return out

    a, b = randn(150, 32).round().half(), randn(32, 48).round().half()
    got = scheduled(gated_sums, a, b, has=["wgmma_shared"], tensor_cores=1)
    gate, value = (a.float() @ b.float()).cumsum(1).chunk(2, dim=1)
    assert_close(got, gate * value, rtol=0, atol=0)


@pytest.mark.parametrize("wgmma", [0, 1])
@pytest.mark.parametrize("columns", [16, 48, 64])
def test_a_scan_down_the_rows_of_three_warpgroups(columns, wgmma, scheduled, randn):
    def sums_down(a, b):
        out = a.new_empty([a.size(0), b.size(1)], dtype=torch.float32)
        for j in dl.tile(b.size(1)):
            out[:, j] = dl.dot(a[:, :], b[:, j]).cumsum(0)
        return out

    a, b = randn(150, 32).round().half(), randn(32, columns).round().half()
    hints = {"threads": 384, "tensor_cores": 1, "transposed": 0, "wgmma": wgmma}
    got = scheduled(sums_down, a, b, block_sizes=[columns], **hints)
    assert torch.equal(got, (a.float() @ b.float()).cumsum(0))


def test_halves_keep_their_values_in_an_odd_number_of_slots(scheduled, randn):
    def add_pairs(x, y):
        for i in dl.tile(x.size(0)):
            y[i, :, 1:] += x[i, :].view(i, 96, 2).transpose(1, 2)
        return y[:, :, 1:]

    x = randn(8, 192).half()
    assert torch.equal(scheduled(add_pairs, x, x.new_zeros(8, 2, 97)), x.view(8, 96, 2).mT)


def test_a_chain_of_transpositions_keeps_its_text_short(scheduled, randn):
    def bit_reversed(x):
        out, n = torch.empty_like(x), x.size(1)
        for i in dl.tile(x.size(0)):
            v = x[i, :].cumsum(1)
            for s in dl.static_range(9):
                v = v.view(i, 1 << s, n >> (s + 1), 2).transpose(2, 3).reshape(i, n)
            out[i, :] = v
        return out

    x = randn(2, 1024).sign()
    order = [int(f"{place:010b}"[::-1], 2) for place in range(1024)]
    assert torch.equal(scheduled(bit_reversed, x), x.cumsum(1)[:, order])
    bound = deuteron.kernel(bit_reversed).bind((torch.empty(4096, 1024, device="meta"),))
    assert len(bound.to_code("cuda", "sm_90a")) < 200_000
