"""Gradients through the loops of a kernel: recurrences, online softmaxes and saved products."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def gradients(function, args):
    args = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in args]
    out = function(*args)
    weights = torch.arange(out.numel(), device=out.device).remainder(5).add(1).view(out.shape)
    leaves = [x for x in args if torch.is_tensor(x)]
    return out, torch.autograd.grad(out, leaves, weights.to(out.dtype), materialize_grads=True)


def check(kernel, reference, *args):
    assert_close(gradients(kernel, args), gradients(reference, args), rtol=1e-4, atol=1e-4)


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
