"""Dots on the tensor cores with operands of 8 and 32 bits, and with weights that threads expand."""

import pytest
import torch
from torch.testing import assert_close

import deuteron.language as dl

pytestmark = pytest.mark.cuda_only

KINDS = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "s8",
    torch.float32: "tf32",
    torch.bfloat16: "bf16",
}


def exactly(got, want):
    assert_close(got.double(), want.double(), rtol=0, atol=0)


def product(a, b):
    sums = torch.int32 if a.dtype == torch.int8 else torch.float32
    out = a.new_empty([a.size(0), b.size(1)], dtype=sums)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=sums)
        for k in dl.tile(a.size(1)):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc
    return out


@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("layout", ["tn", "tt", "nt"])
def test_each_type_in_each_layout(dtype, transposed, layout, scheduled, randn):
    a, b = (randn(*shape).mul(2).round().to(dtype) for shape in [(144, 304), (304, 80)])
    a = a.T.contiguous().T if layout[0] == "n" else a
    b = b.T.contiguous().T if layout[1] == "n" else b
    is_across = layout[transposed] == "nt"[transposed] and dtype != torch.bfloat16
    has = ["tma_load", f"Operands::{KINDS[dtype]}"]
    if is_across and not (transposed and layout == "nt"):
        has.append("wgmma_registers")
    got = scheduled(product, a, b, has=has, wgmma=1, transposed=transposed, cluster=1)
    exactly(got, a.double() @ b.double())


def test_long_sums_of_fp8_keep_their_low_bits(scheduled, randn):
    a = randn(64, 4096).abs().to(torch.float8_e4m3fn)
    got = scheduled(product, a, a.T, has=["Operands::e4m3"], tensor_cores=1, cluster=1)
    assert_close(got.double(), a.double() @ a.double().T, rtol=1e-3, atol=0)


def nibble_product(x, w, scales):
    out = x.new_empty([x.size(0), w.size(1)], dtype=torch.float32)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(x.size(1), block_size=128):
            packed = w[k.begin // 2 : k.begin // 2 + 64, j]
            codes = torch.stack([(packed << 4) >> 4, packed >> 4], dim=1).reshape(k, j)
            weights = codes.to(x.dtype) * scales[k.begin // 128, j][None, :]
            acc = dl.dot(x[i, k], weights, acc=acc)
        out[i, j] = acc
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("config", "has", "lacks"),
    [
        (
            {"transposed": 1, "cluster": 1, "block_sizes": [8, 128], "threads": 128},
            ["fma_pairs", "65536u >>"],
            ["global_load", "named_sync(1"],
        ),
        ({"transposed": 1, "cluster": 2, "resident": 2}, ["send_vector"], []),
        (
            {"transposed": 0, "wgmma": 1, "cluster": 1, "block_sizes": [64, 64]},
            ["wgmma_shared"],
            [],
        ),
    ],
    ids=["registers", "split", "shared"],
)
def test_packed_weights(dtype, config, has, lacks, scheduled, randn):
    x = randn(5, 384).round().to(dtype)
    codes = randn(384, 208).mul(6).round().clamp(-8, 7).to(torch.int8)
    scales = randn(3, 208).mul(2).round().div(4).to(dtype)
    packed = codes[::2] & 15 | codes[1::2] << 4
    got = scheduled(
        nibble_product, x, packed, scales, has=has, lacks=lacks, tensor_cores=1, **config
    )
    exactly(got, x.double() @ (codes * scales.double().repeat_interleave(128, 0)))


def crumb_product(x, w):
    out = x.new_empty([x.size(0), w.size(0)], dtype=torch.float32)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(x.size(1), block_size=512):
            packed = w[j, k.begin // 4 : k.begin // 4 + 128]
            codes = packed[:, :, None] >> 2 * dl.arange(4) & 3
            acc = dl.dot(x[i, k], (codes - 2).reshape(j, k).to(x.dtype).T, acc=acc)
        out[i, j] = acc
    return out


def test_weights_of_2_bits(scheduled, randn):
    x, w = randn(3, 1024).round().bfloat16(), randn(100, 256).mul(999).int().to(torch.int8)
    got = scheduled(crumb_product, x, w, has=["(64u >>", "wgmma_registers"], transposed=1)
    codes = w[:, :, None] >> 2 * torch.arange(4, device=w.device) & 3
    exactly(got, x.double() @ (codes - 2).flatten(1).double().T)


def test_bytes_wrap_before_they_become_halves(scheduled, backend):
    def shifted(x):
        out = x.new_empty([3, x.size(0)], dtype=torch.float16)
        for i in dl.tile(x.size(0), block_size=256):
            out[0, i] = (x[i] - 128).half()
            out[1, i] = (x[i] + 1).half()
            out[2, i] = (((x[i] & 15) ^ 8) - 8).half()
        return out

    x = torch.arange(256, device=backend.device).to(torch.uint8)
    got = scheduled(shifted, x, has=["fma_pairs"], threads=32)
    exactly(got, torch.stack([x - 128, x + 1, ((x & 15) ^ 8) - 8]))


def test_weights_of_16_bits_are_rounded(scheduled, randn):
    def rounded_product(x, w):
        out = x.new_empty([x.size(0), w.size(1)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j], dtype=torch.float32)
            for k in dl.tile(x.size(1) - 8):
                acc = dl.dot(x[i, k], w[k, j].to(x.dtype), acc=acc)
            out[i, j] = acc
        return out

    x, w = randn(20, 144).sign().bfloat16(), randn(144, 72).mul(9000).to(torch.int16)
    got = scheduled(rounded_product, x, w, has=["wgmma_registers"], transposed=1, wgmma=1)
    exactly(got, x[:, :-8].double() @ w[:-8].bfloat16().double())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32], ids=str)
def test_one_product_feeds_the_next(dtype, scheduled, randn):
    def chained(q, k, v):
        out = q.new_empty(q.shape, dtype=torch.float32)
        for i in dl.tile(q.size(0)):
            acc = dl.zeros([i, q.size(1)], dtype=torch.float32)
            for j in dl.tile(k.size(0)):
                scores = dl.dot(q[i, :], k[j, :].T).clamp(-4, 4)
                acc = dl.dot(scores.to(v.dtype), v[j, :], acc=acc)
            out[i, :] = acc
        return out

    q, k, v = (randn(*shape).round().to(dtype) for shape in [(100, 64), (208, 64), (64, 208)])
    has = ["regroup_bytes"] if dtype.itemsize == 1 else ["Operands::tf32"]
    got = scheduled(chained, q, k, v.T, has=has, tensor_cores=1, cluster=1)
    exactly(got, (q.double() @ k.double().T).clamp(-4, 4) @ v.double().T)
