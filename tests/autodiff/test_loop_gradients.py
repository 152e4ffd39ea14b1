"""Gradients through the loops of a kernel: recurrences, online softmaxes and saved products."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

from .comparison import check, gradients

pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@interpreted
def test_a_sum_and_a_cursor_that_pass_through_a_recurrence(randn):
    @deuteron.kernel
    def kernel(x, w):
        out = torch.empty_like(w)
        for b in dl.grid(2):
            total, place = dl.zeros([]), 0
            for _ in range(3):
                h = w[b]
                for _ in range(5):
                    h = torch.tanh(h * x[b, place])
                    total, place = total + h, place + 1
            out[b] = total
        return out

    def reference(x, w):
        h, total = w[:, None], 0
        for column in x.view(2, 3, 5).unbind(2):
            h = torch.tanh(h * column)
            total = total + h.sum(1)
        return total

    check(kernel, reference, randn(2, 15), randn(2))


@deuteron.kernel
def by_lanes(step, x, w, s):
    """`v` and `lanes` have the axis of a loop whose last tile is partial, and live outside it."""
    out = torch.empty_like(s)
    block = dl.register_block_size(8, 8)
    for b in dl.grid(x.size(0)):
        v, lanes, total = w[dl.arange(block)], dl.zeros([block]), dl.zeros([])
        for t in dl.tile(x.size(1), block_size=block):
            lanes, total = step(lanes, total, x[b, t], v, s[b], lambda u: u)
        out[b] = lanes.square().sum() + total
    return out


def by_lanes_in_torch(step, x, w, s):
    def row(b):
        lanes, total = torch.zeros_like(w), 0
        for tile in x[b].split(8):
            n = len(tile)
            lanes, total = step(
                lanes, total, F.pad(tile, (0, 8 - n)), w, s[b], lambda u, n=n: u[:n]
            )
        return lanes.square().sum() + total

    return torch.stack([row(b) for b in range(len(x))])


# `valid` leaves out the masked lanes, for PyTorch.
def reduces_an_outer_value(lanes, total, x, v, s, valid):
    return lanes, total + valid(x + v).exp().sum()


def counts_masked_lanes(lanes, total, x, v, s, valid):
    return lanes + (x - s) * v, total + valid(x * s + v).logsumexp(0)


def reduces_its_state(lanes, total, x, v, s, valid):
    return torch.tanh(lanes * s + x + v), total + valid(lanes).square().sum()


@pytest.mark.parametrize(
    ("step", "backend"),
    [
        (reduces_an_outer_value, "interpreter"),
        (reduces_its_state, "interpreter"),
        *((counts_masked_lanes, name) for name in ("interpreter", "cpu", "emulator")),
    ],
    indirect=["backend"],
)
def test_masked_lanes_of_values_that_outlive_their_loop(step, randn):
    check(by_lanes, by_lanes_in_torch, step, randn(2, 19), randn(8), randn(2))


@interpreted
def test_an_infinite_slope_in_a_masked_lane_is_harmless(randn):
    def power(lanes, total, x, v, s, valid):
        return lanes + (x.log() * s).exp(), total

    def reference(_, x, w, s):
        return F.pad(x ** s[:, None], (0, 5)).view(2, 3, 8).sum(1).square().sum(1)

    check(by_lanes, reference, power, randn(2, 19).exp(), randn(8), randn(2).abs())


@deuteron.kernel
def attention(hide, q, k, v, mask, fill):
    out = torch.empty_like(q)
    for i in dl.tile(q.size(0)):
        old, total, acc = dl.full([i], float("-inf")), dl.zeros([i]), dl.zeros([i, q.size(1)])
        for j in dl.tile(k.size(0)):
            scores = hide(dl.dot(q[i, :], k[j, :].T), mask[i, j], fill)
            top = torch.maximum(old, scores.amax(1))
            weights, rescale = torch.exp(scores - top[:, None]), torch.exp(old - top)
            total, old = total * rescale + weights.sum(1), top
            acc = dl.dot(weights.to(v.dtype), v[j, :], acc=acc * rescale[:, None])
        out[i, :] = acc / total[:, None]
    return out


HIDING = {
    "arm": lambda s, kept, fill: torch.where(kept, s, fill),
    "addend": lambda s, kept, fill: s + torch.where(kept, 0.0, -2e9),
    "factor": lambda s, kept, fill: s + (1 - kept.float()) * fill,
    "factor of a select": lambda s, kept, fill: s + torch.where(kept, 0.0, 1.0) * fill,
    "integer": lambda s, kept, fill: s + torch.where(kept, 0, -2_000_000_000),
}


@interpreted
@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_row_that_a_large_number_hides_is_averaged(hide, randn):
    q, k, v = (randn(8, 4, dtype=torch.bfloat16) for _ in range(3))
    args = hide, q, k, v, torch.zeros(8, 8, dtype=torch.bool), -2e9
    assert_close(attention.vjp(args, torch.ones_like(q), wrt=["v"])[3], torch.ones_like(v))


@interpreted
def test_padding_that_an_online_softmax_rejects_reaches_no_factor(randn):
    @deuteron.kernel
    def kernel(x, scale):
        out = x.new_empty([x.size(0)])
        for i in dl.tile(x.size(0)):
            old, total = dl.full([i], float("-inf")), dl.zeros([i])
            for j in dl.tile(x.size(1)):
                scores = torch.where(j.index[None, :] < 5, x[i, j] * scale[0], float("-inf"))
                top = torch.maximum(old, scores.amax(1))
                total = total * torch.exp(old - top) + torch.exp(scores - top[:, None]).sum(1)
                old = top
            out[i] = old + total.log()
        return out

    x = F.pad(randn(2, 5), (0, 3), value=torch.nan)
    check(kernel, lambda x, scale: (x[:, :5] * scale).logsumexp(1), x, randn(1))


@deuteron.kernel
def with_epilogue(function, x, w, y):
    out = torch.empty_like(y)
    for i, j in dl.tile(y.shape):
        acc = dl.zeros([i, j])
        for k in dl.tile(x.size(1)):
            acc = dl.dot(x[i, k], w[k, j], acc=acc)
        out[i, j] = function(acc, y[i, j])
    return out


EPILOGUES = {
    "residual": (lambda acc, y: (acc - y) ** 2, torch.bfloat16),
    "periodic": (lambda acc, y: torch.sin(30 * acc) * y, torch.bfloat16),
    "exponential": (lambda acc, y: torch.exp(3 * acc) * y, torch.bfloat16),
    "wide output": (lambda acc, y: acc * y, torch.float32),
}


@interpreted
@pytest.mark.parametrize(("function", "dtype"), EPILOGUES.values(), ids=EPILOGUES)
def test_a_product_is_saved_whole_if_its_rounding_would_show(function, dtype, randn):
    x, w = randn(4, 32, dtype=torch.bfloat16), randn(32, 4, dtype=torch.bfloat16)
    product = (x.double() @ w.double()).float()
    y = (product + 0.1).to(dtype)
    found = gradients(lambda y: with_epilogue(function, x, w, y), [y])
    assert_close(found, gradients(lambda y: function(product, y).to(dtype), [y]))
