"""Triton code within device code: single programs, functions and snippets."""

import types

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


@triton.jit
def scale_block(x, out, n, scale=3.0, bias=None, BLOCK: tl.constexpr = 8):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + i, i < n) * scale
    if bias is not None:
        y += bias
    tl.store(out + i, y, i < n)


@triton.jit
def number_programs(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + place, 100 * z + 10 * y + x)


@triton.jit
def write_ids(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(out + 12 * z + 4 * y + x, 100 * z + 10 * y + x)


def test_one_program_runs_among_the_kernels_own_steps(randn):
    @deuteron.kernel
    def kernel(x):
        n = x.size(0)
        out = torch.zeros(3, n, device=x.device)
        first, second, third = out[0], out[1], out[2]
        for t in dl.tile(n, block_size=8):
            scale_block[t.id](x, first, n)
            first[t] += 1
            scale_block[t.id](first, second, n=n, bias=x[t.begin], scale=0.5)
            scale_block(x, third, n, 2.0, None, 8, t.id)
        return out

    x = randn(21)
    biases = x[::8].repeat_interleave(8)[:21]
    assert_close(kernel(x), torch.stack([3 * x + 1, (3 * x + 1) / 2 + biases, 2 * x]))
    assert kernel.bind((x,)).to_code("ir").count("\nparallel") == 2  # The other fills `out`.


def test_programs_have_three_ids(backend):
    @deuteron.kernel
    def kernel(a, b, c):
        for z, y, x in dl.grid(a.shape):
            write_ids[x, y, z](a)
            write_ids(b, x, y, z)
            number_programs[dl.program(x, y, z, grid=(4, 3, 2))](c)

    outs = torch.zeros(3, 2, 3, 4, dtype=torch.int32, device=backend.device)
    kernel(*outs)
    z, y, x = torch.meshgrid(*map(torch.arange, (2, 3, 4)), indexing="ij")
    assert_close(outs.cpu(), (100 * z + 10 * y + x).int().expand(3, -1, -1, -1))


def test_an_id_is_never_narrowed_silently(backend):
    @deuteron.kernel
    def kernel(ids, out):
        for i in dl.grid(1):
            write_ids[ids[i]](out)

    out = torch.zeros(4, dtype=torch.int32, device=backend.device)
    kernel(torch.tensor([3], device=backend.device), out)
    with pytest.raises(AssertionError, match="does not fit in 32 bits"):
        kernel(torch.tensor([2**32 + 2], device=backend.device), out)
    assert out.tolist() == [0, 0, 0, 3]


@triton.jit
def leaky(v, slope=0.25, shift=None, SQUARED: tl.constexpr = False):
    if shift is not None:
        v += shift
    y = tl.where(v > 0, v, v * slope)
    return y * y if SQUARED else y


@triton.jit
def statistics(v):
    return tl.max(v, 1), (tl.sum(v, 1), tl.sum(v)), 7


def test_functions_take_tiles_of_any_size(randn):
    @deuteron.kernel
    def kernel(x, shift):
        out = torch.empty_like(x)
        for i, j in dl.tile(x.shape):
            out[i, j] = leaky(x[i, j]) + leaky(x[i, j], SQUARED=True, shift=shift[None, j], slope=2)
        return out

    x, shift = randn(21, 37), randn(37)
    relu = torch.nn.functional.leaky_relu
    assert_close(kernel(x, shift), relu(x, 0.25) + relu(x + shift, 2) ** 2)
    assert kernel.bind((x, shift)).to_code("ir").count("tunable=") == 2


def test_tuples_come_back_and_masked_lanes_stay_out(randn):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty(3, x.size(0))
        for i in dl.tile(x.size(0), block_size=4):
            top, (rows, total), seven = statistics(x[i, :] - 9)
            out[0, i], out[1, i], out[2, i] = top, rows * seven, total
        return out

    x = randn(6, 10)
    rows = (x - 9).sum(1)
    totals = torch.cat([rows[:4].sum().expand(4), rows[4:].sum().expand(2)])
    assert_close(kernel(x), torch.stack([(x - 9).amax(1), 7 * rows, totals]))


@triton.jit
def counts(v):
    return tl.sum(tl.zeros_like(v) + 1, 1), tl.sum(tl.full([32], 1.0, tl.float32)), tl.zeros_like(v)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_a_tile_like_an_argument_has_its_lanes(randn):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty(3, x.size(0))
        for i in dl.tile(x.size(0)):
            out[0, i], out[1, i], zeros = counts(x[i, :])
            for j in dl.tile(x.size(1), block_size=16):
                out[2, i] = counts(x[i, j])[0] + zeros.sum(1)
        return out

    assert kernel(randn(3, 100)).tolist() == [[100] * 3, [32] * 3, [4] * 3]


@triton.jit
def row_mean(v):
    return tl.sum(v, 1) / v.shape[1]


package = types.ModuleType("package")
package.ops = types.ModuleType("package.ops")
package.ops.mean = row_mean


@triton.jit
def by_package(v, functions):
    return package.ops.mean(v)


@triton.jit
def by_default(v, functions, mean: tl.constexpr = row_mean):
    return mean(v)


@triton.jit
def by_tuple(v, functions):
    return functions[0](v)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("mean", [by_package, by_default, by_tuple])
def test_a_helper_sees_true_sizes_however_it_is_reached(randn, mean):
    functions = (row_mean,) if mean is by_tuple else ()

    @deuteron.kernel
    def kernel(x):
        out = x.new_empty(x.size(0))
        for i in dl.tile(x.size(0)):
            out[i] = mean(x[i, :], functions)
        return out

    with pytest.raises(deuteron.Error, match="'v' has the size 100"):
        kernel(randn(3, 100))


@triton.jit
def _both(a, b, c, d):
    return tl.minimum(a, c), tl.maximum(b, d)


@triton.jit
def mixed(v, places, marks):
    flat, groups = tl.ravel(v), tl.reshape(v, [16, 4])
    tl.store(marks + tl.ravel(places), flat)
    low, high = tl.reduce((v, -v), None, _both)
    least = tl.full([], 9.0, tl.float32)
    for _ in range(2):
        least = tl.minimum(least, tl.min(tl.min(groups.T + 1, 0)))
    return low, high, tl.sum(tl.exp(flat)), least, tl.max(tl.cumprod(flat + 1, 0))


def test_masked_lanes_stay_out_after_a_reshape(randn):
    @deuteron.kernel
    def kernel(x):
        out, marks = x.new_empty(5), x.new_empty(x.numel())
        for i, j in dl.tile(x.shape, block_size=[8, 8]):
            places = i.index[:, None] * x.size(1) + j.index[None, :]
            out[0], out[1], out[2], out[3], out[4] = mixed(x[i, j], places, marks)
        return out, marks

    x = randn(5, 6).sigmoid()
    expected = [x.min(), -x.min(), x.exp().sum(), x.min() + 1, (x + 1).prod()]
    assert_close(kernel(x), (torch.stack(expected), x.flatten()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_whole_rows_of_a_partial_tile_are_sorted(randn):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0), block_size=4):
            out[i, :] = dl.inline_triton("tl.sort({0})", (x[i, :],), x[i, :])
        return out

    x = randn(5, 8)
    assert_close(kernel(x), x.sort().values)


@triton.jit
def two_products(a, b):
    return tl.sum(a[:, :, None] * b[None, :, :], 1), tl.dot(a, b) + 1


def test_only_a_written_dot_is_tf32():
    @deuteron.kernel
    def kernel(x, y, out):
        for i in dl.tile(x.size(0)):
            out[0, i, :], out[1, i, :] = two_products(x[i, :], y[:, :])

    code = kernel.bind((torch.zeros(9, 3), torch.zeros(3, 5), torch.zeros(2, 9, 5))).to_code("ir")
    assert code.count("precision=tf32") == 1


@triton.jit
def weighted(v, weights, out, places):
    w = tl.load(weights + tl.arange(0, v.shape[0]))
    tl.store(out + places, v * w / tl.sum(w))


@pytest.mark.parametrize("block_size", [8, None])
def test_a_function_reads_sizes_and_takes_pointers(randn, block_size):
    @deuteron.kernel
    def kernel(x, weights):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0), block_size=block_size):
            weighted(x[i], weights, out, i.index)
        return out

    x, weights = randn(45), randn(32).abs()
    w = weights[: block_size or 32]
    assert_close(kernel(x, weights), x * w.repeat(6)[:45] / w.sum())


@triton.jit
def high_half(v):
    return v >> 16, (v >> 31).to(tl.int1)


def test_results_keep_their_signs(backend):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty(x.shape, dtype=torch.int64, device=x.device)
        for i in dl.tile(x.size(0)):
            high, is_large = high_half(x[i])
            assert high.dtype == torch.uint32 and is_large.dtype == torch.bool
            out[i] = high.to(torch.int64) * is_large
        return out

    x = torch.tensor([2**32 - 1, 2**31, 2**31 - 1], dtype=torch.uint32, device=backend.device)
    assert kernel(x).tolist() == [65535, 32768, 0]


@triton.jit
def product_of(a, b, acc):
    return tl.dot(a, b, acc)


def test_a_dot_in_a_function_is_the_kernels_own(randn):
    @deuteron.kernel
    def kernel(a, b):
        out = a.new_empty(a.size(0), b.size(1))
        for i, j in dl.tile(out.shape):
            acc = dl.zeros([i, j])
            for k in dl.tile(a.size(1)):
                acc = product_of(a[i, k], b[k, j], acc)
            out[i, j] = leaky(acc)
        return out

    a, b = randn(72, 104, dtype=torch.float16), randn(104, 88, dtype=torch.float16)
    expected = torch.nn.functional.leaky_relu(a.float() @ b.float(), 0.25)
    assert_close(kernel(a, b), expected.half(), atol=1e-2, rtol=2e-3)
    code = kernel.bind((a, b)).to_code("cuda", "sm_90a").split("__global__")[1]
    assert "wgmma" in code and "tma_load" in code


SHIFT = tl.constexpr(3.0)
SOURCE = """
    def entry(v, SCALE: tl.constexpr = 2):
        return helper(v) * SCALE, leaky(v)

    @triton.jit
    def helper(v):
        return v + SHIFT
"""


def test_triton_kernel_takes_a_function_a_name_or_source(randn):
    @deuteron.kernel
    def kernel(x):
        out = x.new_empty(4, x.size(0))
        for i in dl.tile(x.size(0)):
            v = x[i]
            out[0, i] = dl.triton_kernel(leaky, (v, 0.5), v)
            out[1, i] = dl.triton_kernel("leaky", {"v": v, "shift": None, "SQUARED": True}, v)
            out[2, i], out[3, i] = dl.triton_kernel(SOURCE, args=[v], output_like=(v, v))
        return out

    x = randn(19)
    relu = torch.nn.functional.leaky_relu
    assert_close(
        kernel(x), torch.stack([relu(x, 0.5), relu(x, 0.25) ** 2, 2 * x + 6, relu(x, 0.25)])
    )


def test_inline_triton_fills_its_placeholders(randn):
    @deuteron.kernel
    def kernel(x, count):
        out = x.new_empty(3, x.size(0))
        for i in dl.tile(x.size(0), block_size=8):
            v = x[i]
            out[0, i] = dl.inline_triton("{0} * {1} + {0}", (v, 2), v)
            out[1, i], out[2, i] = dl.inline_triton(
                """
                lanes = tl.arange(0, {size})
                shifted = {v} if {nothing} is None else 0
                (shifted + SHIFT, lanes.to({dtype}))
                """,
                {"v": v, "size": i.block_size, "nothing": None, "dtype": torch.float32},
                [v, v],
            )
            dl.inline_triton("total = tl.atomic_add({0}, 1)", [count], None)
        return out

    x = randn(19)
    count = x.new_zeros(1, dtype=torch.int32)
    assert_close(kernel(x, count), torch.stack([3 * x, x + 3, torch.arange(19).to(x) % 8]))
    assert count.item() == 3


def test_snippets_follow_the_globals_that_they_read(randn, monkeypatch):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0)):
            out[i] = dl.inline_triton("{0} + SHIFT", (x[i],), x[i])
        return out

    x = randn(5)
    assert_close(kernel(x), x + 3)
    monkeypatch.setitem(globals(), "SHIFT", tl.constexpr(4.0))
    assert_close(kernel(x), x + 4)


@triton.jit
def shifted(v):
    return v + SHIFT


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_snippets_follow_the_functions_that_they_call(randn, monkeypatch):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0)):
            out[i] = dl.inline_triton("leaky({0})", (x[i],), x[i])
        return out

    x = randn(5).abs()
    assert_close(kernel(x), x)
    monkeypatch.setitem(globals(), "leaky", shifted)
    assert_close(kernel(x), x + 3)
    monkeypatch.setitem(globals(), "SHIFT", tl.constexpr(4.0))
    assert_close(kernel(x), x + 4)
