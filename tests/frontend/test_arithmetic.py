"""Operators, type promotion, reductions and matrix products, against PyTorch.

Each case is a lambda, which the kernel inlines and PyTorch runs as it is.
"""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

# What the front end composes is the same for all back ends, and one of them needs no compiler.
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def name_of(case):
    return inspect.getsource(case).partition(":")[2].strip(" ,\n")


def sample(backend, dtype, *shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 3
    if dtype == torch.bool:
        return (values > 0).to(backend.device)
    if not dtype.is_floating_point:
        values = values.abs() + 1 if dtype == torch.uint8 else values.sign() * (values.abs() + 1)
    return values.to(backend.device, dtype)


@deuteron.kernel
def pointwise(function, x, y, dtype):
    out = torch.empty_like(x, dtype=dtype)
    for t in dl.tile(x.size(0)):
        value = function(x[t], y[t])
        assert value.dtype == dtype, f"the result is {value.dtype}, not {dtype}"
        out[t] = value
    return out


def check_pointwise(backend, function, left, right):
    x, y = sample(backend, left, 45), sample(backend, right, 45, seed=1)
    want = function(x, y)
    assert_close(pointwise(function, x, y, want.dtype), want, equal_nan=True)


FLOAT_CASES = [
    lambda x, y: -x + (+y) - 2 * x / y,
    lambda x, y: x // y + x % y,
    lambda x, y: x**2 + y**3 + x**-1 + y**-2,
    lambda x, y: x.abs() ** 0.5 + y.abs() ** -0.5,
    lambda x, y: 2**x + torch.pow(x.abs(), y / 4),
    lambda x, y: torch.exp(x) + y.exp2() + torch.expm1(input=x),
    lambda x, y: x.log() + torch.log2(y) + torch.log1p(x) + torch.log10(y),
    lambda x, y: torch.sqrt(x) * torch.rsqrt(y),
    lambda x, y: torch.tanh(x) + torch.erf(y),
    lambda x, y: torch.sin(x) * torch.cos(y),
    lambda x, y: x.floor() + x.ceil() * y.round() - y.trunc(),
    lambda x, y: torch.sigmoid(x),
    lambda x, y: F.silu(x),
    lambda x, y: F.gelu(x),
    lambda x, y: F.gelu(x, approximate="tanh"),
    lambda x, y: F.softplus(x, beta=2),
    lambda x, y: F.logsigmoid(x),
    lambda x, y: F.relu(x) + torch.relu(y) + F.leaky_relu(x, 0.2),
    lambda x, y: x.clamp(-1, 2) + torch.clamp(y, min=x) + x.clamp_max(0.3) + y.clamp_min(1),
    lambda x, y: torch.maximum(x.log(), y) + torch.minimum(x, y) + torch.max(x, y),
    lambda x, y: torch.where(x > y, x, float("-inf")),
    lambda x, y: torch.where(x <= 0.1, 1.0, 0),
    lambda x, y: x.masked_fill(y >= 0, 3).where(x != y, y),
    lambda x, y: x.sign() * y.square() + x.reciprocal(),
    lambda x, y: x.log().isnan() | (y / 0).isinf() & x.sqrt().isfinite(),
    lambda x, y: torch.add(x, y, alpha=2).sub(1).mul(y).div(2, rounding_mode="trunc"),
    lambda x, y: x * math.log(2) / math.sqrt(abs(-3)) + torch.finfo(x.dtype).eps,
    lambda x, y: torch.full_like(x, 2) + torch.zeros_like(y) + x.new_zeros([]),
    lambda x, y: x.half().float() + y.to(torch.int32).type_as(x) + x.to(dtype=torch.bfloat16),
]


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("function", FLOAT_CASES, ids=name_of)
def test_float_functions(backend, function, dtype):
    check_pointwise(backend, function, dtype, dtype)


INTEGER_CASES = [
    lambda x, y: x // y * 100 + x % y,
    lambda x, y: (x & y) + (x | 3) - (x ^ y) + ~x,
    lambda x, y: (x << 2) + (y >> 1),
    lambda x, y: x**2 - abs(y) ** 3 + x**0,
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: x / y + torch.exp(x),
    lambda x, y: x * 0.5,
    lambda x, y: x.floor().clamp(0, 3) + x.sign(),
    lambda x, y: torch.logical_and(x, y - 1) ^ torch.logical_not(x + 1),
    lambda x, y: (x > 0) + (y > 0) * (x.lt(2)),
    lambda x, y: (x > 0) + 1,
    lambda x, y: torch.where(x == y, 1, 0),
    lambda x, y: x + torch.iinfo(torch.int8).max // 2,
]


@interpreted
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("function", INTEGER_CASES, ids=name_of)
def test_integer_functions(backend, function, dtype):
    check_pointwise(backend, function, dtype, dtype)


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PROMOTING_CASES = [
    lambda x, y: x + y,
    lambda x, y: x < y,
    lambda x, y: torch.where(x > 0, x, y),
    lambda x, y: x * y.new_ones([]),
]


@interpreted
@pytest.mark.parametrize("function", PROMOTING_CASES, ids=name_of)
def test_promotion(backend, function):
    for left in DTYPES:
        for right in DTYPES:
            check_pointwise(backend, function, left, right)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_after_each_operator_and_literals_do_not(backend, dtype):
    def function(x, y):
        return x * 0.1 + y

    x, y = sample(backend, dtype, 300), sample(backend, dtype, 300, seed=1)
    want = ((x.float() * 0.1).to(dtype).float() + y.float()).to(dtype)
    assert_close(pointwise(function, x, y, dtype), want, rtol=0, atol=0)


def test_python_numbers_do_not_narrow(backend):
    @deuteron.kernel
    def mix(small, real, limit, gain):
        below = torch.empty_like(small, dtype=torch.bool)
        scaled = torch.empty_like(real)
        for t in dl.tile(small.size(0)):
            below[t] = (small[t] < limit) & (small[t] < 300)
            scaled[t] = real[t] * (gain / 3)
        return below, scaled

    small, real = sample(backend, torch.int8, 9), sample(backend, torch.float64, 9)
    for limit in (256, 2**40):
        below, scaled = mix(small, real, limit, 0.1)
        assert below.all()
        assert_close(scaled, real * (0.1 / 3), rtol=1e-15, atol=0)


@deuteron.kernel
def by_rows(function, x, like):
    out = torch.empty_like(like)
    for t in dl.tile(x.size(0)):
        value = function(x[t, ...])
        assert value.dtype == like.dtype and value.dim() == like.dim()
        out[t] = value
    return out


REDUCTIONS = [
    lambda v: v.sum(1),
    lambda v: torch.sum(v, dim=(1, 2), keepdim=True),
    lambda v: v.sum(-1, dtype=torch.float64),
    lambda v: v.transpose(1, 2).amax(dim=1),
    lambda v: torch.amin(v, [-1, 1]),
    lambda v: v.prod(1, True),
    lambda v: (v > 0).any(1) ^ (v > -2).all(1),
    lambda v: v.float().mean(2),
    lambda v: v.logsumexp(2),
    lambda v: v[:, None].sum(1).sum(1)[:, :, None].expand(-1, -1, 4).sum(2),
    lambda v: torch.softmax(v, -1, torch.float32),
    lambda v: F.log_softmax(v.float(), dim=1),
]


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("function", REDUCTIONS, ids=name_of)
def test_reductions(backend, function, dtype):
    x = sample(backend, dtype, 7, 3, 5)
    want = function(x)
    assert_close(by_rows(function, x, want), want)


def test_half_reductions_accumulate_in_float32(backend):
    def total(v):
        return v.sum(1) + v.mean(1)

    x = torch.ones(3, 3000, dtype=torch.bfloat16, device=backend.device)
    assert_close(by_rows(total, x, total(x)), total(x))


def test_logsumexp_of_infinities(backend):
    def function(v):
        return v.logsumexp(1)

    x = torch.tensor([[-math.inf] * 3, [0, math.inf, 1], [0, -math.inf, 1]], device=backend.device)
    assert_close(by_rows(function, x, function(x)), function(x))


def test_mean_over_a_tile_divides_by_its_block_size_and_warns(backend):
    @deuteron.kernel
    def means(x):
        out = x.new_empty([2])
        for t in dl.tile(x.size(0), block_size=8):
            out[t.id] = x[t].mean()
        return out

    with pytest.warns(deuteron.KernelWarning, match="partial tile"):
        assert means(torch.ones(12, device=backend.device)).tolist() == [1, 0.5]


@deuteron.kernel(dot_precision="ieee")
def product(step, a, b):
    batch, m, depth = a.shape
    out = a.new_empty([batch, m, b.size(2)], dtype=torch.float32)
    for g, i, j in dl.tile(out.shape):
        acc = dl.zeros([g, i, j])
        for k in dl.tile(depth):
            acc = step(acc, a[g, i, k], b[g, k, j])
        out[g, i, j] = acc
    return out


PRODUCTS = [
    lambda acc, a, b: dl.dot(a, b, acc=acc),
    lambda acc, a, b: acc + dl.dot(a, b),
    lambda acc, a, b: torch.baddbmm(acc, a, b),
    lambda acc, a, b: acc + torch.bmm(a.float(), b.float()),
    lambda acc, a, b: acc + (b.mT.float() @ a.mT.float()).mT,
]


@pytest.mark.parametrize("step", PRODUCTS, ids=name_of)
def test_batched_products(backend, step):
    a, b = sample(backend, torch.half, 3, 9, 21), sample(backend, torch.half, 3, 21, 5, seed=1)
    assert_close(product(step, a, b), a.float() @ b.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sizes", [(1, 5, 3), (4, 1, 3), (4, 5, 1), (4, 0, 3), (4, 5, 3)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float64], ids=str)
def test_products_of_any_size(backend, sizes, dtype):
    @deuteron.kernel
    def whole(a, b, dtype):
        out = a.new_empty([a.size(0), b.size(1)], dtype=dtype)
        for _ in dl.grid(1):
            value = dl.dot(a[:, :], b[:, :])
            assert value.dtype == dtype
            out[:, :] = value
        return out

    m, k, n = sizes
    a, b = sample(backend, dtype, m, k) * 9, sample(backend, dtype, k, n, seed=1)
    wide = torch.int32 if dtype == torch.int8 else dtype
    assert_close(whole(a, b, wide), (a.double() @ b.double()).to(wide))


def test_attention_with_tiles_for_batch_and_head(backend):
    @deuteron.kernel(dot_precision="ieee")
    def attend(q, k, v):
        out = torch.empty_like(q)
        for b, h, i in dl.tile(q.shape[:3]):
            scores = q[b, h, i, :] @ k[b, h, :, :].transpose(-1, -2)
            out[b, h, i, :] = torch.matmul(scores.softmax(-1), v[b, h, :, :])
        return out

    q, k, v = (sample(backend, torch.float32, 2, 3, 5, 4, seed=seed) / 3 for seed in range(3))
    assert_close(attend(q, k, v), F.scaled_dot_product_attention(q, k, v, scale=1))


def test_accumulating_a_rounded_product_warns(backend):
    @deuteron.kernel
    def lossy(a):
        out = torch.empty_like(a, dtype=torch.float32)
        for _ in dl.grid(1):
            acc = torch.addmm(dl.zeros([4, 4]), a[:, :], a[:, :])
            acc += a[:, :] @ a[:, :]
            out[:, :] = acc
        return out

    a = sample(backend, torch.bfloat16, 4, 4)
    with pytest.warns(deuteron.KernelWarning, match="dl.dot"):
        got = lossy(a)
    exact = a.float() @ a.float()
    assert_close(got, exact + exact.bfloat16())
