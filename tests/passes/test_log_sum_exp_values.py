"""Log-sum-exps stay right at the edges of the float range, on every back end."""

import math

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

MASKS = [-1e9, -1e30, torch.finfo(torch.float32).min, -math.inf]


@deuteron.kernel
def tempered(x):
    out = torch.empty_like(x)
    for rows in dl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :] * 0.37, 1)
    return out


@deuteron.kernel
def tempered_mean(x, values):
    out = x.new_empty([x.size(0)])
    for rows in dl.tile(x.size(0)):
        top = dl.full([rows], float("-inf"))
        total = dl.zeros([rows])
        mean = dl.zeros([rows])
        for columns in dl.tile(x.size(1), block_size=64):
            scores = x[rows, columns] * 0.37
            new_top = torch.maximum(top, scores.amax(1))
            weights = torch.exp(scores - new_top[:, None])
            rescale = torch.exp(top - new_top)
            total = total * rescale + weights.sum(1)
            mean = mean * rescale + (weights * values[None, columns]).sum(1)
            top = new_top
        out[rows] = mean / total
    return out


@pytest.mark.parametrize("mask", MASKS)
def test_masks_that_come_before_the_scale(mask, randn):
    x, values = randn(8, 600), randn(600)
    for row in range(3):
        x[row, :500] = mask * (1 - row / 7)
        x[3 + row] = mask * (1 - row / 7)
    x[6, 300] = 3e30
    want = torch.softmax(x * 0.37, 1)
    assert_close(tempered(x), want, equal_nan=True)
    assert_close(tempered_mean(x, values), want @ values, equal_nan=True)
