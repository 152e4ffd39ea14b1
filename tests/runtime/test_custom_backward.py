"""`@kernel.backward` replaces the derived backward, in autograd and in `vjp`."""

import dataclasses
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]


def product(x, y, scale=2.0):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t] = x[t] * y[t] * scale
    return out


def leaves(count=2):
    return [torch.randn(5, requires_grad=True) for _ in range(count)]


def test_it_replaces_the_derived_one():
    kernel, seen = deuteron.kernel(product), []
    assert not kernel.has_custom_backward

    @kernel.backward
    def _(grad, x, y, scale, *, result, needs):
        seen.append((scale, needs, grad.is_contiguous(), torch.is_grad_enabled()))
        return grad * 7, grad * result, None

    assert kernel.has_custom_backward
    x, y = leaves()
    out = kernel(x, y=y.detach())
    out.sum().backward()
    assert_close(x.grad, torch.full([5], 7.0))
    assert seen == [(2.0, (True, False, False), True, False)]
    assert_close(kernel.vjp((x, y), torch.ones(5)), (x.grad, out.detach()))
    assert kernel.vjp((x, y, 2.0), torch.ones(5), wrt="y")[::2] == (None, None)
    sibling = kernel.bind((x, y)).compile_config({"block_sizes": [2]})
    assert_close(torch.autograd.grad(sibling(x, y).sum(), x)[0], x.grad)
    with pytest.raises(deuteron.Error, match="written by hand"):
        kernel.bind((x, y)).to_code("ir", backward=True)


def test_a_forward_of_its_own_saves_tensors_only_when_they_are_needed():
    kernel, extras = deuteron.kernel(product), []

    def forward(x, y, scale, *, needs):
        extra = y * scale
        extras.append(weakref.ref(extra))
        return kernel(x, y, scale), {"slope": extra, "needs": needs}

    @kernel.backward(forward=forward)
    def _(grad, x, y, scale, *, saved):
        assert saved["needs"] == (True, False, False)
        return grad * saved["slope"], None, None

    x, y = torch.randn(5, requires_grad=True), torch.randn(5)
    with torch.no_grad():
        kernel(x, y)
    assert not extras
    out = kernel(x, y)
    out.sum().backward()
    assert_close(x.grad, 2 * y)
    assert extras[0]() is None


def test_the_graph_is_freed_without_the_collector():
    kernel = deuteron.kernel(product)
    kernel.backward(lambda grad, x, y, scale, *, result: (grad, grad, None))
    gc.disable()
    try:
        result = weakref.ref(kernel(*leaves()))
        assert result() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (lambda g: (g, g), "returns 2 gradients for 3 parameters"),
        (lambda g: g, "returns 1 gradients for 3 parameters"),
        (lambda g: (g[1:], g, None), "gives x a gradient whose shape"),
        (lambda g: (g, g.double(), None), "gives y a gradient whose dtype"),
        (lambda g: (g, g, g), "the gradient of scale is a tensor, but should be None"),
        (lambda g: ((g,), g, None), "the gradient of x is a tuple of 1 items"),
    ],
)
def test_its_results_are_checked(gradients, message):
    kernel = deuteron.kernel(product)
    kernel.backward(lambda grad, x, y, scale: gradients(grad))
    with pytest.raises(deuteron.Error, match=message):
        kernel(*leaves()).sum().backward()
    with pytest.raises(deuteron.Error, match=message):
        kernel.vjp(leaves(), torch.ones(5))


def test_its_signature_is_checked():
    kernel = deuteron.kernel(product)
    with pytest.raises(deuteron.Error, match=r"\(grad, x, y, scale\)"):
        kernel.backward(lambda grad, x: None)
    with pytest.raises(deuteron.Error, match="nothing saves"):
        kernel.backward(lambda grad, x, y, scale, *, saved: None)
    assert not kernel.has_custom_backward


def test_a_quantised_operand_has_a_gradient_of_its_logical_shape():
    kernel = deuteron.kernel(product)
    kernel.backward(lambda grad, x, y, scale: (None, grad.repeat(2).bfloat16(), None))
    args = torch.randn(5), torch.ones(5, dtype=torch.int8)
    assert kernel.vjp(args, torch.ones(5), wrt="y")[1].shape == (10,)


def test_nested_arguments_and_results():
    @dataclasses.dataclass
    class Pair:
        a: torch.Tensor
        b: torch.Tensor

    @deuteron.kernel
    def swap(pair, like):
        first, second = torch.empty_like(like), torch.empty_like(like)
        for t in dl.tile(first.size(0)):
            first[t] = pair.b[t]
            second[t] = pair.a[t]
        return {"first": first, "rest": (second, 3)}

    swap.backward(lambda grad, pair, like: (Pair(grad["rest"][0], grad["first"]), None))
    a, b = leaves()
    out = swap(Pair(a, b), torch.ones(5))
    assert out["rest"][1] == 3
    out["first"].sum().backward()
    assert_close((a.grad, b.grad), (torch.zeros(5), torch.ones(5)))


def test_what_it_cannot_cover_is_refused():
    x, captured = leaves()

    @deuteron.kernel
    def add(total, x):
        for t in dl.tile(x.size(0)):
            total[t] = total[t] + x[t] * captured[t]

    add.backward(lambda grad, total, x: (None, None))
    total = torch.zeros(5)
    with pytest.raises(deuteron.Error, match="captured"):
        add(total, x)
    captured = captured.detach()
    add(total, x)
    with pytest.raises(deuteron.Error, match="writes but does not return"):
        total.sum().backward()


def test_changed_inputs_and_second_derivatives_raise():
    kernel = deuteron.kernel(product)
    kernel.backward(lambda grad, x, y, scale: (grad * y, None, None))
    x, y = torch.randn(5, requires_grad=True), torch.randn(5)
    with pytest.raises(deuteron.Error, match="no second derivative"):
        torch.autograd.grad(kernel(x, y).sum(), x, create_graph=True)
    out, (_, pull_back) = kernel(x, y), kernel.with_pullback((x, y))
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(deuteron.Error, match="changed in place"):
        pull_back(torch.ones(5))
