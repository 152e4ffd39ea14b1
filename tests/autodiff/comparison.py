"""Compares a kernel with a reference, in values and in gradients."""

import torch
from torch.testing import assert_close


def gradients(function, args):
    args = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in args]
    out = function(*args)
    weights = torch.arange(out.numel(), device=out.device).remainder(5).add(1).view(out.shape)
    out.backward(weights.to(out.dtype))
    leaves = [x for x in args if torch.is_tensor(x)]
    return out.detach(), [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def check(kernel, reference, *args):
    assert_close(gradients(kernel, args), gradients(reference, args), rtol=1e-4, atol=1e-4)
