"""Exported modules pass `mlir-opt`, and under `mlir-runner` give the reference values."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import deuteron
import deuteron.language as dl
from deuteron.bench.triton_kernels import pointer_gemm


@pytest.fixture
def check(run_mlir):
    def check(kernel, args, expected, **tolerances):
        results = run_mlir(kernel.bind(args).to_code("mlir"), args, expected)
        expected = tree_leaves(expected)
        assert_close(results[: len(expected)], expected, equal_nan=True, **tolerances)

    torch.manual_seed(0)
    return check


@triton.jit
def soft_cap(v, cap):
    return cap * (2 * tl.sigmoid(2 * v / cap) - 1), tl.max(v, 1)


@triton.jit
def count_up(x, counts, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    rounds = 0
    while tl.sum(tl.load(x + i, i < n).to(tl.int32) >> rounds) > 0:
        rounds += 1
    tl.atomic_add(counts + tl.load(x + i, i < n) % 3, rounds, i < n)


def test_a_triton_function_within_a_loop(check):
    @deuteron.kernel
    def kernel(x, cap):
        out, tops = torch.empty_like(x), x.new_empty(x.size(0))
        for i in dl.tile(x.size(0)):
            out[i, :], tops[i] = soft_cap(x[i, :], cap)
        return out, tops

    x = torch.randn(11, 6)
    check(kernel, (x, 1.5), (1.5 * (x / 1.5).tanh(), x.amax(1)))


def test_a_triton_launch_between_loops(check):
    @deuteron.kernel
    def kernel(a, b):
        (m, k), n = a.shape, b.size(1)
        out = a.new_empty(m, n)
        grid = (dl.cdiv(m, 16) * dl.cdiv(n, 16),)
        pointer_gemm._gemm[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), 16, 16, 16, 2)
        for i, j in dl.tile(out.shape):
            out[i, j] = dl.inline_triton("tl.maximum({0}, 0.0)", (out[i, j],), out[i, j])
        return out

    a, b = torch.randn(21, 40), torch.randn(19, 40).T
    check(kernel, (a, b), (a @ b).relu())


def test_single_triton_programs(check):
    @deuteron.kernel
    def kernel(x):
        counts = torch.zeros(3, dtype=torch.int32)
        for i in dl.grid(2):
            count_up[i](x, counts, x.size(0))
        return counts

    x = torch.tensor([200, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11], dtype=torch.uint8)
    rounds = torch.tensor([8] * 8 + [4] * 3)
    check(kernel, (x,), torch.zeros(3).long().index_add(0, x.long() % 3, rounds).int())


def test_a_plain_triton_kernel_writes_its_arguments(run_mlir):
    x, counts = torch.tensor([5, 1, 3]), torch.zeros(3, dtype=torch.int32)
    module = deuteron.from_triton(count_up).bind((1,), x, counts, 3).to_code("mlir")
    assert run_mlir(module, (x, counts, 1, 3))[1].tolist() == [3, 3, 3]


def test_one_export_serves_run_time_shapes(run_mlir):
    @deuteron.kernel(static_shapes=False)
    def kernel(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0)):
            out[i, :] = x[i, :].softmax(1)
        return out

    module = kernel.bind((torch.zeros(5, 7),)).to_code("mlir")
    x = torch.randn(9, 101)
    assert_close(run_mlir(module, (x,), x)[0], x.softmax(1))


def test_an_export_checks_only_what_it_relies_on(run_mlir):
    @deuteron.kernel(static_shapes=False)
    def kernel(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0)):
            out[i, :] = 2 * x[i, :]
        return out

    module = kernel.bind((torch.zeros(2, 5001),)).to_code("mlir")  # Large, and not aligned.
    x = torch.randn(3, 8)
    assert_close(run_mlir(module, (x,), x)[0], 2 * x)


def test_host_loops_branches_and_views(check):
    @deuteron.kernel
    def kernel(x, rounds, doubles):
        out = torch.zeros(3, x.size(0))
        step = 1
        for row in range(rounds):
            target = out[row]
            for i in dl.tile(x.size(0)):
                target[i] = x[i] + step
            step = step * 2 if doubles else step + 1
        while step < 20:
            step += 7
        if out[0, 0].item() > 0:
            out[2].fill_(step)
        return out[1:].T

    x = torch.arange(5.0)
    check(kernel, (x, 2, True), torch.stack([x + 2, x * 0 + 25], 1))


def test_scans_sorts_and_pieces(check):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty(4, *x.shape)
        for i in dl.tile(x.size(0)):
            v = x[i, :]
            out[0, i, :] = dl.cumsum(v, 1, reverse=True)
            out[1, i, :] = v.sort(1, descending=True)[1]
            out[2, i, :] = torch.cat([v[:, 4:], v[:, :4].flip(1)], 1)
            out[3, i, :] = v.argmax(1, keepdim=True) + v.reshape(-1, 2, 3).sum(1).amin(1)[:, None]
        return out

    x = torch.randint(4, (5, 6)).float()
    rows = x.flip(1).cumsum(1).flip(1), x.sort(dim=1, descending=True, stable=True)[1]
    rows += (torch.cat([x[:, 4:], x[:, :4].flip(1)], 1),)
    rows += ((x.argmax(1) + x.view(5, 2, 3).sum(1).amin(1))[:, None].expand(5, 6),)
    check(kernel, (x,), torch.stack(rows))


def integer_results(a, b):
    return a // b, a % b, a >> b.abs(), a << b.abs(), -a, ~a, a.abs(), torch.maximum(a, b), a < b


def float_results(a, b):
    whole = (a // b, a % b, a.fmod(b), a.round(), a.trunc(), a.to(torch.int8), a.to(torch.bool))
    return (
        *whole,
        a.abs().pow(b),
        a.atan2(b),
        a.erfc(),
        a.asinh(),
        a.expm1(),
        a.to(torch.float8_e5m2),
    )


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (integer_results, torch.int8),
        (integer_results, torch.uint8),
        (integer_results, torch.int64),
        (float_results, torch.bfloat16),
        (float_results, torch.float64),
    ],
)
def test_arithmetic(check, compute, dtype):
    @deuteron.kernel
    def kernel(a, b, count: dl.constexpr):
        out = a.new_empty(count, a.size(0))
        for i in dl.tile(a.size(0)):
            for row, value in enumerate(compute(a[i], b[i])):
                out[row, i] = value.to(a.dtype)
        return out

    a = (torch.tensor([-7, 7, -7, 7, 0, 5, 9]) / (2 if dtype.is_floating_point else 1)).to(dtype)
    b = torch.tensor([2, -2, -1, 3, 5, 9, 1]).to(dtype)
    expected = torch.stack([row.to(dtype) for row in compute(a, b)])
    check(kernel, (a, b, len(expected)), expected)


@deuteron.kernel
def unexportable(x, what: dl.constexpr):
    out = torch.empty_like(x)
    if what == "Python":
        x = torch.linalg.cross(x, x)
    halves = x.view(torch.int16) if what == "view" else x
    for i in dl.tile(x.size(0)):
        v = x[i] + halves[i]
        if what == "print":
            print(v)
        if what == "assembly":
            v = dl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [v], v.dtype, True, 1)
        out[i] = v.lgamma() if what == "lgamma" else v
    return out


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("what", ["Python", "view", "print", "assembly", "lgamma"])
def test_what_has_no_meaning_is_refused_by_name(what):
    with pytest.raises(deuteron.Error, match=f"{what}.* has no meaning in upstream MLIR") as caught:
        unexportable.bind((torch.zeros(3), what)).to_code("mlir")
    assert caught.value.file == __file__
