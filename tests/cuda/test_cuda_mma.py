"""Dots by `mma.sync`: on Hopper with TMA, and on other GPUs with `cp.async`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron.language as dl
from deuteron import ops

pytestmark = pytest.mark.cuda_only


@pytest.fixture(params=["sm_80", "sm_90a"])
def by_mma(request, monkeypatch, scheduled):
    """`scheduled` on each architecture, with what fills the rings there."""
    monkeypatch.setenv("DEUTERON_ARCH", request.param)
    has = ["load_matrices", "copy_async" if request.param == "sm_80" else "tma_"]
    return partial(
        scheduled, has=has, lacks=["wgmma"], target=request.param, wgmma=0, tensor_cores=1
    )


def product(a, b, depth: dl.constexpr):
    sums = torch.int32 if a.dtype == torch.int8 else torch.float32
    out = a.new_empty([a.size(0), b.size(1)], dtype=sums)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=sums)
        for k in dl.tile(depth):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc
    return out


@pytest.mark.parametrize(
    ("dtype", "layout", "transposed"),
    [
        *((torch.float16, layout, 0) for layout in ("tn", "tt", "nn", "nt")),
        (torch.bfloat16, "tt", 1),
        (torch.float32, "tn", 0),
        (torch.float32, "tt", 1),
        (torch.int8, "tn", 0),
        (torch.float8_e4m3fn, "tn", 0),
    ],
    ids=str,
)
def test_types_and_layouts(dtype, layout, transposed, by_mma, randn):
    a, b = (randn(*shape).mul(2).round().to(dtype) for shape in [(144, 208), (208, 80)])
    a = a.T.contiguous().T if layout[0] == "n" else a
    b = b.T.contiguous().T if layout[1] == "n" else b
    a, b = a[:139], b[:, :75]
    config = {"transposed": transposed, "cluster": 1}
    got = by_mma(product, a, b, 199, **config)
    assert_close(got.double(), a[:, :199].double() @ b[:199].double(), rtol=0, atol=0)


def test_eight_columns(by_mma, randn):
    a, b = randn(3, 256).round().half(), randn(256, 200).round().half()
    got = by_mma(product, a, b, 256, transposed=1)
    assert_close(got, a.float() @ b.float(), rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, by_mma, randn):
    q, k, v = (randn(1, 2, 200, 64, dtype=torch.float16) for _ in range(3))
    got = by_mma(ops.flash_attention, q, k, v, causal)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    assert_close(got.float(), want, rtol=0, atol=4e-3)
