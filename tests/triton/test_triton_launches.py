"""Whole grids: from a kernel's host code, and through `from_triton`."""

import collections
import mmap

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor

import deuteron
import deuteron.language as dl
from deuteron._triton import adapter


@triton.jit
def affine(x, out, n, bias=None, scale=2.0, BLOCK: tl.constexpr = 16, MODE: tl.constexpr = "plain"):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + i, i < n) * scale
    if bias is not None:
        y += tl.load(bias + i, i < n)
    if MODE == "negated":
        y = -y
    tl.store(out + i, y, i < n)


@triton.jit
def number_programs(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + place, 1000 * tl.num_programs(2) + 100 * z + 10 * y + x)


def numbered(gx, gy, gz):
    z, y, x = torch.meshgrid(*(torch.arange(n) for n in (gz, gy, gx)), indexing="ij")
    return (1000 * gz + 100 * z + 10 * y + x).int()


def test_host_code_launches_between_loops(randn):
    @deuteron.kernel
    def kernel(x, bias):
        n = x.numel()
        first, second = torch.empty_like(x), torch.empty_like(x)
        affine[(triton.cdiv(n, 16),)](x, first, n)
        for i in dl.tile(n):
            first[i] += 1
        grid = lambda meta: (dl.cdiv(meta["n"], meta["BLOCK"]),)  # noqa: E731
        affine[grid](first, n=n, out=second, bias=bias, BLOCK=32, MODE="negated", num_warps=8)
        return second

    x, bias = randn(75), randn(75)
    assert_close(kernel(x, bias), -((2 * x + 1) * 2 + bias))
    assert_close(kernel(x, None), -((2 * x + 1) * 2))


def test_a_launch_needs_no_loop_and_follows_run_time_sizes(randn):
    @deuteron.kernel(static_shapes=False)
    def kernel(x, scale):
        out = torch.empty_like(x)
        affine[triton.cdiv(x.size(0), 16)](x, out, x.size(0), None, scale)
        return out

    for n, scale in ((33, 0.5), (101, 3.0), (7, -1.0)):
        x = randn(n)
        assert_close(kernel(x, scale), x * scale)
    assert kernel.variant_count == 1


def test_grids_have_three_dimensions(backend):
    @deuteron.kernel
    def kernel(out):
        number_programs[out.size(2), out.size(1), out.size(0)](out)

    outs = torch.zeros(2, 2, 3, 5, dtype=torch.int32, device=backend.device)
    kernel(outs[0])
    deuteron.from_triton(number_programs)[5, 3, 2](outs[1])
    assert_close(outs.cpu(), numbered(5, 3, 2).expand(2, -1, -1, -1))


def test_plain_launches_bind_as_python_does(randn):
    x, bias, out = randn(40), randn(40), randn(40)
    launch = deuteron.from_triton(affine)
    launch[(3,)](x, out, 40)
    assert_close(out, 2 * x)
    grid = lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)  # noqa: E731
    launch[grid](x, scale=-1.0, n=40, out=out, bias=bias, BLOCK=8, MODE="negated", num_stages=2)
    assert_close(out, x - bias)
    launch[(0,)](x, out, 40)
    assert_close(out, x - bias)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_numpy_arrays_are_pointers_too(backend):
    x, out = np.arange(20, dtype=np.float32), np.zeros(20, np.float32)
    deuteron.from_triton(affine)[(2,)](x, out, 20)
    assert (out == 2 * x).all()


def test_triton_runs_once_for_each_specialisation(randn, monkeypatch):
    @triton.jit
    def fill(out, n, value, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), value, tl.arange(0, BLOCK) < n)

    lowered = []
    lower = adapter.lower
    monkeypatch.setattr(adapter, "lower", lambda *args: lowered.append(args) or lower(*args))
    for n, block in ((3, 32), (16, 32), (1, 32), (30, 32), (5, 8)):
        out = randn(n + 1)
        deuteron.from_triton(fill)[(1,)](out, n, n / 2, block)
        assert out[:n].tolist() == [n / 2] * n and out[n] != n / 2
    assert len(lowered) == 2


@triton.jit
def store_number(out, number):
    tl.store(out, number + number)


@triton.jit
def store_typed(out, small: tl.int8, exact: tl.float64, wide: tl.int64):
    tl.store(out, small + exact + wide * wide)


def test_numbers_have_the_types_that_triton_gives_them(backend):
    def doubled(number, dtype=torch.int64):
        out = torch.zeros(1, dtype=dtype, device=backend.device)
        deuteron.from_triton(store_number)[(1,)](out, number)
        return out.item()

    assert doubled(2**30) == -(2**31)  # An i32 wraps.
    assert doubled(2**31) == 2**32
    assert doubled(2**63 + 2**62 + 1, torch.uint64) == 2**63 + 2
    assert doubled(0.1, torch.float64) == 2 * torch.tensor(0.1).item()
    out = torch.zeros(1, dtype=torch.float64, device=backend.device)
    deuteron.from_triton(store_typed)[(1,)](out, -3, 0.1, 2**20)
    assert out.item() == -3 + 0.1 + 2**40
    with pytest.raises(deuteron.Error, match="'small' has the type int8, which cannot hold 200"):
        deuteron.from_triton(store_typed)[(1,)](out, 200, 0.1, 1)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_run_time_numbers_of_host_code_are_typed_by_their_values(backend):
    @deuteron.kernel
    def kernel(out, n):
        for step in range(n):
            store_number[(1,)](out[step], step * 2**30)

    out = torch.zeros(3, dtype=torch.int64)
    kernel(out, 3)
    assert out.tolist() == [0, -(2**31), 2**32]


@triton.jit
def copy_words(x: tl.pointer_type(tl.int32), out: tl.pointer_type(tl.int8)):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_a_pointer_has_the_type_of_its_annotation(backend):
    x, out = torch.arange(21, dtype=torch.uint8)[4:], torch.zeros(1)
    deuteron.from_triton(copy_words)[(1,)](x, out)
    assert out.view(torch.int8).tolist() == [4, 8, 12, 16]


@triton.jit
def store_first(out, NUMBERS: tl.constexpr, factor):
    tl.store(out, NUMBERS[0] * factor)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_constexprs_may_be_wrapped_or_huge(backend):
    out, word = torch.zeros(1), torch.zeros(1, dtype=torch.uint64)
    deuteron.from_triton(store_first)[(1,)](out, tl.constexpr((3, "a")), tl.constexpr(0.5))
    deuteron.from_triton(store_first)[(1,)](word, (2**64 - 3,), tl.constexpr(1))
    assert (out.item(), word.item()) == (1.5, 2**64 - 3)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_one_element_may_have_any_stride(backend):
    out = np.zeros(8, np.float32)
    deuteron.from_triton(store_number)[(1,)](out[::-1][7:], 2)
    assert out[0] == 4


@triton.jit
def copy_corner(x, out, strides):
    i = tl.arange(0, 16)
    source = tl.make_tensor_descriptor(x, [16, 16], [strides[0], strides[1]], [16, 16])
    tl.store(out + i[:, None] * 16 + i[None, :], source.load([0, 0]))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_an_argument_of_1_is_a_constexpr_where_it_must_be(randn):
    x, out = randn(16, 32), randn(16, 16)
    deuteron.from_triton(copy_corner)[(1,)](x, out, x.stride())
    assert_close(out, x[:, :16])


@triton.jit
def halve(x, out):
    i = tl.arange(0, 4)
    v = tl.load(x + i)
    tl.store(out + i, tl.where(v > 100, v // 2, v))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_tensors_keep_their_sign(backend, dtype):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        halve[(1,)](x, out)
        return out

    top = torch.iinfo(dtype).max
    x = torch.tensor([top, top // 2 + 1, 7, 0], dtype=dtype, device=backend.device)
    out = torch.empty_like(x)
    deuteron.from_triton(halve)[(1,)](x, out)
    assert out.tolist() == kernel(x).tolist() == [top // 2, top // 4 + 1, 7, 0]


@triton.jit
def mark_far(x, start):
    place = x + start + tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(place, tl.load(place) + tl.program_id(0) + 1)


@triton.jit
def read_far(x, place):
    return tl.load(x + place)


def test_an_index_above_2_to_the_32(backend):
    far = 2**32 + 8
    if backend.device == "cuda":
        x = torch.zeros(far + 8, dtype=torch.uint8, device="cuda")
    else:  # Pages that nothing touches take no memory.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        x = torch.frombuffer(mmap.mmap(-1, far + 8, flags), dtype=torch.uint8)

    @deuteron.kernel
    def kernel(x, start):
        seen = x.new_empty(3, 2)
        mark_far[(2,)](x, start)
        for i in dl.grid(2):
            mark_far[i](x, start)
            place = start + 4 * i
            seen[0, i] = read_far(x, place)
            seen[1, i] = dl.triton_kernel(read_far, (x, place), seen[0, i])
            seen[2, i] = dl.inline_triton("tl.load({0} + {1})", (x, place), seen[0, i])
        return seen

    deuteron.from_triton(mark_far)[(2,)](x, far)
    assert kernel(x, far).tolist() == [[3, 6]] * 3
    assert x[far:].tolist() == [3] * 4 + [6] * 4 and not x[:32].any()


Pair = collections.namedtuple("Pair", ["tensor", "step"])
OFFSET = tl.constexpr(1.0)


@triton.jit
def twice(v):
    return 2 * v


@triton.jit
def configurable(pairs, out, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, ORDER: tl.constexpr):
    i = tl.arange(0, 4)
    first, second = pairs[ORDER[0]], pairs[ORDER[1]]
    v = tl.load(first.tensor + i * first.step) - tl.load(second.tensor + i * second.step)
    tl.store(out + i, ACTIVATION(v.to(DTYPE).to(tl.float32)) + OFFSET)


def test_tuples_functions_dtypes_and_globals_specialise(randn, monkeypatch):
    x, y, out = randn(4), randn(8), randn(4)
    launch = deuteron.from_triton(configurable)[(1,)]
    pairs = (Pair(x, 1), Pair(y, 2))
    launch(pairs, out, twice, tl.float16, (0, 1))
    assert_close(out, 2 * (x - y[::2]).half().float() + 1)
    launch(pairs, out, twice, tl.bfloat16, (0, 1))
    assert_close(out, 2 * (x - y[::2]).bfloat16().float() + 1)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(5.0))
    launch(pairs, out, twice, tl.bfloat16, (0, 1))
    assert_close(out, 2 * (x - y[::2]).bfloat16().float() + 5)
    launch(pairs, out, tl.sigmoid, tl.float32, (1, 0))
    assert_close(out, torch.sigmoid(y[::2] - x) + 5)


def tuned_increment(**options):
    configs = [triton.Config({"BLOCK": b}, num_warps=w) for b in (3, 8, 32) for w in (1, 2)]

    @triton.autotune(configs, key=["n"], **options)
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def increment(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = None if EVEN else i < n
        tl.store(x + i, tl.load(x + i, mask) + 1, mask)

    return increment


def blocks_of(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def test_tuning_skips_what_fails_and_updates_once(randn):
    increment = tuned_increment()
    for n in (64, 50, 64):
        x = randn(n)
        expected = x + 1
        deuteron.from_triton(increment)[blocks_of](x, n)
        assert_close(x, expected)
        assert increment.best_config.kwargs["BLOCK"] in (8, 32)


def test_tuning_prunes_and_runs_hooks(randn):
    def prune(configs, named, **kwargs):
        return [triton.Config({"BLOCK": 16}, pre_hook=lambda args: args["x"].zero_())]

    x = randn(20)
    increment = tuned_increment(prune_configs_by={"early_config_prune": prune})
    deuteron.from_triton(increment)[blocks_of](x, 20)
    assert x.tolist() == [1] * 20


@triton.jit
def add_through(table, x, total, STEP: tl.constexpr):
    tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)
    tl.atomic_add(total, 1.0)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_tuning_resets_and_restores(backend):
    def run(**options):
        configs = [triton.Config({"STEP": step}) for step in (1, 2)]
        x, total = torch.zeros(1), torch.full([1], 7.0)
        tuned = triton.autotune(configs, [], restore_value=["x"], **options)(add_through)
        deuteron.from_triton(tuned)[(1,)](torch.tensor([x.data_ptr()]), x, total)
        return x.item(), total.item()

    assert run(reset_to_zero=["total"]) == (1, 1)
    assert run(pre_hook=lambda args, reset_only=False: args["total"].fill_(2)) == (1, 3)


def test_host_code_takes_the_first_config_and_the_heuristics(randn):
    increment = tuned_increment()
    del increment.configs[:2]

    @deuteron.kernel
    def kernel(x):
        increment[blocks_of](x, x.size(0))

    for n in (16, 21):
        x = randn(n)
        expected = x + 1
        kernel(x)
        assert_close(x, expected)


@triton.jit
def shift_rows(source, target):
    row = 4 * tl.program_id(0)
    target.store([row, 0], source.load([row - 1, 0]))


def test_descriptors_pad_and_clip(randn):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        source = TensorDescriptor.from_tensor(x, [4, 16])
        shift_rows[(2,)](source, TensorDescriptor(out, out.shape, out.stride(), [4, 16]))
        return out

    x, out = randn(6, 12), randn(8, 12)
    assert_close(kernel(x), torch.cat([x[:1] * 0, x[:5]]))
    expected = torch.cat([x[:1] * torch.nan, x[:5], out[6:]])
    source = TensorDescriptor.from_tensor(x, [4, 16], padding="nan")
    deuteron.from_triton(shift_rows)[(2,)](source, TensorDescriptor.from_tensor(out[:6], [4, 16]))
    assert_close(out, expected, equal_nan=True)


def test_a_plain_launch_is_hidden_from_autograd(randn):
    x = randn(16).requires_grad_()
    y = x.exp()
    deuteron.from_triton(affine)[(1,)](y, y, 16, scale=1.0)
    y.sum().backward()
    assert_close(x.grad, x.exp())
