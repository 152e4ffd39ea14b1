"""Products of narrow and mixed dtypes, 4-bit floats and block-scaled matrices."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([E2M1, -E2M1])


def unpack(codes):
    return torch.stack([E2M1[codes.long() & 15], E2M1[codes.long() >> 4]], -1).flatten(-2)


def small_numbers(*shape, dtype):
    """Sums of their products are exact in float32, and each dtype holds them."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("left", "right", "total"),
    [
        (E4M3, E4M3, torch.float32),
        (E5M2, E4M3, torch.float32),
        (torch.bfloat16, E5M2, torch.float32),
        (torch.int8, E4M3, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float16, torch.float16, torch.float16),
    ],
    ids=str,
)
def test_dots_of_narrow_and_mixed_dtypes(backend, left, right, total):
    @deuteron.kernel
    def product(a, b, total):
        out = a.new_empty([a.size(0), b.size(1)], dtype=total)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j], total)
            for k in dl.tile(a.size(1)):
                acc = dl.dot(a[i, k], b[k, j], acc=acc)
            out[i, j] = acc
        return out

    a, b = small_numbers(20, 70, dtype=left), small_numbers(70, 9, dtype=right)
    if left == torch.int8:
        a *= 31
    got = product(a.to(backend.device), b.to(backend.device), total)
    assert torch.equal(got.cpu(), (a.float() @ b.float()).to(total))


def test_other_spellings_of_products(backend):
    @deuteron.kernel
    def products(a, eights):
        out = a.new_empty([6, 8, 8])
        for _ in dl.grid(1):
            v, e = a[:, :], eights[:, :]
            rounded = e @ e
            assert (
                rounded.dtype == e.dtype and dl.dot(e, e, out_dtype=torch.half).dtype == torch.half
            )
            out[0] = rounded
            out[1] = torch.addmm(v, e, e)
            out[2] = torch.addmm(v, v, v, beta=0.5, alpha=2)
            out[3] = torch.addmm(v / 0, v, v, beta=0)
            out[4] = F.linear(v, v, a[0, :])
            out[5] = torch.mv(v, a[1, :])[:, None] + torch.dot(a[0, :], a[1, :])
        return out

    a = small_numbers(8, 8, dtype=torch.float32)
    square = a @ a
    want = [square.to(E4M3).float(), a + square, a / 2 + 2 * square, square, F.linear(a, a, a[0])]
    want.append((a @ a[1] + a[0] @ a[1])[:, None].expand(8, 8))
    got = products(a.to(backend.device), a.to(backend.device, E4M3))
    assert torch.equal(got.cpu(), torch.stack(want))


def test_a_batch_of_one_broadcasts(backend):
    @deuteron.kernel
    def product(a, b):
        out = a.new_empty([a.size(0), a.size(1), b.size(1)], dtype=torch.float32)
        for g, i in dl.tile(a.shape[:2]):
            out[g, i, :] = dl.dot(a[g, i, :], b[None, :, :])
        return out

    a, b = small_numbers(3, 5, 7, dtype=torch.half), small_numbers(7, 2, dtype=torch.half)
    got = product(a.to(backend.device), b.to(backend.device))
    assert torch.equal(got.cpu(), a.float() @ b.float())


def test_unpacking(backend):
    @deuteron.kernel
    def unpacked(codes, halves):
        pairs = halves.new_empty([256, 2], dtype=torch.float32)
        groups = halves.new_empty([2, 32, 16], dtype=torch.float16)
        flat = codes.view(-1)
        for t in dl.tile(256):
            pairs[t, 0], pairs[t, 1] = dl.float4_e2m1fn_x2_to_float32(flat[t])
        for t in dl.tile(32):
            fours = dl.load_float4_e2m1fn_x16_to_float16(codes, 31 - t.index)
            sixteens = dl.load_bfloat16_x16_to_float16(halves, t.index, extra_mask=t.index < 30)
            for lane in dl.static_range(16):
                groups[0, t, lane], groups[1, t, lane] = fours[lane], sixteens[lane]
        return pairs, groups

    codes, halves = torch.arange(256).byte().view(4, 64), torch.randn(6, 80).bfloat16()
    packed = codes.to(backend.device).view(torch.float4_e2m1fn_x2)
    pairs, groups = unpacked(packed, halves.to(backend.device))
    assert torch.equal(pairs.cpu(), unpack(codes).view(256, 2))
    assert torch.equal(groups[0].cpu(), unpack(codes).view(32, 16).flip(0).half())
    assert torch.equal(groups[1].cpu(), F.pad(halves.view(30, 16), (0, 0, 0, 2)).half())


FORMATS = {"e4m3": E4M3, "e5m2": E5M2, "bf16": torch.bfloat16, "fp16": torch.float16}


def scaled_matrix(rows, depth, format, scale_dtype):
    """The data, its scales, and the numbers that they stand for."""
    if format == "e2m1":
        data = torch.randint(256, (rows, depth // 2), dtype=torch.uint8)
        numbers = unpack(data)
    else:
        data = small_numbers(rows, depth, dtype=FORMATS[format])
        numbers = data.float()
    if scale_dtype == E4M3:
        scales = small_numbers(rows, depth // 16, dtype=E4M3)
        return data, scales, numbers * scales.float().repeat_interleave(16, 1)
    scales = torch.randint(125, 130, (rows, depth // 32), dtype=torch.uint8)
    scales[0, 0] = 255
    factors = torch.where(scales == 255, math.nan, 2.0 ** (scales.float() - 127))
    return data, scales, numbers * factors.repeat_interleave(32, 1)


@pytest.mark.parametrize(
    ("left", "right", "scale_dtype"),
    [
        ("e4m3", "e5m2", torch.uint8),
        ("fp16", "bf16", torch.uint8),
        ("e2m1", "e4m3", torch.uint8),
        ("e2m1", "e2m1", E4M3),
    ],
    ids=str,
)
def test_block_scaled_products(backend, left, right, scale_dtype):
    @deuteron.kernel
    def product(a, a_scale, left, b, b_scale, right):
        out = a.new_empty([a.size(0), b.size(1)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.full([i, j], 1.0)
            out[i, j] = dl.dot_scaled(
                a[i, :], a_scale[i, :], left, b[:, j], b_scale[j, :], right, acc
            )
        return out

    *a, rows = scaled_matrix(20, 96, left, scale_dtype)
    *b, columns = scaled_matrix(9, 96, right, scale_dtype)
    a, b = ([x.to(backend.device) for x in pair] for pair in (a, b))
    got = product(*a, left, b[0].T, b[1], right)
    assert_close(got.cpu(), rows @ columns.T + 1, rtol=0, atol=0, equal_nan=True)


def test_block_scaled_products_over_tiles_of_raw_bytes(backend):
    @deuteron.kernel
    def gram(a, scales):
        out = a.new_empty([a.size(0), a.size(0)], dtype=torch.float32)
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j])
            for k in dl.tile(a.size(1), block_size=64):
                groups = k.begin // 32 + dl.arange(2)
                acc += dl.dot_scaled(a[i, k], scales[i, groups], "e4m3", a[j, k].T, None, "e4m3")
            out[i, j] = acc
        return out

    a, scales, numbers = scaled_matrix(10, 128, "e4m3", torch.uint8)
    got = gram(a.view(torch.uint8).to(backend.device), scales.to(backend.device))
    assert_close(got.cpu(), numbers @ a.float().T, rtol=0, atol=0, equal_nan=True)
