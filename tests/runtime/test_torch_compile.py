"""Kernels are custom operators to `torch.compile`."""

import collections
import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::deuteron.KernelWarning"),
]

Both = collections.namedtuple("Both", ["values", "count"])


@dataclasses.dataclass
class Options:
    scale: float
    bias: torch.Tensor


@deuteron.kernel
def softmax(x, scale=1.0):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t, :] = torch.softmax(x[t, :] * scale, dim=-1)
    return out.view(-1)


@deuteron.kernel
def scale_in_place(total, x):
    for i, j in dl.tile(x.shape):
        total[i, j] = total[i, j] * x[i, j]
    return total


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


def assert_compiles(function, *shapes, wanted=True, **options):
    """Compares results and gradients with those of eager calls."""
    compiled = torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})
    for shape in shapes or [(3, 4), (3, 4)]:
        inputs = [torch.randn(shape, requires_grad=wanted) for _ in range(2)]
        got, want = compiled(*inputs), function(*inputs)
        assert_close(got, want)
        if wanted:
            grad = torch.randn_like(want)
            assert_close(*(torch.autograd.grad(it, inputs, grad) for it in (got, want)))


@pytest.mark.parametrize("wanted", [False, True])
def test_forward_and_backward(wanted):
    def function(x, y):
        return softmax(x.sin(), scale=0.5) * softmax(y[:1].expand(x.shape)) + softmax(
            y.T.contiguous()
        )

    assert_compiles(function, wanted=wanted)


def test_shapes_that_vary():
    assert_compiles(lambda x, y: softmax(x * y), (3, 4), (5, 4), (6, 7), dynamic=True)


@pytest.mark.parametrize("wanted", [False, True])
def test_written_arguments(wanted):
    def function(x, y):
        total = x * 2
        return scale_in_place(total[1:], y[1:]).sum() + total

    assert_compiles(function, wanted=wanted)


def test_a_written_argument_and_new_results():
    @deuteron.kernel
    def exchange(state, x):
        old = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            old[i, j] = state[i, j]
            state[i, j] = x[i, j]
        return old

    state, x = torch.zeros(3, 4), torch.ones(3, 4)
    old = torch.compile(lambda a, b: exchange(a, b * 2), fullgraph=True, backend="aot_eager")(
        state, x
    )
    assert_close((old, state), (x * 0, x * 2))
    with pytest.raises(Exception, match="shares its memory"):
        torch.compile(lambda a: exchange(a[:1], a[1:2]), fullgraph=True, backend="aot_eager")(state)


def test_containers_and_functions():
    @deuteron.kernel
    def kernel(tensors, options, activation):
        (x,) = tensors["x"]
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = activation(x[i, j] * options.scale + options.bias[i, j])
        return Both(out, x.size(0))

    def function(x, y):
        both = kernel({"x": [x]}, Options(2.0, y), lambda v: v * v)
        return both.values * both.count

    assert_compiles(function)


def test_results_in_tuples_and_lists():
    @deuteron.kernel
    def kernel(x):
        a, b = torch.empty_like(x), torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            a[i, j], b[i, j] = x[i, j] * 2, x[i, j].sin()
        return a, [b, x.shape]

    def function(x, y):
        a, rest = kernel(x * y)
        return a * rest.pop().numel() * rest.pop()

    assert_compiles(function)


def test_a_backward_by_hand():
    kernel = deuteron.kernel(softmax.fn)

    @kernel.backward(forward=lambda x, scale: (kernel(x, scale), x.cos()))
    def _(grad, x, scale, *, result, saved):
        return (grad * result).view_as(x) * saved, None

    assert_compiles(lambda x, y: kernel(x * y))


def test_checkpoints_and_autocast():
    def function(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(lambda x: softmax(x @ y.T), x, use_reentrant=False).float()

    assert_compiles(function)


def test_what_is_no_operator_breaks_the_graph():
    captured = torch.randn(4)

    @deuteron.kernel
    def captures(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t, :] = x[t, :] * captured[None, :]
        return out

    @deuteron.kernel
    def reads(x):
        out = x.new_empty([int(x.abs().max().item() > 0) + 1])
        for t in dl.tile(out.size(0)):
            out[t] = x[0, t]
        return out

    for kernel, reason in [(captures, "captures a tensor"), (reads, "needs the values")]:
        with pytest.raises(Exception, match=reason):
            assert_compiles(lambda x, y, kernel=kernel: kernel(x * y))
        assert_compiles(lambda x, y, kernel=kernel: kernel(x * y), fullgraph=False)


def test_make_fx_is_refused_unless_it_sees_an_operator():
    @torch.library.custom_op("deuteron_tests::softmax", mutates_args=())
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return softmax(x).clone()

    x, y = torch.randn(2, 3, 4)
    with pytest.raises(deuteron.Error, match="make_fx cannot record"):
        make_fx(lambda x: softmax(x))(x)
    assert_close(make_fx(lambda x: wrapped(x))(x)(y), softmax(y))
