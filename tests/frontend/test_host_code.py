"""Host code: scalars, allocations, views, loops round launches and calls back into Python."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def name_of(case):
    return inspect.getsource(case).partition(":")[2].strip(" ,\n")


def ramp(backend, *shape):
    return torch.arange(math.prod(shape), dtype=torch.float32, device=backend.device).view(shape)


@deuteron.kernel
def on_host(function, x, n):
    result = function(x, n)
    for _ in dl.grid(0):
        pass
    return result


SCALARS = [
    lambda x, n: (n // 4, n % 4, n // -4, n % -4, n / 4, n**2, 2**-2, -n, ~n, abs(n)),
    lambda x, n: (~True, ~(n > 0), 2 ** -x.size(0), 2**n),
    lambda x, n: (n << 3, n >> 1, n & 6, n | 6, n ^ 6, n.bit_length(), divmod(n, 3)),
    lambda x, n: (n * 0.5 // 2, n * 0.5 % 2, int(n / 2), float(n), bool(n), round(n / 2)),
    lambda x, n: (min(n, 3, 5), max([n, 3]), sum((n, 1), 2), math.prod(x.shape), len(x)),
    lambda x, n: (dl.cdiv(n, 4), deuteron.next_power_of_2(n), math.ceil(n / 3), math.floor(n / 3)),
    lambda x, n: (math.sqrt(abs(n)), math.log(8, 2), math.log2(4), math.pow(n, 2), math.pi),
    lambda x, n: (0 < n <= 9, n > 0 and 5, n or 7, not n, "big" if n > 3 else None, n in (0, 9)),
    lambda x, n: [*x.shape[1:], x.size(-1), x.numel(), x.dim(), x.ndim, *x.stride()] + [n] * 2,
    lambda x, n: (x.shape == (2, 3, 4), x.shape == [2, 3, 4], x.shape != x.size(), x.dtype),
    lambda x, n: {"text": f"{x.shape} {x.dtype} {(1,)}", "size": x.element_size()},
    lambda x, n: f"{x.size(0) / 2} {1e15} {1e16} {1e-5} {['a', 2.5]} {x.device.type!r:>7} {'a'=}",
    lambda x, n: f"{x.numel():05d} {255:x} {-1234567:,} {7:*^+6} {True:3} {'abc':.2} {2:.1f}",
    lambda x, n: f"{1 / 3:.3f} {12345.678:10.2e} {0.5:.0%} {1e5:g} {99.5:.2} {2.0:.3} {-2.5:07}",
    lambda x, n: (isinstance(n, float), isinstance(x, (int, torch.Tensor)), x is None),
    lambda x, n: (all(s > 1 for s in x.shape), any([n]), list(reversed(range(3))), x.device.type),
    lambda x, n: [
        (f.max, f.min, f.eps, f.tiny) for f in (torch.finfo(torch.half), torch.finfo(x.dtype))
    ],
]


@interpreted
@pytest.mark.parametrize("function", SCALARS, ids=range(len(SCALARS)))
def test_scalars_follow_python(backend, function):
    x = ramp(backend, 2, 3, 4)
    for n in (9, -7, 0):
        assert on_host(function, x, n) == function(x, n)


VIEWS = [
    lambda x, n: x.reshape(-1, n),
    lambda x, n: x.detach().unflatten(-1, (n, -1)),
    lambda x, n: x.narrow(1, -3, n).select(0, -1),
    lambda x, n: x.chunk(n + 1, dim=-1)[-1],
    lambda x, n: x.split(3)[-1],
    lambda x, n: torch.split(x, [1, x.size(1) - 1], 1)[1],
    lambda x, n: x.unbind(1)[n],
    lambda x, n: torch.tensor(n, device=x.device),
    lambda x, n: x.reshape([x.size(0), -1]),
    lambda x, n: x.flatten(1).flatten(),
    lambda x, n: x.unsqueeze(1).reshape(*x.shape[:2], n, -1),
    lambda x, n: x.permute(2, 0, 1).transpose(0, -1).mT,
    lambda x, n: x[1, None, ..., -n:],
    lambda x, n: x[:, 1::n, n - 3].T,
    lambda x, n: x[:, :1].expand(n, -1, 5, -1),
    lambda x, n: x[:1, :, 3:].squeeze(0).squeeze(),
    lambda x, n: x[:, 9:],
    lambda x, n: x.contiguous().view_as(x),
    lambda x, n: x.clone(),
    lambda x, n: x.to(torch.int32),
    lambda x, n: x.float(),
    lambda x, n: torch.zeros_like(x),
    lambda x, n: torch.ones_like(x, dtype=torch.bool, memory_format=torch.contiguous_format),
    lambda x, n: torch.full((n, 3), n, device=x.device),
    lambda x, n: x.new_full([n], 0.5).fill_(n / 8),
    lambda x, n: x.new_zeros(n, *x.shape).copy_(x),
]


@interpreted
@pytest.mark.parametrize("function", VIEWS, ids=name_of)
def test_views_and_copies_follow_pytorch(backend, function):
    pool = ramp(backend, 4, 6, 8)
    for x in (
        pool,
        pool.permute(1, 2, 0),
        pool[:, ::2, 2:6],
        pool.mT[::2],
        pool[:1].expand(4, 6, 8),
    ):
        got, want = on_host(function, x, 2), function(x, 2)
        assert_close(got, want)
        if want.numel() > 0:
            moving = [dim for dim in range(want.dim()) if want.size(dim) > 1]
            assert [got.stride(dim) for dim in moving] == [want.stride(dim) for dim in moving]
            assert (got.data_ptr() == want.data_ptr()) == (
                function(x, 2).data_ptr() == want.data_ptr()
            )


def test_fills_and_copies_are_kernels(backend):
    @deuteron.kernel
    def rearrange(x):
        flat = x.transpose(0, 2).reshape(-1)
        out = torch.ones([flat.size(0) + 4], device=x.device)
        out[:2] = 7
        for t in dl.tile(flat.size(0)):
            out[t + 2] += flat[t]
        out[1:] = out[:-1]
        return out

    x = ramp(backend, 3, 4, 5)
    want = [7, 7, 7, *(x.transpose(0, 2).reshape(-1) + 1).tolist(), 1]
    assert rearrange(x).tolist() == want


@pytest.mark.parametrize("chunk", [4, 16])
def test_chunks_through_one_scratch_buffer(backend, chunk):
    @deuteron.kernel
    def squares(x, chunk):
        m, n = x.shape
        scratch = x.new_empty([chunk, n])
        out = x.new_empty([m])
        launches, rows = 0, 0
        for start in range(0, m, chunk):
            part = x[start : start + chunk]
            for i, j in dl.tile(part.shape):
                scratch[i, j] = part[i, j] * part[i, j]
            target = out[start:]
            for i in dl.tile(part.size(0)):
                target[i] = scratch[i, :].sum(1) + launches
            if start > 0:
                rows += len(part)
            launches += 1
        return out, launches, rows

    x = ramp(backend, 11, 5)
    out, launches, rows = squares(x, chunk)
    assert_close(out, (x * x).sum(1) + torch.arange(11, device=x.device) // chunk)
    assert (launches, rows) == (-(-11 // chunk), max(11 - chunk, 0))


@interpreted
def test_leaving_host_loops_early(backend):
    @deuteron.kernel
    def count(x, limit):
        if limit < 0:
            return "negative"
        a, b = 0, 1
        for step in range(10):
            if step == 2:
                continue
            if step == limit:
                break
            if a > 12:
                return a
            a, b = b, a + b
            for t in dl.tile(x.size(0)):
                x[t] += 1
        return a, b

    for limit, result, launches in [(-1, "negative", 0), (5, (3, 5), 4), (99, 13, 7)]:
        x = torch.zeros(3)
        assert count(x, limit) == result
        assert x.tolist() == [launches] * 3


def test_ints_are_specialised_where_a_constant_is_needed(backend):
    @deuteron.kernel
    def totals(x, width, block):
        out = torch.empty_like(x)
        dl.specialize(width)
        for t in dl.tile(x.size(0), block_size=block):
            out[t] = x[t] + dl.full([t, width], 1.0).sum(1) + t.begin
        return out

    x = ramp(backend, 9)
    for width, block in [(3, 4), (5, 4), (3, 2)]:
        assert_close(totals(x, width, block), x + width + x // block * block)


@interpreted
def test_assertions_are_checked_on_every_call(backend):
    @deuteron.kernel
    def checked(x, n):
        assert n % 2 == 0, f"{n} is odd ({n / 2:.2f}), and x is {x.dtype}"
        if n > 10:
            raise ValueError(f"{n=} is too large")
        for t in dl.tile(x.size(0)):
            x[t] = n

    x = torch.zeros(2)
    for n, message in [
        (3, r"3 is odd \(1.50\), and x is torch.float32"),
        (12, "ValueError: n=12 is too"),
    ] * 2:
        with pytest.raises(deuteron.Error, match=message):
            checked(x, n)
        checked(x, 4)
    assert x.tolist() == [4, 4]


def test_python_runs_what_the_plan_cannot(backend):
    @deuteron.kernel
    def normalise(x):
        m, n = x.shape
        shifted = torch.cumsum(x, dim=1) - x.mean()
        shifted *= 2
        shifted[0].add_(3)
        shifted[0] -= 2
        rows = dl.register_block_size(m)
        partial = x.new_empty([dl.cdiv(m, rows), n])
        top = int(x.max().item())
        if (x < 0).any():
            top = 1
        for t in dl.tile(m, block_size=rows):
            partial[t.id, :] = shifted[t, :].sum(0) / top
        return (partial * 2).sum(0)

    for x in (ramp(backend, 40, 3), ramp(backend, 40, 3) - 1):
        shifted = (x.cumsum(1) - x.mean()) * 2
        shifted[0] += 1
        with pytest.warns(deuteron.KernelWarning, match="on every call"):
            normalise.reset()
            got = normalise(x)
        # Terms of both signs, summed in an order that depends on the block size.
        want = shifted.sum(0) * 2 / (1 if x.min() < 0 else x.max())
        assert_close(got, want, rtol=0, atol=1e-6 * shifted.abs().sum(0).max().item())


@interpreted
def test_python_handles_the_keywords_that_the_plan_lacks(backend):
    with pytest.warns(deuteron.KernelWarning, match="PyTorch runs this"):
        made = on_host(lambda x, n: torch.ones(n, requires_grad=False), ramp(backend, 1), 3)
    assert made.tolist() == [1, 1, 1]


@interpreted
def test_one_kernel_cannot_call_another(backend):
    @deuteron.kernel
    def outer(x):
        on_host(None, x, 0)
        for t in dl.tile(x.size(0)):
            x[t] = 0

    with pytest.raises(deuteron.Error, match="one kernel cannot call another"):
        outer(ramp(backend, 3))


@deuteron.kernel
def add_through(function, x, bounds):
    part = x[:, : bounds[0].item(), : bounds[1].item()]
    result = function(part)
    result += 1
    for _ in dl.grid(0):
        pass
    return result, part.is_contiguous()


@interpreted
@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.size(0), -1),
        lambda x: x.reshape(1, -1, 2, x.size(2)),
        lambda x: x.mT.flatten(),
        lambda x: x.contiguous(),
        lambda x: x.view(-1, x.size(2)),
    ],
    ids=name_of,
)
def test_run_time_sizes_decide_between_view_and_copy(backend, function):
    for rows, columns in [(3, 4), (2, 4), (1, 4), (3, 2), (2, 1), (1, 1), (1, 2)]:
        x, same = ramp(backend, 2, 3, 4), ramp(backend, 2, 3, 4)
        bounds, part = torch.tensor([rows, columns]), same[:, :rows, :columns]
        try:
            want = function(part).add_(1)
        except RuntimeError:
            with pytest.raises(deuteron.Error, match="do not allow this view"):
                add_through(function, x, bounds)
            continue
        got, is_contiguous = add_through(function, x, bounds)
        assert_close((got, x, is_contiguous), (want, same, part.is_contiguous()))


@interpreted
def test_reshaped_tensor_variables_are_views(backend):
    @deuteron.kernel
    def ping_pong(a, b):
        for _ in range(100):
            flat = a.reshape(-1)
            for t in dl.tile(flat.size(0)):
                flat[t] += 1
            a, b = b, a

    a, b = torch.zeros(4, 6), torch.zeros(3, 5)
    ping_pong(a, b)
    assert (a == 50).all()
    assert (b == 50).all()


@interpreted
@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
def test_sizes_that_are_one_at_run_time(backend):
    @deuteron.kernel
    def add_rows(x, biases, count):
        out = x.clone()
        for k in range(2):
            bias = biases[k : k + 1]
            out += bias * x
            for i, j in dl.tile(x.shape):
                out[i, j] += bias[i, j]
        rows = biases[: count.item()]
        for i, j in dl.tile(x.shape):
            out[i, j] += rows[i, j]
        return out

    x, biases = ramp(backend, 3, 4), ramp(backend, 8, 4)
    want = x + (biases[0] + biases[1]) * (x + 1) + biases[:3]
    assert_close(add_rows(x, biases, torch.tensor(3)), want)
    with pytest.raises(deuteron.Error, match="'rows' has the size 1 only at run time"):
        add_rows(x, biases, torch.tensor(1))


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize(
    "as_bytes", [lambda x: x.view(torch.uint8), lambda x: torch.atleast_1d(x).view(torch.uint8)]
)
def test_a_view_with_more_elements_widens_the_indices(as_bytes):
    @deuteron.kernel(index_dtype=torch.int32)
    def pick(index, words):
        table = as_bytes(words)
        for t in dl.tile(index.size(0)):
            index[t] = table[index[t]]

    index = torch.empty(2, dtype=torch.int64, device="meta")
    words = torch.empty(3 * 2**28, dtype=torch.int32, device="meta")
    with pytest.raises(deuteron.Error, match=r"too large for (int32|32-bit)"):
        pick.bind((index, words)).to_code("ir")


@interpreted
def test_an_early_return_skips_later_assertions(backend):
    @deuteron.kernel
    def guarded(x, n):
        for t in dl.tile(x.size(0)):
            x[t] += 1
        if x[0].item() > 1:
            return "early"
        assert n > 0, "n is too small"
        raise ValueError("too late")

    assert guarded(torch.ones(2), 0) == "early"
    for n, message in [(0, "n is too small"), (1, "too late")]:
        with pytest.raises(AssertionError, match=message):
            guarded(torch.zeros(2), n)


@interpreted
@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
def test_a_call_back_writes_through_a_run_time_view(backend):
    def count_up(x, n):
        flat = x[:, : n.item()].reshape(-1)
        torch.cumsum(torch.ones_like(flat), 0, out=flat)

    x = torch.zeros(2, 2)
    on_host(count_up, x, torch.tensor(2))
    assert x.tolist() == [[1, 2], [3, 4]]
