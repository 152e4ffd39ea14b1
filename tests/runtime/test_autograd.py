"""A kernel is one node of autograd's graph, and `vjp` gives the same gradients without one."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::deuteron.KernelWarning"),
]


@deuteron.kernel
def product(x, y):
    out = torch.empty_like(x)
    for i, j in dl.tile(x.shape):
        out[i, j] = torch.tanh(x[i, j] * y[i, j])
    return out


@deuteron.kernel
def scale_in_place(total, x):
    for i, j in dl.tile(x.shape):
        total[i, j] = total[i, j] * x[i, j]


@deuteron.kernel
def through_python(x, function):
    y = function(x)
    out = torch.empty_like(y)
    for i, j in dl.tile(y.shape):
        out[i, j] = y[i, j] * y[i, j]
    return out


def leaves(count=2, shape=(3, 4)):
    torch.manual_seed(count)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def gradients(results, inputs):
    results = results if isinstance(results, tuple | list) else [results]
    loss = sum((it * torch.arange(it.numel()).view(it.shape).cos()).sum() for it in results)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_same_gradients(ours, theirs, inputs):
    got, want = ours(*inputs), theirs(*inputs)
    assert_close(got, want)
    assert_close(gradients(got, inputs), gradients(want, inputs))


def reference(x, y):
    return torch.tanh(x * y)


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x, y: f(x, y),
        lambda f, x, y: f(x, x),
        lambda f, x, y: f(x, y.detach()),
        lambda f, x, y: f(x.T, y.T).T,
        lambda f, x, y: f(x, y[:1].expand(3, 4)),
        lambda f, x, y: f(x.flatten().unfold(0, 4, 2)[:3], y),
        lambda f, x, y: f(x[:, 1:3], x[:, 2:]).sum(),
        lambda f, x, y: f(f(x, y), y),
        lambda f, x, y: f(x[:0], y[:0]),
        lambda f, x, y: checkpoint(f, x.sin(), y, use_reentrant=False),
    ],
)
def test_gradients_match_pytorchs(use):
    assert_same_gradients(lambda *a: use(product, *a), lambda *a: use(reference, *a), leaves())


def test_reentrant_checkpoints_and_hooks_that_change_layouts():
    x, y = leaves()
    want = gradients(reference(x.T, y.T), (x, y))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.contiguous(), lambda it: it):
        out = product(x.T, y.T)
    assert_close(gradients(out, (x, y)), want)
    checkpoint(product, x, y, use_reentrant=True).sum().backward()
    assert_close((x.grad, y.grad), torch.autograd.grad(reference(x, y).sum(), (x, y)))


def test_results_that_are_views_or_unused():
    @deuteron.kernel
    def kernel(x):
        out, unused = torch.empty_like(x), torch.empty_like(x)
        signs = torch.empty_like(x, dtype=torch.bool)
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j] * x[i, j]
            unused[i, j] = torch.exp(x[i, j])
            signs[i, j] = x[i, j] < 0
        return (out.view(2, 6), out.T, out[1:], out, x[1], out[0].expand(2, 4)), unused, signs

    def plain(x):
        out = x * x
        return out.view(2, 6), out.T, out[1:], out, x[1], out[0].expand(2, 4)

    (x,) = leaves(1)
    assert_same_gradients(lambda x: kernel(x)[0], plain, [x])
    views, _, signs = kernel(x)
    assert not signs.requires_grad
    assert not any("AsStrided" in view.grad_fn.name() for view in views[:2])
    given = tuple(torch.randn_like(view) for view in views)
    assert_close(kernel.vjp((x,), (given, None, None)), torch.autograd.grad(plain(x), x, given))


def test_nested_and_captured_tensors():
    @dataclasses.dataclass
    class Layer:
        weight: torch.Tensor
        name: str

    x, a, b, captured = leaves(4)

    @deuteron.kernel
    def kernel(x, terms, layer):
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = x[i, j] * layer.weight[i, j] + terms["a"][0][i, j] * captured[i, j]
        return out

    args = x, {"a": [a, 2]}, Layer(b, "b")
    want = gradients(x * b + a * captured, (x, a, b, captured))
    assert_close(gradients(kernel(*args), (x, a, b, captured)), want)
    dx, terms, layer = kernel.vjp(args, torch.ones_like(x))
    assert_close((dx, terms["a"][0], layer.weight), (b, captured, x))
    assert terms["a"][1] is None and layer.name is None


@pytest.mark.parametrize("part", [lambda it: it, lambda it: it[1:, ::2], lambda it: it.T])
def test_written_arguments_and_views_of_them(part):
    def run(scale, x, y):
        total = x * 2
        scale(part(total), part(y))
        return total

    assert_same_gradients(
        lambda *a: run(scale_in_place, *a), lambda *a: run(torch.Tensor.mul_, *a), leaves()
    )


def test_two_written_views_and_a_result():
    @deuteron.kernel
    def kernel(a, b, x):
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = a[i, j] * b[i, j]
            a[i, j] = torch.exp(x[i, j])
            b[i, j] = b[i, j] * x[i, j]
        return out

    def ours(x, y):
        whole = y * 1
        return kernel(whole[:1], whole[2:], x[:1]), whole

    def theirs(x, y):
        return y[:1] * y[2:], torch.cat([x[:1].exp(), y[1:2], y[2:] * x[:1]])

    assert_same_gradients(ours, theirs, leaves())


def test_overwriting_cuts_the_history():
    @deuteron.kernel
    def clear(x):
        for i, j in dl.tile(x.shape):
            x[i, j] = 1.0

    (x,) = leaves(1)
    y = x * 2
    clear(y[1:])
    assert_close(gradients(y, x)[0][1:], torch.zeros_like(x[1:]))


@pytest.mark.parametrize("writes", [False, True])
def test_saved_tensors_are_freed_without_the_collector(writes):
    x, y = leaves()
    gc.disable()
    try:
        for goes_back in (False, True):
            saved = x * 2
            memory = weakref.ref(saved.untyped_storage())
            out = y * 1 if writes else product(saved, y)
            if writes:
                scale_in_place(out[1:], saved[1:])
            del saved
            assert memory() is not None
            if goes_back:
                out.sum().backward()
            else:
                del out
            assert memory() is None
    finally:
        gc.enable()


def test_retained_graphs_changed_inputs_and_second_derivatives():
    x, y = leaves()
    factor = y * 1
    loss = product(x, factor).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), first)
    with pytest.raises(deuteron.Error, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)
    factor.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_deterministic_algorithms_that_come_too_late():
    @deuteron.kernel
    def gather(x, index):
        out = x.new_empty(index.shape)
        for t in dl.tile(index.size(0)):
            out[t] = x[index[t]]
        return out

    x, y = leaves()
    index = torch.tensor([1, 1, 3])
    late, harmless = gather(x[0], index), product(x, y)
    torch.use_deterministic_algorithms(True)
    try:
        harmless.sum().backward()
        with pytest.raises(deuteron.Error, match="switched on after the forward"):
            late.sum().backward()
        assert torch.autograd.grad(gather(x[0], index).sum(), x)[0][0].tolist() == [0, 2, 0, 1]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "function", [lambda x: torch.linalg.pinv(x), lambda x: F.dropout(x), lambda x: x.sort()[0]]
)
def test_python_host_code(function):
    def seeded(run):
        return lambda x: (torch.manual_seed(0), run(x))[1]

    ours, theirs = seeded(lambda x: through_python(x, function)), seeded(lambda x: function(x) ** 2)
    assert_same_gradients(ours, theirs, leaves(1))


def test_what_python_does_behind_the_plans_back_is_refused_at_the_backward():
    layer = torch.nn.Linear(4, 4, dtype=torch.float64)
    (x,) = leaves(1)
    for argument in (x, x.detach()):
        out = through_python(argument, layer)
        assert_close(out, layer(x) ** 2)
        with pytest.raises(deuteron.Error, match="not by its name") as caught:
            out.sum().backward()
        assert "function(x)" in caught.value.source

    @deuteron.kernel
    def in_place(x):
        y = torch.zeros_like(x)
        y.index_add_(0, torch.arange(3), x)
        out = torch.empty_like(y)
        for i, j in dl.tile(y.shape):
            out[i, j] = y[i, j] + x[i, j]
        return out

    out = in_place(x)
    assert_close(out, 2 * x)
    with pytest.raises(deuteron.Error, match=r"error\[gradient\]"):
        out.sum().backward()
    with pytest.raises(deuteron.Error, match=r"error\[gradient\]"):
        in_place.vjp((x,), torch.ones_like(x))


def test_autocast_changes_nothing_inside_a_kernel():
    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = through_python(x, lambda x: torch.linalg.multi_dot([x, x]))
        (got,) = gradients(out, x)
    assert_close((out, got), ((x @ x) ** 2, *gradients((x @ x) ** 2, x)))


def test_vjp():
    x, y = leaves()
    grad = torch.randn(4, 3, dtype=torch.float64).T
    want = torch.autograd.grad(reference(x, y), (x, y), grad)
    assert_close(product.vjp((x, y), grad), want)
    assert_close(product.vjp((x, y), (grad,), wrt="y"), (None, want[1]))
    assert_close(sum(product.vjp((x, x), grad)), *torch.autograd.grad(reference(x, x), x, grad))
    with torch.inference_mode():
        result, pull_back = product.with_pullback((x * 1, y[:1].expand(3, 4)))
        assert_close(pull_back(grad), pull_back(grad))
    assert not result.requires_grad and not pull_back(None)[0].any()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_vjp_goes_straight_through_quantised_operands(dtype):
    @deuteron.kernel
    def kernel(x, q):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * q[t].to(x.dtype)
        return out

    x, q = torch.arange(4).bfloat16(), torch.ones(4).to(dtype)
    assert (kernel.vjp((x, q), torch.ones_like(x))[1] is None) == (dtype == torch.int8)
    assert_close(kernel.vjp((x, q), torch.ones_like(x), wrt=["q"]), (None, x))


def test_vjp_checks_what_it_is_given():
    x, y = leaves()
    for call, message in [
        (lambda: product.vjp(x, x), "takes a tuple"),
        (lambda: product.vjp((x, y), x[0]), r"shape \[3, 4\]"),
        (lambda: product.vjp((x, y), (x, x)), "should be a tensor"),
        (lambda: product.vjp((x, y), x, wrt="z"), "choose among x, y"),
        (lambda: product.vjp((x.long(), y.long()), x), "no argument has a gradient"),
        (lambda: scale_in_place.vjp((x * 1, y), None), "returns no tensor"),
    ]:
        with pytest.raises(deuteron.Error, match=message):
            call()


@pytest.mark.parametrize(("emit", "target"), [("ir", None), ("cuda", "sm_90a"), ("cpp", "cpu")])
def test_the_backward_is_printed(emit, target):
    bound = product.bind([torch.empty(8, 8, device="meta") for _ in range(2)])
    texts = [bound.to_code(emit, target, backward=True, wrt=wrt) for wrt in (None, "x")]
    assert len({*texts, bound.to_code(emit, target)}) == 3
