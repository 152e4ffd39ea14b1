"""Attention's backward where one tile holds all the keys, so that `q` needs no atomics."""

import pytest
import torch
import torch.nn.functional as F

from deuteron import ops
from deuteron.bench.accuracy import Gate


def backward_ir(keys, target="sm_90a", dtype=torch.bfloat16, width=64):
    q, k = (torch.empty(2, 2, n, width, dtype=dtype, device="meta") for n in (128, keys))
    return ops.flash_attention.bind((q, k, k)).to_code("ir", target, backward=True)


def test_one_tile_of_keys_needs_no_clearing_and_no_conversion():
    assert "atomic" not in backward_ir(128)
    assert backward_ir(128).count("\nkernel ") + 2 == backward_ir(256).count("\nkernel ")


@pytest.mark.parametrize(
    "options",
    [
        {"keys": 129},
        {"keys": 128, "target": "sm_80"},
        {"keys": 128, "dtype": torch.float32},
        {"keys": 128, "width": 256},
    ],
)
def test_a_tile_that_would_not_fit_stays_open(options):
    assert "atomic" in backward_ir(**options)


@pytest.mark.cuda_only
@pytest.mark.parametrize(
    ("queries", "keys", "width", "causal"),
    [(128, 128, 128, True), (200, 72, 64, False), (40, 104, 64, True)],
)
def test_values(queries, keys, width, causal, randn):
    q, k, v, g = (
        randn(1, 2, n, width, dtype=torch.bfloat16) for n in (queries, keys, keys, queries)
    )
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    F.scaled_dot_product_attention(*wide, is_causal=causal).backward(g.double())
    gradients = ops.flash_attention.vjp((q, k, v, causal), g, wrt=[0, 1, 2])
    gate = Gate([x.grad for x in wide], torch.bfloat16)
    assert gate.objection(list(gradients[:3])) is None
