"""What stops a gradient in PyTorch stops it in a kernel, and changes nothing else."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.filterwarnings("ignore::deuteron.KernelWarning"),
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
]


@deuteron.kernel
def on_device(function, x):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t, :] = function(x[t, :])
    return out


@deuteron.kernel
def on_host(function, x):
    y = function(x)
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t, :] = y[t, :] * x[t, :]
    return out


def gradient(function, x):
    x = x.clone().requires_grad_()
    function(x).square().sum().backward()
    return x.grad


def detached(x):
    return x.detach() * x


def detached_view(x):
    return torch.detach(x).T.T[:, :]


def data(x):
    return x.data.sin() * x


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.abs().amax(1, keepdim=True)
    return x / scale


def returned_from_no_grad(x):
    with torch.no_grad():
        return -x


def named_under_no_grad(x):
    with torch.no_grad():
        pair = (x, x[:, :] * 2)
        same, other = pair[0].contiguous(), pair[1]
    return same * other


def viewed_under_no_grad(x):
    with torch.no_grad():
        view = x[:, :1]
    return view.detach() * x


def changed_under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y += x
        y.clamp_(-1, 1)
    return y


def filled_under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y.fill_(3)
    return y


@pytest.mark.parametrize(
    "function",
    [
        detached,
        detached_view,
        data,
        scaled_without_grad,
        returned_from_no_grad,
        named_under_no_grad,
        viewed_under_no_grad,
        changed_under_no_grad,
        filled_under_no_grad,
    ],
)
def test_gradient_stops_as_in_pytorch(function, randn):
    x = randn(5, 4)
    want = gradient(lambda x: function(x) * x, x)
    assert_close(gradient(lambda x: on_device(function, x) * x, x), want)
    assert_close(gradient(lambda x: on_host(function, x), x), want)


def test_item_is_a_number(randn):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * x[0].item() * float(x[1])
        return out

    x = randn(5)
    assert_close(gradient(kernel, x), gradient(lambda x: x * x[0].item() * x[1].item(), x))


def test_launch_under_no_grad(randn):
    @deuteron.kernel
    def kernel(x):
        scale, out = torch.empty_like(x), torch.empty_like(x)
        with torch.no_grad():
            for t in dl.tile(x.size(0)):
                scale[t] = x[t].exp()
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * scale[t]
        return out, scale

    x = randn(5).requires_grad_()
    out, scale = kernel(x)
    assert not scale.requires_grad
    assert_close(torch.autograd.grad(out.sum(), x)[0], scale)


def test_detached_result(randn):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * 2
        return out, out.detach(), x.detach()

    results = kernel(randn(5).requires_grad_())
    assert [result.requires_grad for result in results] == [True, False, False]
    assert results[0].data_ptr() == results[1].data_ptr()


@pytest.mark.parametrize("run", [on_device, on_host])
def test_straight_through(run, randn):
    x = randn(5, 4) * 3
    factor = (lambda x: x) if run is on_host else (lambda x: 1)
    want = gradient(lambda x: (x.round() + (x.tanh() - x.tanh().detach())) * factor(x), x)
    found = gradient(lambda x: run(lambda x: dl.straight_through(x.round(), x.tanh()), x), x)
    assert_close(found, want)


def test_straight_through_in_both_orders(randn):
    def both(x):
        a, b = x.sin(), x * 2
        return dl.straight_through(a, b) - dl.straight_through(b, a)

    x = randn(5, 4)
    assert_close(gradient(lambda x: on_device(both, x), x), 2 * (x.sin() - x * 2) * (2 - x.cos()))


def test_detach_leaves_the_code_as_it_was(randn):
    def statements(function):
        code = on_device.bind((function, randn(5, 4))).to_code("cpp")
        return [line.split("//")[0] for line in code.splitlines()]

    assert statements(lambda x: x.detach() * x.data) == statements(lambda x: x * x)


def halved_bits(x):
    return (x.view(torch.int32) & -65536).view(torch.float32)


def written_while_detached(x):
    y = x * 2
    y.detach().mul_(x)
    return y


def detached_after_a_round(x):
    for _ in range(int(x[0, 0].item() > -100)):
        x = x.detach()
    return x


@pytest.mark.parametrize(
    ("run", "function", "reason", "line"),
    [
        (on_device, halved_bits, "reading the bits of i32 as f32", "view(torch.float32)"),
        (on_host, written_while_detached, "writes to a detached tensor", "mul_(x)"),
        (on_host, detached_after_a_round, "detached on some paths only", "y[t, :]"),
    ],
)
def test_refusal(run, function, reason, line, randn):
    out = run(function, randn(5, 4).requires_grad_())
    with pytest.raises(deuteron.Error, match=reason) as caught:
        out.sum().backward()
    assert line in str(caught.value)
