"""Gradients through host code: loops, branches, views, and tensors that are written again."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl
import deuteron.ops

from .comparison import check

pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def stepped(x, w, steps):
    for _ in range(steps):
        x = torch.tanh(x * w)
    return x


@pytest.mark.parametrize("static_shapes", [True, False])
def test_host_loop_that_makes_a_tensor_in_each_round(static_shapes, randn):
    @deuteron.kernel(static_shapes=static_shapes)
    def kernel(x, w, steps):
        state = x.clone()
        for _ in range(steps):
            following = torch.empty_like(state)
            for t in dl.tile(x.size(0)):
                following[t, :] = torch.tanh(state[t, :] * w[None, :])
            state = following
        return state

    for rows, steps in [(7, 3), (19, 0), (18, 40)]:
        check(kernel, stepped, randn(rows, 5), randn(5), steps)


@interpreted
def test_host_loop_in_place(randn):
    @deuteron.kernel
    def kernel(x, w, steps):
        state = x.clone()
        for _ in range(steps):
            for t in dl.tile(x.size(0)):
                state[t, :] = torch.tanh(state[t, :] * w[None, :])
        return state

    for steps in (0, 1, 4):
        check(kernel, stepped, randn(7, 5), randn(5), steps)


@interpreted
def test_host_loop_that_swaps_two_buffers(randn):
    @deuteron.kernel
    def kernel(x, w, steps):
        state, other = x.clone(), torch.empty_like(x)
        for _ in range(steps):
            for t in dl.tile(x.size(0)):
                other[t, :] = torch.tanh(state[t, :] * w[None, :])
            state, other = other, state
        return state

    for steps in (0, 2, 5):
        check(kernel, stepped, randn(7, 5), randn(5), steps)


@interpreted
def test_loop_that_ends_by_its_data(randn):
    @deuteron.kernel
    def kernel(x):
        state = x.clone()
        while state.abs().max().item() > 0.1:
            for t in dl.tile(x.size(0)):
                state[t] = torch.sin(state[t]) * 0.5
        return state

    def reference(x):
        while x.abs().max() > 0.1:
            x = torch.sin(x) * 0.5
        return x

    check(kernel, reference, randn(9))


def test_chunks_through_one_scratch_buffer(randn):
    @deuteron.kernel(dot_precision="ieee")
    def kernel(x, w, chunk):
        scratch, out = x.new_empty([chunk, w.size(1)]), x.new_empty([x.size(0)])
        for start in range(0, x.size(0), chunk):
            rows, sums = x[start : start + chunk], out[start : start + chunk]
            for i, j in dl.tile([rows.size(0), w.size(1)]):
                scratch[i, j] = rows[i, :] @ w[:, j]
            for i in dl.tile(rows.size(0)):
                sums[i] = torch.logsumexp(scratch[i, :], 1)
        return out

    check(kernel, lambda x, w, _: (x @ w).logsumexp(1), randn(11, 6), randn(6, 9), 4)


@interpreted
def test_branches_and_early_returns(randn):
    @deuteron.kernel
    def kernel(x, y, level: float):
        out = torch.empty_like(x)
        if level > 1:
            for t in dl.tile(x.size(0)):
                out[t] = x[t] * y[t]
            if level > 2:
                return out
        else:
            for t in dl.tile(x.size(0)):
                out[t] = x[t].exp()
        last = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            last[t] = out[t] * out[t]
        return last

    def reference(x, y, level):
        return x * y if level > 2 else (x * y if level > 1 else x.exp()) ** 2

    for level in (0.5, 1.5, 2.5):
        check(kernel, reference, randn(9), randn(9), level)


@interpreted
def test_host_loop_after_a_nested_early_return(randn):
    @deuteron.kernel
    def kernel(x, level, steps):
        if level.item() > 1:  # noqa: SIM102
            if level.item() > 2:
                return x * 2
        sines, out = x.sin(), torch.zeros_like(x)
        for _ in range(steps):
            for t in dl.tile(x.size(0)):
                out[t] += sines[t]
        return out

    for level in torch.tensor([0.5, 1.5, 2.5]):
        check(kernel, lambda x, level, n: x * 2 if level > 2 else x.sin() * n, randn(5), level, 3)


@interpreted
def test_two_returns_of_what_may_be_one_tensor(randn):
    @deuteron.kernel
    def kernel(x, w, steps, level):
        first = x.clone()
        state, other = first, torch.empty_like(x)
        for _ in range(steps):
            for t in dl.tile(x.size(0)):
                other[t] = torch.tanh(state[t] * w[t])
            state, other = other, state
        if level.item() > 1:
            return state
        return first

    for level in torch.tensor([0.5, 1.5]):
        check(kernel, lambda *args: stepped(*args[:3]), randn(5), randn(5), 2, level)


@deuteron.kernel
def product(a, b):
    out = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    for i, j in dl.tile(a.shape):
        out[i, j] = a[i, j] * b[i, j].sin()
    return out


VIEWS = {
    "same": lambda x: (x, x),
    "transposed": lambda x: (x, x.T),
    "overlapping": lambda x: (x[1:, 1:], x[:-1, :-1]),
    "strided": lambda x: (x[::2, ::2], x[1::2, 1::2]),
    "expanded": lambda x: (x[:1].expand(6, 6), x[:, :1].expand(6, 6)),
    "windows": lambda x: (x[0].unfold(0, 3, 1), x[:4, :3]),
    "empty": lambda x: (x[:0], x[6:]),
}


@interpreted
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_views_of_one_tensor(views, randn):
    @deuteron.kernel
    def viewing(x):
        a, b = views(x)
        out = torch.empty(a.shape, dtype=a.dtype, device=a.device)
        for i, j in dl.tile(a.shape):
            out[i, j] = a[i, j] * b[i, j].sin()
        return out

    def reference(x):
        a, b = views(x)
        return a * b.sin()

    check(lambda x: product(*views(x)), reference, randn(6, 6))
    check(viewing, reference, randn(6, 6))


WINDOWS = {
    "viewed": lambda x, level: x.unfold(0, 4, 2).T[1:].sin(),
    "repeated": lambda x, level: torch.meshgrid(x, x, indexing="ij")[0].T.sin(),
    "called back": lambda x, level: x.unfold(0, 4, 2)[1:].flip(0),
    "returned": lambda x, level: x.sin().unfold(0, 3, 1),
    "returned with gaps": lambda x, level: x.sin().unfold(0, 2, 3),
    "returned view": lambda x, level: x.sin().unfold(0, 3, 1).T[1:],
    "variable": lambda x, level: x.cos().view(2, 5) if x[0] < level else x.sin().unfold(0, 3, 1),
}


@interpreted
@pytest.mark.parametrize("function", WINDOWS.values(), ids=WINDOWS)
def test_views_of_pytorch_that_overlap_themselves(function, randn):
    @deuteron.kernel
    def kernel(x, level: float):
        for _ in dl.grid(0):
            pass
        return function(x, level)

    x = randn(10)
    for level in (-9.0, 9.0):
        check(kernel, function, x, level)
        out, pull_back = torch.func.vjp(lambda x, level=level: function(x, level), x)
        ones = x.new_ones(()).expand(out.shape)
        assert_close(kernel.vjp((x, level), ones)[0], pull_back(ones)[0])


@interpreted
@pytest.mark.parametrize("static_shapes", [True, False])
def test_writes_through_overlapping_windows(static_shapes, randn):
    @deuteron.kernel(static_shapes=static_shapes)
    def kernel(x):
        y = x.new_ones([x.size(0) + x.size(1) - 1])
        windows = y.as_strided(x.shape, (1, 1))
        for _ in dl.grid(1):
            for i in dl.grid(x.size(0)):
                windows[i, :] = windows[i, :] * x[i, :]
        return y

    def reference(x):
        rows = [torch.nn.functional.pad(x[i], (i, 3 - i), value=1) for i in range(4)]
        return torch.stack(rows).prod(0)

    check(kernel, reference, randn(4, 3))


@interpreted
def test_stores_through_windows_of_a_variable(randn):
    @deuteron.kernel(static_shapes=False)
    def kernel(x):
        y = x.new_zeros([x.size(0) + x.size(1) - 1])
        if x[0, 0].item() < 100:
            y = torch.ones_like(y)
        windows = y.as_strided(x.shape, (1, 1))
        for _ in dl.grid(1):
            for i in dl.grid(x.size(0)):
                windows[i, :] = x[i, :]
        return y

    check(kernel, lambda x: torch.cat([x[:-1, 0], x[-1]]), randn(4, 3))


@interpreted
@pytest.mark.parametrize("block", [1, 4])
def test_loaded_indices_that_repeat_in_a_later_tile(block, randn):
    @deuteron.kernel
    def kernel(x, places):
        out = x.new_ones([2, 4])
        for b in dl.grid(2):
            for k in dl.tile(8, block_size=block):
                out[b, places[k]] = out[b, places[k]] * x[b, k]
        return out

    places = torch.tensor([0, 1, 2, 3, 3, 2, 1, 0])
    check(lambda x: kernel(x, places), lambda x: x[:, :4] * x[:, 4:].flip(1), randn(2, 8))


@interpreted
def test_an_update_through_distinct_indices_in_a_loop_of_loaded_length(randn):
    @deuteron.kernel
    def kernel(x, places, lengths):
        out = x.new_full([2, 8], 3)
        for b in dl.grid(2):
            for k in dl.tile(lengths[b], block_size=4):
                out[b, places[k]] = out[b, places[k]] * x[b, k]
        return out

    places, lengths = torch.arange(8).flip(0), torch.tensor([8, 8])
    check(lambda x: kernel(x, places, lengths), lambda x: 3 * x.flip(1), randn(2, 8))


@interpreted
def test_a_tensor_that_a_later_launch_overwrites(randn):
    @deuteron.kernel
    def kernel(x):
        a, out = torch.empty_like(x), torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            a[t] = x[t].exp()
        for t in dl.tile(x.size(0)):
            out[t] = a[x.size(0) - 1 - t.index] ** 2
        for t in dl.tile(4):
            a[t] = x[t].sin()
        for t in dl.tile(x.size(0)):
            out[t] *= a[t]
        return out

    check(kernel, lambda x: x.exp().flip(0) ** 2 * torch.cat([x[:4].sin(), x[4:].exp()]), randn(9))


@interpreted
def test_host_code_sees_what_requires_gradients(randn):
    @deuteron.kernel
    def kernel(x, y):
        for _ in dl.grid(0):
            pass
        return [it.requires_grad for it in (x, y, x * y, y * 2, x.detach())]

    assert kernel(randn(3).requires_grad_(), randn(3)) == [True, False, True, False, False]


@interpreted
def test_only_the_wanted_gradients_are_computed(randn):
    a, b = randn(4, 5), randn(4, 5)
    code = product.bind((a, b)).to_code("ir", backward=True, wrt=["a"])
    assert "d_a" in code and "d_b" not in code and "cos" not in code


@deuteron.kernel
def largest(x):
    out = torch.zeros_like(x[0])
    for i, j in dl.tile(x.shape):
        dl.atomic_max(out, [j], x[i, j].amax(0))
    return out


@deuteron.kernel
def old_value(x):
    total, out = torch.zeros_like(x), torch.empty_like(x)
    for i, j in dl.tile(x.shape):
        out[i, j] = dl.atomic_add(total, [i, j], x[i, j])
    return out


@deuteron.kernel
def reinterpreted(x):
    halves = x.view(torch.bfloat16)
    out = torch.empty_like(halves)
    for i, j in dl.tile(halves.shape):
        out[i, j] = halves[i, j]
    return out


@deuteron.kernel
def returns_in_loop(x):
    out = x.clone()
    for _ in range(int(x[0, 0].abs().item()) + 2):
        for i, j in dl.tile(x.shape):
            out[i, j] *= 2
        if out[0, 0].abs().item() > 0:
            return out
    return out


@deuteron.kernel
def rewritten(x):
    out = x.clone()
    for i in dl.tile(x.size(0)):
        for _ in range(x[0, 0].abs().int() + 2):
            out[i, :] = out[i, :].sin()
    return out


@deuteron.kernel
def detached_in_place(x):
    out = x * 2
    out.detach_()
    for i, j in dl.tile(x.shape):
        out[i, j] *= x[i, j]
    return out


@deuteron.kernel
def switched(x):
    torch.set_grad_enabled(False)
    out = x * 2
    torch.set_grad_enabled(True)
    for i, j in dl.tile(x.shape):
        out[i, j] *= x[i, j]
    return out


@interpreted
@pytest.mark.parametrize(
    ("kernel", "reason", "line"),
    [
        (largest, "an atomic max", "dl.atomic_max("),
        (old_value, "the old value", "dl.atomic_add("),
        (reinterpreted, "another dtype", "dl.tile(halves.shape)"),
        (returns_in_loop, "a return inside a host loop", "return out"),
        (rewritten, "cannot be computed again", ".sin()"),
        (detached_in_place, "cannot be detached in place", "out.detach_()"),
        (switched, "switches gradients", "set_grad_enabled(False)"),
    ],
)
def test_refusals_wait_for_the_backward_and_name_the_line(kernel, reason, line, randn):
    x = randn(3, 4)
    out = kernel(x.clone().requires_grad_())
    assert_close(out.detach(), kernel(x), equal_nan=True)
    with pytest.raises(deuteron.Error, match=reason) as raised:
        out.sum().backward()
    assert raised.value.code == "gradient"
    assert line in str(raised.value) and "help: " in str(raised.value)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.gpu
def test_cuda_graph_of_a_forward_and_its_backward(randn):
    def step(x, w):
        y = deuteron.ops.rms_norm(x, w).view(1, 2, 128, 64)
        return torch.autograd.grad(deuteron.ops.flash_attention(y, y, y).sum(), (x, w))

    x, w = (randn(*size, dtype=torch.bfloat16).requires_grad_() for size in ([256, 64], [64]))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):  # The first call, which compiles, is captured.
        captured = step(x, w)
    x.data.copy_(randn(256, 64))
    graph.replay()
    assert_close(captured, step(x, w), rtol=0.02, atol=0.02)
