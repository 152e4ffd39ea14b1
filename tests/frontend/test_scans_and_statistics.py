"""Scans, folds, sorting and the reductions that are composed of others, against PyTorch."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def by_rows(functions, x, outs):
    for t in dl.tile(x.size(0)):
        for function, out in zip(functions, outs, strict=True):
            value = function(x[t, ...])
            assert value.dtype == out.dtype and value.dim() == out.dim()
            out[t] = value


static_rows = deuteron.kernel(by_rows)
dynamic_rows = deuteron.kernel(by_rows, static_shapes=False)


def check(backend, functions, x, wants=None, kernel=static_rows, **tolerances):
    wants = wants or [function(x) for function in functions]
    outs = [torch.empty(want.shape, dtype=want.dtype, device=backend.device) for want in wants]
    kernel(functions, x.to(backend.device), outs)
    for function, got, want in zip(functions, outs, wants, strict=True):
        source = inspect.getsource(function)
        assert_close(got.cpu(), want, equal_nan=True, msg=source.__add__, **tolerances)


def sample(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)


def with_ties_and_nan(*shape):
    x = sample(*shape).round()
    x[0, 3] = x[0, 5] = math.nan
    x[1], x[2] = -math.inf, math.inf
    return x


ORDERS = [
    lambda v: v.argmax(1),
    lambda v: torch.argmin(v, dim=-1, keepdim=True),
    lambda v: v.max(1).values,
    lambda v: torch.min(v, dim=1)[1],
    lambda v: v.aminmax(dim=1).min,
    lambda v: torch.aminmax(v, dim=1, keepdim=True)[1],
    lambda v: v.count_nonzero(1),
    lambda v: v.amax(1),
    lambda v: v.sort().values,
    lambda v: torch.sort(v, dim=1, descending=True, stable=True).indices,
    lambda v: v.argsort(stable=True),
    lambda v: v.cummax(1).values,
    lambda v: v.cummin(1).indices,
]


def test_extremes_and_sorting_with_ties_and_nan(backend):
    check(backend, ORDERS, with_ties_and_nan(7, 37))


@interpreted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(5, 6, 3), (5, 1, 3), (1, 6, 1)], ids=str)
def test_extremes_and_sorting_of_any_dtype(backend, dtype, shape):
    check(backend, ORDERS, sample(*shape, dtype=dtype))


def test_top_k(backend):
    functions = [
        lambda v: v.topk(3).values,
        lambda v: torch.topk(v, k=5, dim=1, largest=False).indices,
        lambda v: v.topk(1, 1)[1],
        lambda v: (v > 0).sort().values,
    ]
    check(backend, functions, sample(6, 50))


STATISTICS = [
    lambda v: v.var(1),
    lambda v: torch.var(v, dim=-1, correction=0, keepdim=True),
    lambda v: v.std(1, False),
    lambda v: torch.var_mean(v, 1, unbiased=False)[0],
    lambda v: torch.std_mean(v, dim=1, keepdim=True)[1],
    lambda v: v.norm(dim=1),
    lambda v: torch.norm(v, p=1, dim=1, keepdim=True),
    lambda v: torch.linalg.vector_norm(v, 3, 1),
    lambda v: torch.linalg.vector_norm(v, ord=math.inf, dim=1),
    lambda v: torch.linalg.norm(v, 0, dim=1),
    lambda v: F.normalize(v),
    lambda v: F.layer_norm(v, [v.size(1)]),
    lambda v: F.rms_norm(v, v.shape[1:]),
    lambda v: F.softmin(v, 1),
    lambda v: v.log().nansum(1),
]


def test_statistics(backend):
    check(backend, STATISTICS, sample(5, 50), rtol=1e-4, atol=1e-5)


def test_statistics_of_slices_of_run_time_length(backend):
    functions = [*STATISTICS[:7], *STATISTICS[11:13], *ORDERS[:4], lambda v: v.cumsum(1)]
    for width in (50, 37):
        check(backend, functions, sample(5, width), kernel=dynamic_rows, rtol=1e-4, atol=1e-5)


@interpreted
def test_statistics_of_halves_and_of_large_means(backend):
    x = sample(5, 300, dtype=torch.bfloat16)
    check(backend, STATISTICS, x, [function(x.double()).to(x.dtype) for function in STATISTICS])
    check(backend, STATISTICS[:4], sample(5, 50) + 1e4, rtol=1e-4, atol=0)
    check(backend, STATISTICS[:2], sample(5, 1), [torch.full([5], math.nan), torch.zeros(5, 1)])


def test_long_rows(backend):
    functions = [lambda v: v.argmax(1), lambda v: v.var(1), lambda v: v.min(1).indices]
    check(backend, functions, sample(2, 70001).round(), rtol=1e-3, atol=0)


def test_norms_with_weights_and_reductions_of_everything(backend, randn):
    @deuteron.kernel
    def whole(x, w):
        out = torch.empty_like(x)
        place = x.new_empty([], dtype=torch.int64)
        for _ in dl.grid(1):
            v = x[:, :]
            out[:, :] = F.layer_norm(v, [7], w[:], w[:] * 2, 0.1) + F.rms_norm(v, [7], w[:], 0.2)
            out[:, :] += v.var() + v.std(False) + v.norm()
            dl.store(place, [], v.T.argmax())
        return out, place

    x, w = randn(5, 7), randn(7)
    want = F.layer_norm(x, [7], w, w * 2, 0.1) + F.rms_norm(x, [7], w, 0.2)
    assert_close(whole(x, w), (want + x.var() + x.std(False) + x.norm(), x.T.argmax()))


TOTALS = [
    lambda v: v.cumsum(1),
    lambda v: torch.cumsum(v, dim=-1, dtype=torch.float64),
    lambda v: (v > 0).cumsum(1),
    lambda v: torch.cumprod(v[:, :, None].sign().int(), 1),
    lambda v: v.float().logcumsumexp(1),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_running_totals(backend, dtype):
    check(backend, TOTALS, sample(5, 50, dtype=dtype), rtol=1e-4, atol=1e-5)


def test_running_totals_accumulate_in_float32_and_skip_padding(backend):
    functions = [
        lambda v: dl.cumsum(v + 1, 1, reverse=True),
        lambda v: dl.cumprod(v.int() - 1, dim=1, reverse=True),
    ]
    count = torch.arange(601, 0, -1).expand(2, -1)
    x = torch.zeros(2, 601, dtype=torch.bfloat16)
    check(backend, functions, x, [count.bfloat16(), (1 - count % 2 * 2).int()], rtol=0, atol=0)


def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def compose_items(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@deuteron.jit
def decorated(a1, b1, a2, b2):
    return compose_items(a1, b1, a2, b2)


def recurrence(a, b):
    states = [b[:, 0]]
    for i in range(1, b.size(1)):
        states.append(states[-1] * a[:, i] + b[:, i])
    return torch.stack(states, 1)


def test_scans_with_a_function_that_does_not_commute(backend):
    functions = [
        lambda v: dl.associative_scan(compose, (v.sin(), v), 1)[1],
        lambda v: dl.associative_scan(compose_items, [v.sin(), v], dim=-1, reverse=True)[1],
        lambda v: dl.associative_scan(decorated, (v.sin(), v), 1)[1],
        lambda v: dl.associative_scan(torch.maximum, v, 1),
        lambda v: dl.associative_scan(lambda a, b: a | b, v > 4, 1),
    ]
    x = sample(5, 45)
    forward, backward = recurrence(x.sin(), x), recurrence(x.flip(1).sin(), x.flip(1)).flip(1)
    wants = [forward, backward, forward, x.cummax(1).values, (x > 4).cumsum(1) > 0]
    check(backend, functions, x, wants, rtol=1e-4, atol=1e-5)


def first_largest(value1, index1, value2, index2):
    keeps = (value1 > value2) | ((value1 == value2) & (index1 < index2))
    return torch.where(keeps, value1, value2), torch.where(keeps, index1, index2)


def test_reductions_with_a_function(backend):
    functions = [
        lambda v: dl.reduce(torch.maximum, -v.abs() - 1, dim=1),
        lambda v: dl.reduce(lambda a, b: a + b, v, -1, other=9, keep_dims=True),
        lambda v: dl.reduce(first_largest, (v, torch.arange(v.size(1))), 1, (-math.inf, 0))[1],
    ]
    x = sample(5, 45).round()
    check(backend, functions, x, [(-x.abs() - 1).amax(1), x.sum(1, keepdim=True), x.argmax(1)])


@pytest.mark.parametrize("block", [1, 8])
def test_partial_tiles(backend, block):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[2, block]))
    def by_tiles(x, gain):
        lanes = x.new_empty([3, *x.shape])
        tiles = x.new_empty([x.size(0), dl.cdiv(x.size(1), block), 6])
        for i, j in dl.tile(x.shape):
            v = x[i, j] - 20
            lanes[0, i, j] = dl.cumsum(v, 1, reverse=True)
            lanes[1, i, j] = v.sort(descending=True).values
            lanes[2, i, j] = dl.associative_scan(lambda a, b: a + b + gain[0], v, 1)
            tiles[i, j.id, 0] = v.argmax(1)
            tiles[i, j.id, 1] = dl.reduce(torch.add, v, 1, other=100)
            tiles[i, j.id, 2:] = v.topk(4).values
        return lanes, tiles

    x = sample(3, 19).round()
    lanes, tiles = by_tiles(x.to(backend.device), torch.ones(1, device=backend.device))
    for n, v in enumerate((x - 20).split(block, 1)):
        want = [v.flip(1).cumsum(1).flip(1), v.sort(descending=True).values, (v + 1).cumsum(1) - 1]
        assert_close(lanes[:, :, n * block : (n + 1) * block].cpu(), torch.stack(want))
        assert_close(tiles[:, n, 0].cpu().long(), v.argmax(1) + n * block)
        assert_close(tiles[:, n, 1].cpu(), v.sum(1) + 100 * (block - v.size(1)))
        assert_close(tiles[:, n, 2:].cpu(), F.pad(v, (0, 4), value=-math.inf).topk(4).values)


def test_merged_tiles_skip_their_masked_lanes(backend):
    @deuteron.kernel
    def merged(x):
        lanes = x.new_empty([2, *x.shape])
        totals = x.new_empty([6])
        for i, j in dl.tile(x.shape, block_size=[4, 8]):
            v = x[i, j] - 20
            flat = v.reshape(-1)
            lanes[0, i, j] = dl.cumsum(flat, 0, reverse=True).reshape(i, j)
            lanes[1, i, j] = flat.sort(descending=True).values.reshape(i, j)
            totals[0] = dl.reduce(torch.maximum, flat, 0, other=-math.inf)
            totals[1] = dl.reduce(torch.add, v)
            totals[2] = flat.argmax()
            totals[3:] = flat.topk(3).values
        return lanes, totals

    x = sample(3, 5).round()
    lanes, totals = merged(x.to(backend.device))
    flat = x.flatten() - 20
    want = [flat.flip(0).cumsum(0).flip(0), flat.sort(descending=True).values]
    assert_close(lanes.cpu(), torch.stack(want).view(2, 3, 5))
    place = flat.argmax() // 5 * 8 + flat.argmax() % 5
    assert totals.tolist() == [flat.max(), flat.sum(), place, *flat.topk(3).values]


def test_jagged_tiles_skip_their_masked_lanes(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[4, 8]))
    def ragged(x, lengths):
        lanes = x.new_zeros([2, *x.shape])
        rows = x.new_zeros([x.size(0), 5])
        for i in dl.tile(x.size(0)):
            for j in dl.jagged_tile(lengths[i]):
                v = x[i, j] - 20
                lanes[0, i, j] = dl.cumsum(v, 1, reverse=True)
                lanes[1, i, j] = v.sort(descending=True).values
                rows[i, 0] = v.argmax(1)
                rows[i, 1] = (v < 0).any(1)
                rows[i, 2] = dl.reduce(torch.add, v, 1)
                rows[i, 3:] = v.topk(2).values
        return lanes, rows

    x, lengths = sample(3, 7).round(), [5, 0, 1]
    lanes, rows = ragged(x.to(backend.device), torch.tensor(lengths, device=backend.device))
    for row, length in enumerate(lengths):
        v = x[row, :length] - 20
        want = torch.stack([v.flip(0).cumsum(0).flip(0), v.sort(descending=True).values])
        assert_close(lanes[:, row].cpu(), F.pad(want, (0, 7 - length)))
        padded = F.pad(v, (0, 2), value=-math.inf)
        assert rows[row].tolist() == [padded.argmax(), length > 0, v.sum(), *padded.topk(2).values]


@interpreted
def test_empty_dimensions(backend):
    functions = [
        lambda v: (v > 0).any(1),
        lambda v: (v > 0).all(1),
        lambda v: v.cumsum(1).sort().values.sum(1),
        lambda v: dl.reduce(torch.add, v, 1, other=2),
    ]
    x = sample(3, 0)
    check(backend, functions, x, [*(f(x) for f in functions[:3]), torch.full([3], 2.0)])
