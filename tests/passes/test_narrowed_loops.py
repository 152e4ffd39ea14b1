"""Loops skip the tiles that a mask on lane indices rules out."""

import math

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

MASKS = {
    "causal": lambda i, j, w: j <= i,
    "window": lambda i, j, w: (j <= i) & (i - j < w),
    "prefix": lambda i, j, w: (j <= i) | ((i < w) & (j < w)),
    "future": lambda i, j, w: ~(j < i + w),
    "striped": lambda i, j, w: (j % 3 == 0) & (j <= i + w),
}


def masked_mean(scores, values, mask, width):
    out = values.new_empty([scores.size(0)])
    for i in dl.tile(scores.size(0), block_size=8):
        top = dl.full([i], -math.inf)
        total = dl.full([i], 1.0)
        acc = dl.zeros([i])
        for j in dl.tile(scores.size(1), block_size=16):
            kept = mask(i.index[:, None], j.index[None, :], width)
            s = torch.where(kept, scores[i, j], -math.inf)
            new_top = torch.maximum(top, s.amax(1))
            alpha = torch.exp(top - new_top)
            weights = torch.exp(s - new_top[:, None])
            total = total * alpha + weights.sum(1)
            acc = acc * alpha + (weights * values[j][None, :]).sum(1)
            top = new_top
        out[i] = acc / total
    return out


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masked_softmax(mask, backend, randn):
    kernel = deuteron.kernel(masked_mean)
    scores, values = randn(70, 61), randn(61)
    i, j = (torch.arange(n, device=backend.device) for n in scores.shape)
    for width in (1, 17, 32, -40, 10**8):
        kept = mask(i[:, None], j[None, :], width)
        want = scores.masked_fill(~kept, -math.inf).softmax(1) @ values
        assert_close(kernel(scores, values, mask, width), want, equal_nan=True)
    assert "for %j = 0 to 61" not in kernel.bind((scores, values, mask, 1)).to_code("ir")


def test_skipped_tiles_are_not_read(backend, randn):
    @deuteron.kernel
    def band_product(a, b):
        out = b.new_empty([a.size(0), b.size(1)])
        for i in dl.tile(a.size(0), block_size=16):
            acc = dl.zeros([i, b.size(1)])
            for k in dl.tile(a.size(1), block_size=16):
                gap = k.index[None, :] - i.index[:, None]
                acc = dl.dot(a[i, k].masked_fill((gap < 16) | (gap > 20), 0), b[k, :], acc=acc)
            out[i, :] = acc
        return out

    a, b = randn(32, 96).round(), randn(96, 8).round()
    want = a.triu(16).tril(20) @ b
    b[:16] = b[64:] = math.nan
    assert_close(band_product(a, b), want)
