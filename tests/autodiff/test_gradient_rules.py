"""The gradient of each function of the language is PyTorch's, at kinks, ties and extremes too."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def each(functions):
    names = [inspect.getsource(f).strip(" ,\n").removeprefix("lambda x, y: ") for f in functions]
    return pytest.mark.parametrize("function", functions, ids=[n.split("(x, y)")[0] for n in names])


@deuteron.kernel(config=deuteron.Config(block_sizes=[4]))
def by_rows(function, x, y, like):
    out = torch.empty_like(like)
    for t in dl.tile(x.size(0)):
        out[t] = function(x[t], y[t])
    return out


def gradients(function, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    out = function(x, y)
    weights = torch.arange(out.numel(), device=out.device).remainder(7).add(1).view(out.shape)
    if out.requires_grad:
        out.backward(weights.to(out.dtype))
    found = {"out": out.detach(), "x": x.grad, "y": y.grad}
    return {k: (torch.zeros_like(x) if v is None else v).cpu() for k, v in found.items()}


def check(backend, function, x, y, reference=None, **tolerances):
    """Where PyTorch has NaN for a gradient, there may be a limit, which is as good."""
    want = gradients(reference or function, x, y)
    like = want["out"].to(backend.device)
    x, y = x.to(backend.device), y.to(backend.device)
    got = gradients(lambda x, y: by_rows(function, x, y, like), x, y)
    for name in "xy":
        got[name] = torch.where(want[name].isnan() | want["out"].isnan().all(), math.nan, got[name])
    assert_close(got, want, equal_nan=True, **tolerances)


def all_pairs(magnitudes, dtype):
    values = torch.tensor([0, *magnitudes, *(-x for x in magnitudes)], dtype=dtype)
    return [column.clone() for column in torch.cartesian_prod(values, values).T]


POINTWISE = [
    lambda x, y: -x + y,
    lambda x, y: x - y * y,
    lambda x, y: x * y,
    lambda x, y: x / y,
    lambda x, y: 1 / x + 3 / y,
    lambda x, y: x.abs(),
    lambda x, y: x.exp() + y.exp2(),
    lambda x, y: x.expm1(),
    lambda x, y: x.abs().log() + y.abs().log2(),
    lambda x, y: x.log1p(),
    lambda x, y: x.log10(),
    lambda x, y: x.sqrt() + y.rsqrt(),
    lambda x, y: x.tanh() + y.erf(),
    lambda x, y: x.erfc(),
    lambda x, y: x.erfinv(),
    lambda x, y: x.sin() + y.cos(),
    lambda x, y: x.tan(),
    lambda x, y: x.asin() + y.acos(),
    lambda x, y: x.atan() + y.asinh(),
    lambda x, y: x.sinh() * 2,
    lambda x, y: x.cosh(),
    lambda x, y: x.acosh() + y.atanh(),
    lambda x, y: (x + 0.125).lgamma(),
    lambda x, y: x.floor() + x.ceil() + y.round() + y.trunc() + x.sign(),
    lambda x, y: x.frac() + y.round(decimals=1),
    lambda x, y: torch.div(x, y.abs() + 1, rounding_mode="floor"),
    lambda x, y: x % (y + 0.125),
    lambda x, y: torch.fmod(x, y + 0.125),
    lambda x, y: x.clamp(max=10) ** y.clamp(-10, 10),
    lambda x, y: x**2 + y**3,
    lambda x, y: x**0 + y**1,
    lambda x, y: x**0.5 + y**1.5,
    lambda x, y: x**-1 + y**-2,
    lambda x, y: 2 ** x.clamp(max=10),
    lambda x, y: torch.atan2(x, y),
    lambda x, y: torch.maximum(x, y),
    lambda x, y: torch.minimum(x, y),
    lambda x, y: torch.fmax(x, y),
    lambda x, y: torch.fmin(x, y),
    lambda x, y: x.clamp(-1, 0.5),
    lambda x, y: x.clamp_min(y),
    lambda x, y: x.clamp_max(y),
    lambda x, y: x.clamp(-y.abs() - 1, y.abs()),
    lambda x, y: torch.where(x > 0, x, y),
    lambda x, y: torch.where(x > 0, x, math.nan),
    lambda x, y: x.masked_fill(y < 0, -math.inf),
    lambda x, y: torch.nan_to_num(x * torch.where(y > 0, 1, y * math.inf).detach()),
    lambda x, y: torch.copysign(x, y),
    lambda x, y: torch.hypot(x, y),
    lambda x, y: torch.logaddexp(x, y),
    lambda x, y: torch.logaddexp2(x, y),
    lambda x, y: torch.xlogy(x, y),
    lambda x, y: torch.special.xlog1py(x, y),
    lambda x, y: torch.special.entr(x),
    lambda x, y: torch.special.ndtr(x),
    lambda x, y: torch.sinc(x),
    lambda x, y: torch.logit(x, eps=0.25),
    lambda x, y: torch.lerp(x, y, x.sin()),
    lambda x, y: torch.ldexp(x, y.clamp(-3, 3)),
    lambda x, y: torch.addcmul(x, x, y, value=2) + torch.addcdiv(y, x, y.abs() + 1),
    lambda x, y: torch.add(x, y, alpha=3) + x.deg2rad() + y.square(),
    lambda x, y: x.float().half().double() + y.long() + (x > y),
    lambda x, y: torch.relu(x),
    lambda x, y: torch.sigmoid(x),
    lambda x, y: F.silu(x) * y,
    lambda x, y: F.gelu(x),
    lambda x, y: F.gelu(x, approximate="tanh"),
    lambda x, y: F.mish(x),
    lambda x, y: F.softplus(x) + F.softplus(y, beta=2, threshold=6),
    lambda x, y: F.logsigmoid(x),
    lambda x, y: F.elu(x, 0.5) + F.celu(y, 2.0),
    lambda x, y: F.selu(x) + F.leaky_relu(y, 0.25),
    lambda x, y: F.relu6(x) + F.hardtanh(y),
    lambda x, y: F.hardswish(x),
    lambda x, y: F.hardshrink(x) + F.softshrink(y),
    lambda x, y: F.softsign(x) + F.tanhshrink(y),
    lambda x, y: F.threshold(x, 0.5, 2.0),
    lambda x, y: F.hardsigmoid(x),
]
MAGNITUDES = [0.25, 0.5, 0.75, 1, 3, 6, 10, 1000]


@interpreted
@each(POINTWISE)
def test_pointwise_function(backend, function):
    x, y = all_pairs(MAGNITUDES, torch.float64)
    # Outside a function's domain its gradient means nothing.
    inside = ~function(x, y).isnan() | function(x, y).isnan().all()
    check(backend, function, x[inside], y[inside])


def saturating(x, y):
    return F.silu(x) + F.softplus(x) + F.mish(x) + F.elu(x) + torch.sigmoid(y) + F.logsigmoid(y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_have_finite_gradients_where_exp_overflows(backend, dtype):
    x, y = all_pairs([1, 50, 100, 1e4, 1e30], dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    check(backend, saturating, x, y, rtol=tolerance, atol=tolerance)


def product_and_sum(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def picks(y):
    return (y.detach().abs() * 7).long() % 6


ALONG_ROWS = [
    lambda x, y: x.sum(1) * y.mean(1),
    lambda x, y: x.prod(1),
    lambda x, y: x.amax(1) + y.amin(1),
    lambda x, y: x.max(1).values + y.min(1)[0],
    lambda x, y: x.view(-1, 2, 3).amax((1, 2)),
    lambda x, y: x.aminmax(dim=1).max.detach() + (x / y.detach()).nan_to_num(0, 0, 0).nansum(1),
    lambda x, y: x.var(1) + y.std(1),
    lambda x, y: x.norm(dim=1) + y.norm(1, dim=1),
    lambda x, y: x.norm(3, dim=1) + y.norm(math.inf, dim=1),
    lambda x, y: F.normalize(x, eps=0.1),
    lambda x, y: F.layer_norm(x, [6]) + F.rms_norm(y, [6], eps=1e-3),
    lambda x, y: torch.logsumexp(x * 500, 1),
    lambda x, y: torch.softmax(x * 3, 1) + torch.log_softmax(y * 500, 1),
    lambda x, y: torch.softmax(x.masked_fill((y > 0) & (y < y.amax(1, True)), -math.inf), 1),
    lambda x, y: (x - x.amax(1, True)).exp().sum(1),
    lambda x, y: (x - x.max(1, True)[0]).exp().sum(1),
    lambda x, y: (x - x.amax(1, True).detach()).exp().sum(1),
    lambda x, y: (2 * x - 2 * x.amax(1, True)).exp2().sum(1) * x.amax(1),
    lambda x, y: x.cumsum(1) + y.cumprod(1),
    lambda x, y: x.cummax(1).values + y.cummin(1).values,
    lambda x, y: x.logcumsumexp(1),
    lambda x, y: x.sort(dim=1, stable=True).values,
    lambda x, y: (x + y / 64).sort(dim=1, descending=True, stable=True).values,
    lambda x, y: x.cumsum(1).exp().cumsum(1).topk(2, dim=1).values,
    lambda x, y: x.flip(1) * y.roll(2, 1),
    lambda x, y: x[:, 1::2] * y[:, :3] + x[:, 4, None],
    lambda x, y: torch.cat([x[:, 2:], y, x], 1),
    lambda x, y: torch.stack(x.chunk(2, 1), 2) * y[:, :1, None],
    lambda x, y: F.pad(x, (1, 2)) + 1,
    lambda x, y: x.repeat(1, 2) * y.repeat_interleave(2, 1),
    lambda x, y: x.gather(1, picks(y)),
    lambda x, y: x.gather(1, picks(y)[:, :1]),
    lambda x, y: x.view(-1, 2, 3).transpose(1, 2) * y.view(-1, 3, 2),
    lambda x, y: (x[:, :, None] * y[:, None, :]).tril().sum(1),
    lambda x, y: (x.reshape(-1).log1p() * y.reshape(-1)).reshape(x.shape).nan_to_num(0, 0, 0),
]


def rows_with_ties():
    torch.manual_seed(0)
    x, y = torch.randint(0, 4, (2, 11, 6)).double() / 2 - 0.5
    x[0], y[0], x[1], y[1] = 0, 0, 1, 1
    x[2:5] += torch.rand(3, 6)
    return x, y


@interpreted
@each(ALONG_ROWS)
def test_function_of_rows(backend, function):
    check(backend, function, *rows_with_ties())


def linear_recurrence(x, y):
    states = [y[:, -1]]
    for i in range(4, -1, -1):
        states.append(states[-1] * x[:, i] + y[:, i])
    return torch.stack(states[::-1], 1)


def test_scan_of_two_tiles(backend):
    def scan(x, y):
        return dl.associative_scan(product_and_sum, (x, y), 1, reverse=True)[1]

    check(backend, scan, *rows_with_ties(), reference=linear_recurrence)


def test_long_gather_with_repeats(backend):
    def gather(x, y):
        return x.gather(1, (y[:, :150].detach() * 200).long())

    torch.manual_seed(0)
    check(backend, gather, *torch.rand(2, 5, 200))


def test_combiner_that_captures_a_scalar(backend, randn):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[8]))
    def kernel(x, c):
        out = x.new_empty([x.size(0)])
        for i in dl.grid(x.size(0)):
            for t in dl.tile(x.size(1)):
                gain = c[i]
                out[i] = dl.reduce(lambda p, q, k=gain: p + q + k * p * q, x[i, t], 0)
        return out

    x, c = randn(3, 5, dtype=torch.float64), randn(3, dtype=torch.float64)
    want = gradients(lambda x, c: ((1 + c[:, None] * x).prod(1) - 1) / c, x, c)
    assert_close(gradients(kernel, x, c), want)


def test_rejected_lanes_have_no_gradient(backend):
    """PyTorch gives NaN here: 0 times the slope of the root of a negative number."""
    x = torch.tensor([-1.0, 0.0, 4.0], device=backend.device)
    root = lambda x, y: torch.where(x > 0, x.sqrt(), 0)  # noqa: E731
    assert gradients(lambda x, y: by_rows(root, x, y, x), x, x)["x"].tolist() == [0, 0, 0.75]


def test_masked_lanes_of_a_reshaped_tile_stay_out(backend, randn):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[4]))
    def kernel(x, gain):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t, :] = (x[t, :].reshape(-1).abs().log() * gain[0]).reshape(t, x.size(1)).exp()
        return out

    x, gain = randn(5, 2), randn(1)
    assert_close(gradients(kernel, x, gain), gradients(lambda x, g: x.abs() ** g, x, gain))
