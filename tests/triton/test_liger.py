"""Liger-Kernel, unmodified, gives PyTorch's results on our back ends, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.ops import (
    cross_entropy,
    geglu,
    jsd,
    kl_div,
    layer_norm,
    rms_norm,
    rope,
    softmax,
    swiglu,
)
from liger_kernel.ops.experimental import embedding
from torch.testing import assert_close


def rotated(q, k, cos, sin):
    def turn(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turn(q), turn(k)


def jensen_shannon(log_q, log_p):
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    total = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum()
    return total / 2 / len(log_q)


def cases(randn, n):
    """For each name: Liger's function, PyTorch's, and the arguments that have gradients."""
    x, y = randn(6, n), randn(6, n)
    weight, bias = randn(n), randn(n)
    labels = torch.tensor([3, -100, 0, n - 1, 3, 7], device=x.device)
    angles = randn(1, 5, 8).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    log_p = y.log_softmax(1)
    places = labels.clamp(0, 5)
    return {
        "rms_norm": (
            lambda x, w: rms_norm.LigerRMSNormFunction.apply(x, w, 1e-6),
            lambda x, w: F.rms_norm(x, [n], w, 1e-6),
            (x, weight),
        ),
        "layer_norm": (
            lambda x, w, b: layer_norm.LigerLayerNormFunction.apply(x, w, b, 1e-5),
            lambda x, w, b: F.layer_norm(x, [n], w, b, 1e-5),
            (x, weight, bias),
        ),
        "softmax": (softmax.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (x,)),
        "swiglu": (swiglu.LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, (x, y)),
        "geglu": (
            geglu.LigerGELUMulFunction.apply,
            lambda a, b: F.gelu(a, approximate="tanh") * b,
            (x, y),
        ),
        "rope": (
            lambda q, k: rope.LigerRopeFunction.apply(q, k, cos, sin),
            lambda q, k: rotated(q, k, cos, sin),
            (randn(2, 3, 5, 16), randn(2, 1, 5, 16)),
        ),
        "cross_entropy": (
            lambda x: cross_entropy.LigerCrossEntropyFunction.apply(x, labels, None)[0],
            lambda x: F.cross_entropy(x, labels),
            (x,),
        ),
        "kl_div": (
            lambda x: kl_div.LigerKLDivLossFunction.apply(x, log_p.exp(), "batchmean", False),
            lambda x: F.kl_div(x, log_p.exp(), reduction="batchmean"),
            (x.log_softmax(1),),
        ),
        "jsd": (
            lambda x: jsd.LigerJSDFunction.apply(x, log_p),
            lambda x: jensen_shannon(x, log_p),
            (x.log_softmax(1),),
        ),
        "embedding": (
            lambda table: embedding.LigerEmbeddingFunction.apply(table, places),
            lambda table: F.embedding(places, table),
            (x,),
        ),
    }


def outcome(function, args):
    """Liger writes to its inputs and to the gradients that it is given, so all are copies."""
    leaves = [x.clone().requires_grad_() for x in args]
    results = function(*(x.clone() for x in leaves))
    results = results if isinstance(results, tuple) else (results,)
    values = [y.detach().clone() for y in results]
    upstream = [torch.linspace(-1, 2, y.numel()).to(y).view(y.shape) for y in results]
    return values, torch.autograd.grad(results, leaves, upstream)


NAMES = [
    "rms_norm",
    "layer_norm",
    "softmax",
    "swiglu",
    "geglu",
    "rope",
    "cross_entropy",
    "kl_div",
    "jsd",
    "embedding",
]


@pytest.mark.parametrize("n", [50, 256])
@pytest.mark.parametrize("name", NAMES)
def test_liger(name, n, randn, routed):
    theirs, reference, args = cases(randn, n)[name]
    assert_close(outcome(theirs, args), outcome(reference, args), atol=1e-5, rtol=1e-4)
    assert routed
