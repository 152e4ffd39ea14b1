"""PyTorch's pointwise functions over the whole range, 8-bit floats, and Python's own numbers."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@deuteron.kernel
def apply_all(functions, x, y, outs):
    for t in dl.tile(x.size(0)):
        for function, out in zip(functions, outs, strict=True):
            value = function(x[t], y[t])
            assert value.dtype == out.dtype, f"the result is {value.dtype}, not {out.dtype}"
            out[t] = value


def check(backend, functions, x, y, reference=None, **tolerances):
    wants = [function(x.clone(), y.clone()) for function in functions]
    outs = [torch.empty_like(want, device=backend.device) for want in wants]
    apply_all(functions, x.to(backend.device), y.to(backend.device), outs)
    for function, got, want in zip(functions, outs, wants, strict=True):
        if reference is not None:
            want = function(x.to(reference), y.to(reference)).to(want.dtype)
        source = inspect.getsource(function)
        assert_close(got.cpu(), want, equal_nan=True, msg=source.__add__, **tolerances)


def all_pairs(values, dtype):
    return [column.clone() for column in torch.cartesian_prod(*[values.to(dtype)] * 2).T]


MAGNITUDES = [0, 1e-30, 1e-6, 0.1, 0.3, 0.5, 0.75, 0.999999, 1, 1.5, 2.5, 3, 7, 30, 1e3, 1e30]
FLOATS = torch.tensor([*MAGNITUDES, math.inf], dtype=torch.float64)
FLOATS = torch.cat([FLOATS, -FLOATS, torch.tensor([math.nan])])

LIBRARY = [
    lambda x, y: x.tan(),
    lambda x, y: torch.asin(x),
    lambda x, y: x.arccos(),
    lambda x, y: torch.arctan(input=x),
    lambda x, y: x.clamp(-80, 80).sinh(),
    lambda x, y: x.clamp(-80, 80).cosh(),
    lambda x, y: x.asinh(),
    lambda x, y: x.acosh(),
    lambda x, y: x.atanh(),
    lambda x, y: torch.special.erfc(x),
    lambda x, y: torch.special.gammaln(x.abs()),
    lambda x, y: torch.atan2(x, y),
    lambda x, y: torch.fmod(x.clamp(-1e3, 1e3), y),
]
COMPOSED = [
    lambda x, y: x.erfinv(),
    lambda x, y: x.log10(),
    lambda x, y: torch.logaddexp(x, y),
    lambda x, y: torch.logaddexp2(x.abs(), y),
    lambda x, y: x.hypot(y),
    lambda x, y: torch.xlogy(x, y),
    lambda x, y: torch.special.xlog1py(x, y),
    lambda x, y: torch.special.entr(x),
    lambda x, y: torch.special.expit(x),
    lambda x, y: x.deg2rad() + x.rad2deg(),
    lambda x, y: F.elu(x, 0.5),
    lambda x, y: F.selu(x),
    lambda x, y: F.celu(x, alpha=2.0),
    lambda x, y: F.hardsigmoid(x),
    lambda x, y: F.hardswish(x),
    lambda x, y: F.mish(x),
    lambda x, y: F.softsign(x),
    lambda x, y: F.softplus(x),
    lambda x, y: F.logsigmoid(x),
    lambda x, y: F.silu(x),
]
EXACT = [
    lambda x, y: torch.copysign(x, y.nan_to_num()),
    lambda x, y: x.nan_to_num().signbit(),
    lambda x, y: x.frac(),
    lambda x, y: x.nan_to_num(),
    lambda x, y: torch.nan_to_num(x, 1.0, posinf=2.0, neginf=-3.0),
    lambda x, y: torch.fmax(x, y),
    lambda x, y: x.fmin(y),
    lambda x, y: x.heaviside(y),
    lambda x, y: x.isposinf() | y.isneginf(),
    lambda x, y: x.isclose(y, rtol=0.3) ^ torch.isclose(x, y, equal_nan=True),
    lambda x, y: x.greater(y) | x.less_equal(1) & x.not_equal(y),
    lambda x, y: x.clip(y).clip(max=3).negative().absolute().fix().sgn(),
    lambda x, y: F.relu6(x),
    lambda x, y: F.hardtanh(x, -2.0, 0.5),
    lambda x, y: F.threshold(x, 0.5, 9.0),
    lambda x, y: F.hardshrink(x),
    lambda x, y: F.softshrink(x, 1.0),
]
# These cancel, so their error is relative to the inputs.
MIXING = [
    lambda x, y: torch.lerp(x, y, 0.7) + x.lerp(y, x),
    lambda x, y: torch.addcmul(x, x, y, value=0.5),
    lambda x, y: x.addcdiv(y, x.abs() + 1),
    lambda x, y: torch.rsub(x, y, alpha=3) + torch.subtract(x, y, alpha=2),
    lambda x, y: x.sigmoid().logit() + torch.logit(y, eps=0.125),
    lambda x, y: x.sinc() + torch.special.ndtr(y) + F.tanhshrink(x),
    lambda x, y: torch.float_power(x.abs(), y).float(),
    lambda x, y: torch.ldexp(x, y),
    lambda x, y: torch.logaddexp2(x, y),
    lambda x, y: x.round(decimals=1) + (y * 100).round(decimals=-1),
    lambda x, y: torch.div(x, y, rounding_mode="floor") + x.divide(y, rounding_mode="trunc"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_hold_over_the_whole_range(backend, dtype):
    x, y = all_pairs(FLOATS, dtype)
    rtol, atol = (2e-5, 1e-37) if dtype == torch.float32 else (1e-13, 1e-300)
    check(backend, LIBRARY + COMPOSED, x, y, torch.float64, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_choices_are_exact(backend, dtype):
    check(backend, EXACT, *all_pairs(FLOATS, dtype), rtol=0, atol=0)


def test_mixing_functions(backend):
    torch.manual_seed(0)
    check(backend, MIXING, torch.randn(99), torch.randn(99), rtol=1e-4, atol=1e-5)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_formulas_on_halves_round_once(backend, dtype):
    x, y = all_pairs(FLOATS[FLOATS.abs() < 100], dtype)
    check(backend, LIBRARY + COMPOSED + MIXING[1:2], x, y, torch.float64)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_erfinv_up_to_its_poles(backend, dtype):
    eps = torch.finfo(dtype).eps
    tail = 1 - torch.logspace(math.log10(eps / 2), -1, 200, dtype=dtype)
    x = torch.cat([torch.linspace(-1, 1, 401, dtype=dtype), tail])
    want = torch.where(
        x.abs() < 0.5,
        x.double().erfinv(),
        -x.sign() * torch.special.ndtri((1 - x.double().abs()) / 2) / 2**0.5,
    )
    got = torch.empty_like(x)
    apply_all([lambda x, y: x.erfinv()], x, x, [got])
    assert_close(got, want.to(dtype), rtol=4 * eps, atol=0)


def test_exact_logarithms_and_powers_of_two(backend):
    powers = 10.0 ** torch.arange(11)
    check(backend, [lambda x, y: x.log10()], powers, powers, torch.float64, rtol=0, atol=0)
    exponents = torch.tensor([-999, -277, -200, -149, -130, -1, 0, 100, 128, 200, 276, 999])
    x, n = torch.cartesian_prod(torch.tensor([0, 2.0**-149, -1.75, 1e38]), exponents.float()).T
    got = torch.empty(len(x), device=backend.device)
    apply_all([torch.ldexp], x.to(backend.device), n.to(backend.device, torch.int32), [got])
    assert torch.equal(got.cpu(), (x.double() * 2.0 ** n.double().clamp(max=500)).float())


INTEGER = [
    lambda x, y: x**y,
    lambda x, y: torch.pow(3, y.abs()) + 2**y,
    lambda x, y: torch.fmod(x, y | 1) + x.remainder(y | 1),
    lambda x, y: x.bitwise_left_shift(y & 7) + (x >> (y & 3)),
    lambda x, y: torch.addcmul(x, x, y, value=2) + torch.add(x, y, alpha=3) + torch.rsub(x, 1),
    lambda x, y: torch.fmax(x, y) + x.heaviside(y) + x.nan_to_num() + F.relu6(x),
    lambda x, y: x.signbit() ^ (x > 0).sign(),
    lambda x, y: torch.atan2(x, y) + torch.copysign(x, y) + x.atan(),
]


WHOLES = torch.tensor([-7, -2, -1, 0, 1, 2, 3, 11, 100])


def test_integer_functions(backend):
    check(backend, INTEGER, *all_pairs(WHOLES, torch.int8))


@interpreted
def test_integer_functions_in_64_bits(backend):
    check(backend, INTEGER, *all_pairs(WHOLES, torch.int64))


def in_place(x, y):
    x.mul_(2).add_(y, alpha=2)
    x.clamp_(min=-1)
    x.masked_fill_(y > 1, 5)
    z = torch.zeros_like(x)
    z.copy_(y.double())
    return x.exp_() + z.sub_(y.double() / 2) + y.fill_(3)


def test_in_place_methods_and_aten_operators(backend):
    def aten(x, y):
        return torch.ops.aten.add.Tensor(torch.ops.aten.silu(x), torch.ops.aten.tanh.default(y))

    torch.manual_seed(0)
    check(backend, [in_place, aten], torch.randn(40), torch.randn(40))


@interpreted
def test_the_default_dtype_is_pytorchs(backend):
    functions = [lambda x, y: x / y, lambda x, y: x * 0.1, lambda x, y: torch.where(x > 2, 0.1, 1)]
    torch.set_default_dtype(torch.float64)
    try:
        check(backend, functions, torch.arange(5), torch.arange(5) + 3, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_eight_bit_floats_convert_exactly_and_saturate(backend, dtype):
    @deuteron.kernel
    def convert(codes, wide):
        decoded = torch.empty_like(codes, dtype=torch.float32)
        doubled = torch.empty_like(codes)
        encoded = torch.empty_like(wide, dtype=codes.dtype)
        info = torch.finfo(codes.dtype)
        for t in dl.tile(codes.size(0)):
            decoded[t] = codes[t].float()
            doubled[t] = torch.where(codes[t] < math.inf, codes[t] * 2, codes[t])
        for t in dl.tile(wide.size(0)):
            encoded[t] = wide[t].to(codes.dtype)
        return decoded, doubled, encoded, (info.max, info.min, info.eps, info.tiny)

    codes = torch.arange(256).byte().view(dtype)
    finite = codes.float()[codes.float().isfinite()].sort().values
    wide = torch.cat([(finite[1:] + finite[:-1]) / 2, FLOATS.float()])
    decoded, doubled, encoded, limits = convert(codes.to(backend.device), wide.to(backend.device))
    info = torch.finfo(dtype)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert limits == (info.max, info.min, info.eps, info.tiny)
    assert_close(decoded.cpu(), codes.float(), **exact)
    twice = (codes.float() * 2).clamp(info.min, info.max)
    assert_close(
        doubled.cpu().float(), twice.where(codes.float() < math.inf, codes.float()), **exact
    )
    assert_close(encoded.cpu().float(), wide.clamp(info.min, info.max).to(dtype).float(), **exact)


def test_numbers_computed_on_the_device_are_as_wide_as_what_they_meet(backend):
    @deuteron.kernel
    def widen(real, whole, eps, stride, huge):
        reals = real.new_empty([3, real.size(0)])
        wholes = whole.new_empty([3, whole.size(0)])
        for t in dl.tile(real.size(0), block_size=2):
            reals[0, t] = real[t] * (1.0 / (t.begin + 3))
            reals[1, t] = real[t] * (eps * 2) + math.sqrt(t.end + eps)
            decay = 0.1
            for _ in range(t.begin):
                decay = decay * 0.7
            reals[2, t] = decay if t.begin < 4 else 0.3
            wholes[0, t] = whole[t] + (t.begin * stride * stride + 1)
            wholes[1, t] = whole[t] * huge
            wholes[2, t] = t.begin << 40
        return reals, wholes

    real, whole = torch.linspace(1, 2, 6, dtype=torch.float64), torch.arange(6)
    begin = whole // 2 * 2
    reals, wholes = widen(real.to(backend.device), whole.to(backend.device), 0.1, 10**6, 2**40 + 1)
    decay = torch.where(begin < 4, 0.1 * 0.7 ** begin.double(), 0.3)
    want = [real / (begin + 3), real * 0.2 + (begin.double() + 2.1).sqrt(), decay]
    assert_close(reals.cpu(), torch.stack(want), rtol=1e-14, atol=0)
    want = [whole + begin * 10**12 + 1, whole * (2**40 + 1), begin << 40]
    assert torch.equal(wholes.cpu(), torch.stack(want))


def test_math_on_numbers_of_the_device(backend):
    def formula(i):
        angle = math.radians(i * 10) + math.atan(i) - math.degrees(i / 7)
        return math.copysign(math.hypot(i, 0.1), 1.5 - i) + math.ldexp(angle, -i)

    @deuteron.kernel
    def tabulate(out):
        for i in dl.grid(out.size(0)):
            out[i] = formula(i)

    got = torch.empty(5, dtype=torch.float64, device=backend.device)
    tabulate(got)
    assert got.tolist() == pytest.approx([formula(i) for i in range(5)], rel=1e-14)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_inplace_rebinds_by_position_too(backend):
    @deuteron.kernel
    def activate(x, inplace):
        for t in dl.tile(x.size(0)):
            v = x[t]
            F.hardtanh(v, -2.0, 2.0, True)
            F.relu(v, inplace=inplace)
            x[t] = v
        return x

    assert activate(torch.tensor([-3.0, 3.0]), False).tolist() == [-2, 2]
    assert activate(torch.tensor([-3.0, 3.0]), True).tolist() == [0, 2]
