"""A carry that has its loop's own axis shows masked lanes, which are the same on each back end."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


def along_lanes(x):
    weights = (x - x.amax(1, keepdim=True)).exp()
    order = x.argsort(dim=1)
    return x.cumsum(1) + x.sort(dim=1)[0] + order + x.gather(1, order), weights


def test_ops_along_the_axis(randn):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty([x.size(0), 16])
        block = dl.register_block_size(16, 16)
        for rows in dl.tile(x.size(0)):
            lanes = dl.zeros([rows, block])
            for t in dl.tile(x.size(1), block_size=block):
                moved, weights = along_lanes(x[rows, t])
                lanes = lanes + moved + weights / weights.sum(1, keepdim=True)
            out[rows, dl.arange(block)] = lanes
        return out

    x, want = randn(2, 20), 0
    for tile in x.split(16, 1):
        tail = 0, 16 - tile.size(1)
        softmax = F.pad(tile, tail).exp() / tile.exp().sum(1, keepdim=True)
        want = want + F.pad(along_lanes(tile)[0], tail) + softmax
    assert_close(kernel(x), want)


def test_ops_across_the_axis(randn):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty([1])
        block = dl.register_block_size(16, 16)
        for i in dl.grid(1):
            least = dl.full([block], 99.0)
            for t in dl.tile(x.size(0), block_size=block):
                rows = torch.where(t.index[:, None] < x.size(0), x[t, :], 99.0)
                least = torch.minimum(least, rows.cumsum(1)[:, 2])
            out[i] = least.amin()
        return out

    x = randn(20, 4).abs()
    assert_close(kernel(x)[0], x[:, :3].sum(1).amin())
