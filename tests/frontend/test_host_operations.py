"""Operations on whole tensors in host code: generated kernels, and calls back into Python."""

import collections
import dataclasses
import heapq
import itertools
import statistics
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")


def apply(function, x):
    result = function(x)
    for _ in dl.grid(0):
        pass
    return result


def inputs(randn):
    """Whole numbers, whose sums are exact in any order."""
    for x in (
        randn(4, 6, 8),
        randn(6, 3, 5),
        randn(8, 4, 6).permute(1, 2, 0),
        randn(3, 8, 9)[:, ::2, 1:],
        randn(4, 4, 4),
    ):
        yield x.mul_(2).round_()


def run(kernel, *arguments):
    """The result, and whether Python had to compute it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = kernel(*arguments)
    return result, any("PyTorch runs this" in str(warning.message) for warning in caught)


def updated(x):
    y = x.clone()
    y += x[0]
    y[1] *= 2
    y.mul_(3).clamp_(min=-9)
    y[:, 0] -= y[:, 1]
    return y


NATIVE = [
    lambda x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), torch.sum(x, dim=-1)),
    lambda x: (x.mean(), x.mean([0, 1]), x.half().mean(2), x.long().mean(0, dtype=torch.double)),
    lambda x: (x.int().sum(0), (x > 0).sum(), x.bfloat16().sum(1, dtype=torch.float32)),
    lambda x: (x.max(), x.min(), x.amax(1), torch.amin(x.to(torch.int8), (0, 2), True)),
    lambda x: (
        (x > 3).any(1),
        x.all(),
        x[:2, 0].prod(0),
        x[:0].sum(0),
        x[:0].sum(1),
        x[0, 0, 0].sum(),
    ),
    lambda x: (x + 1, 2 - x, x * x[0], x / x[:, :1].abs().add(1), -x, x**2, x.int() // 2),
    lambda x: (x < x[0, 0], x == 0, ~(x > 0) & (x > -2), x.half() * x.sum(), x.int() * 0.5),
    lambda x: (torch.exp(x), F.silu(x), x.clamp(min=0, max=x.max()), torch.where(x > 0, x, 0.5)),
    lambda x: (x.cumsum(0), torch.cumsum(x.int(), -1), x[:2].cumprod(0), x.flatten().cumsum(0)),
    lambda x: (torch.cat([x, x[:1].int()]), torch.stack([x[0], x[1]], -1), torch.cat((x, x), 2)),
    lambda x: (
        torch.arange(x.size(0), device=x.device),
        torch.arange(9, 0, -2, device=x.device).float(),
    ),
    lambda x: (x[1, 1, 1].item(), int(x.sum()), float(x.int().max()), bool(x.max() > 1)),
    lambda x: x.new_zeros(x.abs().max().long(), int(x.size(0) + x[0, 0, 0].abs())),
    lambda x: x.sum() if x[0, 0, 0] > 0 else x.amax(),
    lambda x: (
        x.view(torch.int32),
        x.contiguous().view(torch.uint8),
        x.contiguous().view(torch.int16)[1].view(torch.float),
    ),
    lambda x: (x.as_strided((2, 2), (1, 1)), x[1].data_ptr() - x.data_ptr()),
    lambda x: torch.empty_strided((2, 3), (1, 5), device=x.device).fill_(1).stride(),
    updated,
]


@interpreted
@pytest.mark.parametrize("static_shapes", [True, False])
@pytest.mark.parametrize("function", NATIVE, ids=range(len(NATIVE)))
def test_the_plan_computes_without_python(backend, randn, function, static_shapes):
    kernel = deuteron.kernel(apply, static_shapes=static_shapes)
    for x in inputs(randn):
        got, used_python = run(kernel, function, x)
        assert_close(got, function(x))
        assert not used_python


def test_generated_kernels_on_every_back_end(backend, randn):
    def function(x):
        return (x.sum(0) * 2, x.mean(), x.cumsum(1), x.amax(1)[3].item())

    x = randn(600, 70).mul_(2).round_()
    assert_close(deuteron.kernel(apply)(function, x), function(x))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"])
def test_long_sums_stay_accurate(isa, backend, monkeypatch):
    monkeypatch.setenv("DEUTERON_CPU_ISA", isa)
    x = torch.full((3_000_001,), 0.1)
    assert_close(deuteron.kernel(apply)(lambda x: x.sum(), x), x.double().sum().float())


@interpreted
def test_native_operations_warn_too(backend, randn):
    with pytest.warns(deuteron.KernelWarning, match="kernel of its own"):
        deuteron.kernel(apply)(lambda x: x + 1, randn(3))
    quiet = deuteron.kernel(apply, ignore_warnings=[deuteron.exc.TensorOperationInWrapper])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quiet(lambda x: x + 1, randn(3))


def masked(x):
    y = x.clone()
    y[y < 0] = 7
    y[[0, 2]] = y[[2, 0]]
    y.index_fill_(1, torch.tensor([1], device=x.device), 3)
    return y


def into(x):
    y = torch.empty_like(x)
    torch.add(x, x, out=y)
    F.relu(y, inplace=True)
    y.diagonal(0, 1, 2).fill_(-1)
    return y


def with_numpy(x):
    try:
        return torch.from_numpy(np.sort(x.cpu().numpy(), axis=0)).to(x.device)
    except KeyError:
        return None


CALLED_BACK = [
    lambda x: (x.nonzero() + 1, x[x > 0] * 2, x.unique().flip(0), x.masked_select(x < 0).sum()),
    lambda x: (torch.bincount(x.abs().long().flatten()), torch.where(x > 1)[2]),
    lambda x: (torch.sort(x, stable=True).indices + 1, x.max(0)[0] * 2, x.topk(2).values),
    lambda x: (x[0, 0].tolist(), x[0, 0].int().tolist()[1] + 1, x[x > 1].tolist()),
    lambda x: (x.diagonal(0, 0, 1) + 1, x.unfold(2, 3, 2).sum(-1), x.movedim(0, 2).clone()),
    lambda x: (x[0] @ x[0].T + 1, F.pad(x, (1, 2)).sum(2), x.repeat(2, 1, 1) - 1, x.std(1) * 2),
    lambda x: x[:, x[0, 0].abs().long() % 2, 1::2],
    lambda x: torch.einsum("ijk->kj", x).to(torch.result_type(x, 1.0)) + 1,
    lambda x: torch.arange(0, 1, 1 / x.size(0), device=x.device) * 2,
    lambda x: torch.view_as_real(torch.fft.rfft(x)) + 1,
    masked,
    into,
    with_numpy,
]


@interpreted
@pytest.mark.parametrize("static_shapes", [True, False])
@pytest.mark.parametrize("function", CALLED_BACK, ids=range(len(CALLED_BACK)))
def test_python_computes_the_rest(backend, randn, function, static_shapes):
    kernel = deuteron.kernel(apply, static_shapes=static_shapes)
    for x in itertools.chain(inputs(randn), inputs(randn)):
        assert_close(kernel(function, x), function(x))


def test_a_loop_over_a_size_that_depends_on_data(backend, randn):
    @deuteron.kernel(static_shapes=False)
    def positive_rows(x):
        rows = (x[:, 0] > 0).nonzero().flatten()
        out = x.new_empty(rows.size(0))
        for t in dl.tile(rows.size(0)):
            out[t] = x[rows[t], :].sum(1)
        return out

    for x in (randn(9, 4), randn(20, 8), -randn(5, 4).abs(), randn(5, 4).abs()):
        assert_close(positive_rows(x), x[x[:, 0] > 0].sum(1))
    assert positive_rows.variant_count == 1


@interpreted
def test_a_slice_whose_length_depends_on_data(backend, randn):
    @deuteron.kernel
    def total(x):
        kept = x[:, x[0] > 0]
        out = x.new_empty(x.size(0))
        for t in dl.tile(x.size(0)):
            out[t] = kept[t, :].sum(1)
        return out

    @deuteron.kernel
    def gram(x):
        kept = x[:, x[0] > 0]
        for t in dl.tile(x.size(0)):
            x[t, t] = kept[t, :] @ kept[t, :].T

    for x in (randn(3, 9), randn(3, 9)):
        assert_close(total(x), x[:, x[0] > 0].sum(1))
    with pytest.raises(deuteron.Error, match="cannot have 0 elements"):
        total(-torch.ones(3, 9))
    with pytest.raises(deuteron.Error, match="its length depends on data"):
        gram(randn(4, 4))


@interpreted
def test_device_code_writes_through_a_view_that_python_made(backend):
    @deuteron.kernel
    def bump_diagonal(x):
        diagonal = x.diagonal()
        for t in dl.tile(diagonal.size(0)):
            diagonal[t] += 1

    x = torch.zeros(3, 4)
    bump_diagonal(x)
    assert_close(x, torch.eye(3, 4))
    assert x._version > 0


def test_a_host_loop_swaps_buffers(backend):
    @deuteron.kernel
    def smooth(x, rounds):
        other = torch.empty_like(x)
        for _ in range(rounds):
            for t in dl.tile(x.size(0)):
                other[t] = x[t] + x[(t.index + 1) % x.size(0)]
            x, other = other, x
        return x

    for rounds in (0, 1, 2, 5):
        x = torch.arange(9.0, device=backend.device)
        want = x.clone()
        for _ in range(rounds):
            want = want + want.roll(-1)
        assert_close(smooth(x, rounds), want)
        assert x._version > 0


@interpreted
@pytest.mark.parametrize("static_shapes", [True, False])
def test_tensors_of_other_sizes_meet_after_host_branches_and_loops(backend, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def tree_sum(x):
        if x[0, 0].item() < 0:
            x = -x[1:]
        while x.size(0) > 1:
            half = x.size(0) // 2
            rest = x[half:].clone()
            for t in dl.tile(half):
                rest[t, :] += x[t, :]
            x = rest
        return x[0]

    for rows in (2, 7, 16):
        x = torch.arange(1.0, 3 * rows + 1).view(rows, 3)
        assert_close(tree_sum(x), x.sum(0))
        assert_close(tree_sum(-x), x[1:].sum(0))


@interpreted
def test_python_objects_pass_between_call_backs(backend):
    @deuteron.kernel
    def spread(x):
        counts = collections.Counter(x.tolist())
        width = dl.specialize(int(np.lcm(4, 6)))
        for t in dl.tile(x.size(0)):
            x[t] += dl.full([t, width], 1).sum(1)
        return counts, counts.most_common(1)[0][1], len(counts), statistics.median(x.tolist())

    assert spread(torch.tensor([1, 1, 2])) == ({1: 2, 2: 1}, 2, 2, 13)
    assert spread(torch.tensor([5, 5, 5])) == ({5: 3}, 3, 1, 17)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    label: str = "box"


@interpreted
def test_host_code_may_return_anything(backend):
    @deuteron.kernel
    def everything(x, pair, thing):
        for t in dl.tile(x.size(0)):
            x[t] += 1
        return {
            "given": [x, pair, thing, None],
            "made": (Pair(x[1:], 2), Box(x), x.shape, x.device, slice(1, None), ..., torch.exp),
            "sorted": x.sort(),
        }

    x, thing = torch.zeros(3), object()
    result = everything(x, Pair(1, x), thing)
    assert result["given"][0] is x and result["given"][2:] == [thing, None]
    assert result["given"][1].right is x
    pair, box, shape, *rest = result["made"]
    assert (pair.left.tolist(), pair.right) == ([1, 1], 2)
    assert type(box) is Box and box.tensor is x and box.label == "box"
    assert type(shape) is torch.Size and shape == (3,)
    assert rest == [x.device, slice(1, None), ..., torch.exp]
    assert result["sorted"].indices.tolist() == [0, 1, 2]


def shuffled(x):
    order = [3, 2, 1]
    heapq.heapify(order)


def resized(x):
    torch.add(x, x, out=x.new_empty(0))


@interpreted
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.item(), "6 elements is not one number"),
        (lambda x: x[:0].max(), "no maximum or minimum"),
        (lambda x: x + x.T, "cannot expand"),
        (lambda x: x @ x, "this raised RuntimeError"),
        (lambda x: torch.cat([x, x.T]), "cannot be joined"),
        (lambda x: torch.arange(0, 5, -1), "does not lead from 0 to 5"),
        (lambda x: torch.empty_strided([2], [-1]), "the stride -1"),
        (lambda x: x.T.view(torch.int8), "stride 1"),
        (lambda x: x.view(torch.double), "no multiple of 2"),
        (lambda x: x.view(-1)[1:].view(torch.int8)[2:6].view(torch.int32), "offset 6"),
        (lambda x: lambda: x, "cannot return"),
        (lambda x: torch.cat(x.tolist()), "this raised TypeError"),
        (resized, "cannot be resized"),
        (shuffled, "cannot change a list"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_faults_are_located(backend, function, message):
    with pytest.raises(deuteron.Error, match=message) as caught:
        deuteron.kernel(apply)(function, torch.zeros(2, 3))
    assert __file__ in str(caught.value)
    assert "help:" in str(caught.value)


@interpreted
def test_what_was_foretold_is_checked(backend):
    @deuteron.kernel
    def widths(x, numbers):
        width = dl.specialize(numbers.__next__())
        for t in dl.tile(x.size(0)):
            x[t] = dl.full([t, width], 1.0).sum(1)

    with pytest.raises(deuteron.Error, match="when the kernel was compiled for it"):
        widths(torch.zeros(2), itertools.count(2))


@interpreted
def test_the_default_dtype_is_followed(backend):
    kernel = deuteron.kernel(apply)

    def function(x):
        return torch.zeros(2), x / 2, x * 0.5, x.sin(), torch.linspace(0, 1, 3)

    x = torch.arange(3)
    try:
        for dtype in (torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            assert_close(kernel(function, x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


@interpreted
def test_a_result_that_breaks_with_its_traces_is_an_error(backend):
    def function(x):
        with torch.device("cpu"):
            return x[0] if x.sum().item() == 12345 else x + 1

    kernel = deuteron.kernel(apply)
    assert kernel(function, torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(deuteron.Error, match=r"should give a .* tensor of rank 1"):
        kernel(function, torch.tensor([12345.0, 0]))


@interpreted
def test_numbers_that_only_the_plan_knows_are_checked(backend):
    @deuteron.kernel
    def far(x, start):
        first = start.item()
        for i in dl.grid(first, first + 1):
            x[0] = i

    x = torch.zeros(1, dtype=torch.int64)
    far(x, torch.tensor(5))
    assert x.item() == 5
    with pytest.raises(deuteron.Error, match="too large for 32-bit index arithmetic"):
        far(x, torch.tensor(2**40))


@interpreted
def test_a_wider_view_needs_an_aligned_address(backend):
    with pytest.raises(deuteron.Error, match="its address is not aligned"):
        deuteron.kernel(apply)(lambda x: x.view(torch.double), torch.zeros(5)[1:])
    memory = torch.arange(6.0)
    x = torch.from_numpy(memory.numpy()[1:])[1:]  # It is aligned, and its storage is not.
    got = deuteron.kernel(apply)(lambda x: x.view(torch.double), x)
    assert torch.equal(got, memory[2:].view(torch.double))


@interpreted
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, t: x.data_ptr(), "this use of Tensor.data_ptr is not supported"),
        (lambda x, t: x.view(torch.float4_e2m1fn_x2)[t].float(), "cannot be converted"),
        (lambda x, t: dl.stacktensor_like(x, x[t].to(torch.uint64))[0], "needs 64-bit indices"),
    ],
    ids=["host function", "packed floats", "pointers"],
)
def test_what_device_code_cannot_do_with_host_tensors(backend, function, message):
    @deuteron.kernel(index_dtype=torch.int32)
    def on_device(function, x):
        for t in dl.tile(x.size(0)):
            function(x, t)

    with pytest.raises(deuteron.Error, match=message):
        on_device(function, torch.zeros(4, dtype=torch.uint8))
