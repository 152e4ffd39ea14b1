"""What autograd is told of calls that need no backward, or have none."""

import pytest
import torch
from torch.autograd import forward_ad

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]


@deuteron.kernel
def square(x):
    out = torch.empty_like(x)
    signs = torch.empty_like(x, dtype=torch.bool)
    for t in dl.tile(x.size(0)):
        out[t] = x[t] * x[t]
        signs[t] = x[t] < 0
    return out, out[1:], signs


@deuteron.kernel
def add_into(total, x):
    for t in dl.tile(x.size(0)):
        total[t] = total[t] + x[t]


def test_nothing_is_recorded_without_need():
    x = torch.randn(5, requires_grad=True)
    assert not square(x.detach())[0].requires_grad
    with torch.no_grad():
        assert not square(x)[0].requires_grad
    with torch.inference_mode():
        total = torch.zeros(5)
        add_into(total, x)
        assert torch.equal(total, x)


def test_a_leaf_that_requires_gradients_is_written_only_without_grad_mode():
    weight = torch.zeros(5, requires_grad=True)
    for target in (weight, weight[:]):
        with pytest.raises(deuteron.Error, match="writes to total, a leaf"):
            add_into(target, torch.ones(5))
    assert not weight.any()
    with torch.no_grad():
        add_into(weight, torch.ones(5))
    assert weight.all() and weight.is_leaf


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_refused():
    x = torch.ones(5)
    with forward_ad.dual_level():
        assert torch.equal(square(x)[0], x)
        with pytest.raises(deuteron.Error, match="carries a tangent"):
            square(forward_ad.make_dual(x, x))


def test_a_write_bumps_the_version_counter():
    saved, x = torch.ones(5), torch.ones(5)
    product = torch.ones(5, requires_grad=True) * saved
    add_into(saved, x)
    assert (saved._version, x._version) == (1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_kernel_serves_inside_a_function_with_its_own_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return square(x)[0]

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    x = torch.randn(5, requires_grad=True)
    Square.apply(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)
