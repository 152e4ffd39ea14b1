"""Gradients of kernels whose loops and branches follow the edges of a tile."""

import math

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def below(i, j):
    return j.index[None, :] <= i.index[:, None]


def near(i, j):
    return below(i, j) & (i.index[:, None] - j.index[None, :] < 70)


def masked(acc, q, k, v, i, j, mask):
    return dl.dot(torch.where(mask(i, j), q[i, :] @ k[j, :].T, 0), v[j, :], acc=acc)


def causal(acc, q, k, v, i):
    for j in dl.tile(i.end):
        acc = masked(acc, q, k, v, i, j, below)
    return acc


def window(acc, q, k, v, i):
    for j in dl.tile(max(i.begin - 69, 0) // 128 * 128, i.end):
        acc = masked(acc, q, k, v, i, j, near)
    return acc


def skipping(acc, q, k, v, i):
    for j in dl.tile(k.size(0)):
        if j.begin < i.end and i.begin - j.end < 69:
            acc = masked(acc, q, k, v, i, j, near)
    return acc


def band(acc, q, k, v, i):
    for j in dl.tile(max(i.begin - 9, 0), min(i.end + 9, k.size(0))):
        acc = masked(acc, q, k, v, i, j, lambda i, j: (i.index[:, None] - j.index).abs() <= 9)
    return acc


def band_one_too_wide(acc, q, k, v, i):
    for j in dl.tile(max(i.begin - 9, 0), min(i.end + 8, k.size(0))):
        acc = masked(acc, q, k, v, i, j, lambda i, j: (i.index[:, None] - j.index).abs() <= 9)
    return acc


def softmax(acc, q, k, v, i, hide):
    top, total = dl.full([i], -math.inf, dtype=q.dtype), dl.zeros([i], dtype=q.dtype)
    for j in dl.tile(i.end):
        scores = hide(q[i, :] @ k[j, :].T, j)
        new_top = torch.maximum(top, scores.amax(1))
        weights, rescale = torch.exp(scores - new_top[:, None]), torch.exp(top - new_top)
        total = total * rescale + weights.sum(1)
        acc = dl.dot(weights, v[j, :], acc=acc * rescale[:, None])
        top = new_top
    return acc / total[:, None]


def finite_fill(acc, q, k, v, i):
    return softmax(acc, q, k, v, i, lambda s, j: s.masked_fill(~below(i, j), -1e9))


def added_fill(acc, q, k, v, i):
    return softmax(acc, q, k, v, i, lambda s, j: s + torch.where(below(i, j), 0, -1e6))


def small_fill(acc, q, k, v, i):
    return softmax(acc, q, k, v, i, lambda s, j: torch.where(below(i, j), s, -5))


def row_of_fills(acc, q, k, v, i):
    return softmax(acc, q, k, v, i, lambda s, j: torch.where(j.index < i.index[:, None], s, -1e9))


def padded_row_of_fills(acc, q, k, v, i):
    def hide(scores, j):
        return torch.where(j.index > 2, torch.where(below(i, j), scores, -1e9), -math.inf)

    return softmax(acc, q, k, v, i, hide)


def masked_where_needed(acc, q, k, v, i):
    for j in dl.tile(i.end):
        scores = q[i, :] @ k[j, :].T
        if j.end > i.begin + 1:
            scores = scores * below(i, j)
        acc = dl.dot(scores, v[j, :], acc=acc)
    return acc


def two_stages(acc, q, k, v, i):
    for j in dl.tile(i.begin):
        acc = dl.dot(q[i, :] @ k[j, :].T, v[j, :], acc=acc)
    for j in dl.tile(i.begin, i.end):
        acc = masked(acc, q, k, v, i, j, below)
    return acc


def without_a_mask(acc, q, k, v, i):
    for j in dl.tile(i.end):
        acc = dl.dot(q[i, :] @ k[j, :].T, v[j, :], acc=acc)
    return acc


def diagonal_only(acc, q, k, v, i):
    for j in dl.tile(i.begin, i.end):
        acc = masked(acc, q, k, v, i, j, below)
    return acc


def mask_one_too_wide(acc, q, k, v, i):
    for j in dl.tile(i.end):
        acc = masked(acc, q, k, v, i, j, lambda i, j: j.index[None, :] <= i.index[:, None] + 1)
    return acc


def skipping_one_too_many(acc, q, k, v, i):
    for j in dl.tile(k.size(0)):
        if j.begin < i.end and i.begin - j.end < 68:
            acc = masked(acc, q, k, v, i, j, near)
    return acc


def masked_one_too_late(acc, q, k, v, i):
    for j in dl.tile(i.end):
        scores = q[i, :] @ k[j, :].T
        if j.end > i.begin + 2:
            scores = scores * below(i, j)
        acc = dl.dot(scores, v[j, :], acc=acc)
    return acc


FREE = [causal, window, skipping, masked_where_needed, band, finite_fill, added_fill]
PINNED = [two_stages, without_a_mask, diagonal_only]
PINNED += [mask_one_too_wide, skipping_one_too_many, masked_one_too_late, band_one_too_wide]
PINNED += [small_fill, row_of_fills, padded_row_of_fills]


@pytest.mark.parametrize("visit", FREE + PINNED, ids=lambda it: it.__name__)
def test_the_backward_keeps_the_cut_unless_masks_hide_it(visit, backend):
    @deuteron.kernel
    def kernel(q, k, v):
        out = torch.empty_like(q)
        for i in dl.tile(q.size(0)):
            out[i, :] = visit(dl.zeros([i, 2], dtype=q.dtype), q, k, v, i)
        return out

    *args, incoming = torch.randn(4, 150, 2, dtype=torch.float64)
    text = kernel.bind(tuple(args)).to_code("ir", backward=True, wrt=["q"])
    assert ("axis i tunable=0 " in text) == (visit in PINNED)
    out, pullback = kernel.with_pullback(tuple(args))
    slopes = [(x * gradient).sum() for x, gradient in zip(args, pullback(incoming), strict=True)]
    # The result is linear in v, and without a softmax in each argument.
    linear = slopes[2:] if "fill" in visit.__name__ else slopes
    assert all(math.isclose(it, (out * incoming).sum(), rel_tol=1e-9) for it in linear)
    assert math.isclose(slopes[0], slopes[1], rel_tol=1e-9)


@pytest.mark.parametrize("by_quotient", [False, True])
def test_chunks_of_a_sum_keep_tiles_aligned(by_quotient, backend):
    @deuteron.kernel
    def kernel(x, w):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=dl.register_block_size(16, 64)):
            values = x[t, :]
            if t.begin // 64 < 7 if by_quotient else t.begin < 448:
                values = values * 2
            out[t, :] = values * w[None, :]
        return out

    x, incoming = torch.randn(2, 1000, 64, dtype=torch.float64)
    factors = 1 + (torch.arange(1000) < 448)[:, None]
    expected = incoming * factors * x[0], (incoming * factors * x).sum(0)
    assert_close(tuple(kernel.vjp((x, x[0].clone()), incoming)), expected)
