"""Calling a kernel: arguments, results, and what selects compiled code."""

import copy
import gc
import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)

GAIN = 2.0
BIAS = torch.zeros(9)


@deuteron.kernel
def axpy(x, y, alpha=1.0, *, beta=1):
    """Gives alpha * x + beta * y."""
    out = torch.empty_like(x)
    for t in dl.tile(x.size()):
        out[t] = alpha * x[t] + beta * y[t]
    return out


def compilation(kernel, *args):
    """Tells specializations apart: no two take the very same time to compile."""
    return kernel.bind(args).compile()


def test_layouts_and_alignments_each_get_right_code(backend):
    pool = torch.randn(48, 48, device=backend.device)
    y = torch.randn(16, 24, device=backend.device)
    for x in (pool[:16, :24], pool[:16, 1:25], pool[:24, :16].t(), pool[:16, 4:28]):
        out = axpy(x, y, 2.0)
        assert_close(out, 2 * x + y)
        assert out.stride() == torch.empty_like(x).stride()


def test_empty_and_zero_dimensional_tensors(backend):
    @deuteron.kernel
    def twice(x):
        out = torch.empty_like(x)
        for _ in dl.grid(1):
            dl.store(out, [], dl.load(x, []) * 2)
        return out

    assert twice(torch.tensor(4.0, device=backend.device)).item() == 8
    nothing = torch.empty(0, 3, device=backend.device)
    assert axpy(nothing, nothing).shape == (0, 3)


@interpreted
def test_arguments_bind_as_in_python(backend):
    x, y = torch.randn(2, 9)
    assert_close(axpy(x, y), x + y)
    assert_close(axpy(y=y, x=x, beta=3), x + 3 * y)
    assert_close(axpy(x, y, beta=-1, alpha=0.5), 0.5 * x - y)


@interpreted
def test_scalar_values_share_code_but_their_types_do_not(backend):
    x, y = torch.randn(9), torch.randn(9)
    assert compilation(axpy, x, y, 2.0) == compilation(axpy, x.clone(), y.clone(), -7.5)
    assert compilation(axpy, x, y, 2.0) != compilation(axpy, x, y, 2)
    for alpha in (2.0, -7.5, 3, True, np.int64(5), np.float64(0.25)):
        assert_close(axpy(x, y, alpha), float(alpha) * x + y)


@interpreted
def test_constexprs_are_compiled_in(backend):
    @deuteron.kernel
    def repeat(x, by_annotation: dl.constexpr, by_string: "dl.constexpr", by_wrapper):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            value = x[t]
            for _ in dl.static_range(by_annotation + by_string + by_wrapper):
                value = value + 1
            out[t] = value
        return out

    x = torch.zeros(5)
    for a, b, c in [(1, 0, 0), (1, 2, 0), (1, 2, 4), (0, 2, 4), (1, 0, 0)]:
        assert_close(repeat(x, a, b, dl.constexpr(c)), x + a + b + c)


@interpreted
def test_specialize_guards_a_scalar(backend):
    @deuteron.kernel
    def ramp(x, n):
        n = dl.specialize(n)
        out = x.new_empty([x.size(0), n])
        for t in dl.tile(x.size(0)):
            out[t, :] = x[t][:, None] + dl.arange(n)[None, :]
        return out

    x = torch.randn(5)
    for n in (3, 6, 3):
        assert_close(ramp(x, n), x[:, None] + torch.arange(n))


@interpreted
def test_strings_dtypes_and_none_select_branches(backend):
    @deuteron.kernel
    def convert(x, mode, dtype, bias):
        out = torch.empty_like(x, dtype=dtype)
        for t in dl.tile(x.size(0)):
            value = x[t]
            if mode == "a rather long name: negate":
                value = -value
            if bias is not None:
                value = value + bias[t]
            out[t] = value
        return out

    x = torch.randn(7)
    assert_close(convert(x, "a rather long name: negate", torch.float32, None), -x)
    assert_close(convert(x, "a rather long name: retain", torch.float32, None), x)
    assert_close(convert(x, "", torch.float64, None), x.double())
    assert_close(convert(x, "", torch.float64, x), 2 * x.double())


@interpreted
def test_containers_are_read_on_every_call(backend):
    @dataclass
    class Layer:
        weight: torch.Tensor
        shift: float

    pair = namedtuple("pair", "left right")

    @deuteron.kernel
    def combine(items, named, table, layer):
        out = torch.empty_like(items[0])
        for t in dl.tile(out.size(0)):
            out[t] = items[1][t] + named.right[t] * table["scale"] + layer.weight[t] + layer.shift
        return out

    for scale in (2.0, 5.0):
        a, b, c, d = torch.randn(4, 6)
        got = combine([a, b], pair(a, c), {"scale": scale}, Layer(d, -scale))
        assert_close(got, b + c * scale + d - scale)


@interpreted
def test_globals_and_closures_are_read_on_every_call(backend, monkeypatch):
    @deuteron.kernel
    def affine(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = activation(x[t]) * GAIN + BIAS[t]
        return out

    x = torch.randn(9)
    for activation, gain in [(torch.exp, 2.0), (torch.tanh, 2.0), (torch.tanh, -1), (abs, 0.5)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        monkeypatch.setitem(globals(), "BIAS", torch.randn(9))
        assert_close(affine(x), activation(x) * gain + BIAS)


@interpreted
def test_a_float_that_keeps_changing_stops_recompiling(backend, monkeypatch, capsys):
    @deuteron.kernel(print_output_code=True)
    def scale(x):
        for t in dl.tile(x.size(0)):
            x[t] = GAIN

    x = torch.zeros(3)
    for step in range(30):
        monkeypatch.setitem(globals(), "GAIN", step / 2)
        scale(x)
        assert x.tolist() == [step / 2] * 3
        assert bool(capsys.readouterr().err) == (step < 4)


@interpreted
def test_an_int_that_keeps_changing_stops_recompiling(backend):
    @deuteron.kernel
    def shift(x):
        for t in dl.tile(x.size(0)):
            x[t] = x[t] + step
        return x

    for step in [*range(20), 2**40]:
        assert shift(torch.zeros(3, dtype=torch.int64)).tolist() == [step] * 3
    assert shift.variant_count <= 5


@interpreted
def test_a_changing_int_stays_constant_where_it_must(backend):
    @deuteron.kernel
    def repeat(x):
        for t in dl.tile(x.size(0)):
            for _ in dl.static_range(count):
                x[t] = x[t] + dl.full([t, count], 1.0).sum(1)
        return x

    for count in range(1, 8):
        assert repeat(torch.zeros(3)).tolist() == [count * count] * 3


@interpreted
def test_a_changing_float_stays_constant_where_it_must(backend, monkeypatch):
    @deuteron.kernel
    def scale(x):
        for t in dl.tile(x.size(0)):
            x[t] = GAIN if GAIN >= 0 else x.no_such_attribute

    x = torch.zeros(3)
    for step in range(9):
        monkeypatch.setitem(globals(), "GAIN", step / 2)
        scale(x)
        assert x.tolist() == [step / 2] * 3


@interpreted
def test_a_global_may_shadow_a_builtin_later(backend, monkeypatch):
    @deuteron.kernel
    def magnitude(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = abs(x[t])
        return out

    x = torch.randn(9)
    assert_close(magnitude(x), x.abs())
    monkeypatch.setitem(globals(), "abs", torch.exp)
    assert_close(magnitude(x), x.exp())


@interpreted
def test_function_arguments_bring_what_they_capture(backend):
    @deuteron.kernel
    def apply(x, function):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = function(x[t], t)
        return out

    def shifted(bias, scale):
        return lambda value, t, offset=1: (value * scale + bias[t]) + offset

    x = torch.randn(9)
    first, second = (lambda v, t: v + 1), (lambda v, t: (v - 1) * (2))
    assert_close(apply(x, first), x + 1)
    assert_close(apply(x, second), (x - 1) * 2)
    for scale in (2.0, 3.0):
        bias = torch.randn(9)
        assert_close(apply(x, shifted(bias, scale)), x * scale + bias + 1)
    assert compilation(apply, x, shifted(bias, 4.0)) == compilation(apply, x, shifted(bias, 5.0))


def test_arguments_may_overlap(backend):
    @deuteron.kernel
    def write_then_read(source, target):
        out = torch.empty_like(source)
        for t in dl.tile(source.size(0)):
            before = source[t]
            target[t] = before + 100
            out[t] = source[t] * 2
        return out

    start = torch.randn(77, device=backend.device)
    assert_close(write_then_read(start, torch.empty_like(start)), start * 2)
    both = start.clone()
    assert_close(write_then_read(both, both.view(77)), (start + 100) * 2)


@interpreted
def test_a_global_may_overlap_two_arguments(backend):
    pool = torch.zeros(8)

    @deuteron.kernel
    def read_through_pool(low, high):
        out = torch.empty_like(pool)
        for _ in dl.grid(1):
            before = pool[:]
            high[:] = low[:] + 1
            out[:] = pool[:] - before
        return out

    assert read_through_pool(pool[:4], pool[4:]).tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


@interpreted
def test_results_keep_their_structure_and_identity(backend):
    @deuteron.kernel
    def many(x, n):
        out = torch.empty_like(x)
        for t in dl.tile(x.size()):
            out[t] = x[t] + 1
        return out, [x, out, None], {"flat": out.view(-1), "column": x[:, 1]}, n + 1, n / 2, n > 0

    x = torch.randn(5, 4)[1:]
    out, (same_x, same_out, nothing), views, *scalars = many(x, 3)
    assert same_x is x and same_out is out and nothing is None
    assert [(type(it), it) for it in scalars] == [(int, 4), (float, 1.5), (bool, True)]
    assert_close(views, {"flat": (x + 1).flatten(), "column": x[:, 1]})
    assert views["flat"].data_ptr() == out.data_ptr()
    assert out.resize_(100).numel() == 100


def test_host_loops_launch_in_order_through_shared_scratch(backend):
    @deuteron.kernel
    def power_of_shift(x, rounds):
        out = torch.zeros_like(x)
        for i in range(rounds):
            scratch = torch.empty_like(x)
            for t in dl.tile(x.size(0)):
                scratch[t] = out[t] * 2 + x[t] + i
            for t in dl.tile(x.size(0)):
                out[t] = scratch[x.size(0) - 1 - t.index]
        return out

    x = torch.randn(37, device=backend.device)
    want = torch.zeros_like(x)
    assert_close(power_of_shift(x, 0), want)
    for i in range(3):
        want = (want * 2 + x + i).flip(0)
    assert_close(power_of_shift(x, 3), want)


@pytest.mark.parametrize("config", [None, deuteron.Config(block_sizes=[32])])
def test_the_host_and_all_launches_see_one_registered_block_size(backend, config):
    @deuteron.kernel(config=config)
    def centre_blocks(x):
        block = dl.register_block_size(x.size(0))
        sums = x.new_empty([deuteron.cdiv(x.size(0), block)])
        for t in dl.tile(x.size(0), block_size=block):
            sums[t.id] = x[t].sum(0)
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=block):
            out[t] = x[t] - sums[t.id]
        return out, block

    x = torch.randint(-9, 9, [300], device=backend.device).float()
    out, block = centre_blocks(x)
    assert config is None or block == 32
    assert_close(out, torch.cat([part - part.sum() for part in x.split(block)]))


@pytest.mark.parametrize("config", [None, deuteron.Config(launches=[{"block_sizes": [64]}])])
def test_a_registered_block_size_keeps_its_limit_in_a_longer_loop(backend, config, randn):
    @deuteron.kernel(config=config)
    def doubled(x):
        block = dl.register_block_size(3)
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=block):
            out[t] = 2 * x[t]
        return out, block

    x = randn(300)
    out, block = doubled(x)
    assert block <= 4
    assert_close(out, 2 * x)


@interpreted
def test_host_code_that_needs_python_is_called_back(backend):
    @deuteron.kernel
    def scaled_total(x, scale):
        factor = scale.item()
        doubled = torch.cumsum(x, 0)
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = doubled[t] * factor
        return out.sum()

    x = torch.randn(11)
    with pytest.warns(deuteron.KernelWarning):
        assert_close(scaled_total(x, torch.tensor(2.0)), x.cumsum(0).sum() * 2)
    assert_close(scaled_total(x, torch.tensor(3.0)), x.cumsum(0).sum() * 3)


@interpreted
def test_other_arrays_come_through_dlpack(backend):
    @deuteron.kernel
    def increment(x):
        for t in dl.tile(x.size()):
            x[t] = x[t] + 1
        return x, x[1]

    array = np.zeros((3, 8), dtype=np.int16)
    view = array[:, ::2]
    same, row = increment(view)
    assert same is view and row.tolist() == [1] * 4
    assert array.tolist() == [[1, 0] * 4] * 3

    array.flags.writeable = False
    assert_close(axpy(array, array, 1), torch.tensor(array * 2))
    with pytest.raises(deuteron.Error, match="writes to x, which is read-only"):
        increment(array)
    with pytest.raises(deuteron.Error, match="x has a negative stride"):
        axpy(array[::-1], array)


@interpreted
def test_a_device_argument_stands_in_for_tensors(backend):
    @deuteron.kernel
    def count(n, device):
        out = torch.empty([n], dtype=torch.int64, device=device)
        for t in dl.tile(n):
            out[t] = t.index
        return out

    for n in (5, 12):
        assert count(n, torch.device("cpu")).tolist() == list(range(n))
    with pytest.raises(deuteron.Error, match="no argument says which device"):
        count(5, None)


def test_environment_switches_act_on_each_call(monkeypatch):
    @deuteron.kernel
    def shifted(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t.index + 1]
        return out

    x = torch.arange(9.0)[:8]
    for _ in range(2):
        monkeypatch.setenv("DEUTERON_INTERPRET", "0")
        assert_close(shifted(x), x + 1)
        monkeypatch.setenv("DEUTERON_INTERPRET", "1")
        with pytest.raises(deuteron.Error, match="out-of-bounds"):
            shifted(x)


def test_many_threads_call_one_cold_kernel(backend):
    kernel = deuteron.kernel(axpy.fn)
    barrier = threading.Barrier(6)

    def work(index):
        x = torch.full([100 + index % 2], float(index), device=backend.device)
        barrier.wait()
        return all(torch.equal(kernel(x, x, float(i)), x * (i + 1)) for i in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


@pytest.mark.filterwarnings("ignore:.*on every call")
def test_a_call_within_a_call_leaves_it_its_tensors_and_sizes(backend):
    def doubled(x):
        wide = x.repeat(3)
        return axpy(wide, wide, 1.0)[: len(x)].clone()

    class Opaque:
        __call__ = staticmethod(doubled)

    inner = Opaque()

    @deuteron.kernel
    def outer(x):
        out = torch.empty_like(x)
        y = inner(x) if x.sum().item() > 0 else x
        for t in dl.tile(x.size(0)):
            out[t] = x[t] + y[t]
        return out

    for size in (5, 9, 5, 5):
        x = torch.arange(float(size), device=backend.device)
        assert torch.equal(outer(x), 3 * x)


@interpreted
def test_a_kernel_keeps_no_argument_and_is_itself_collected(backend):
    kernel = deuteron.kernel(lambda x: x)
    kernel.fn.cycle = kernel
    x = torch.randn(9)
    out = axpy(x, x)
    references = [weakref.ref(it) for it in (kernel, x, out)]
    del kernel, x, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_kernel_looks_like_its_function():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Gives alpha * x + beta * y.")
    assert axpy.__wrapped__ is axpy.fn
    assert copy.deepcopy(axpy) is axpy


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.gpu
def test_launches_join_the_current_stream_and_its_graph(backend):
    x, y = torch.randn(2, 4096, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = deuteron.kernel(axpy.fn)(x, y)
    x.mul_(3)
    graph.replay()
    assert_close(out, x + y)


@deuteron.kernel
def ask(x, question, subject):
    for t in dl.tile(x.size(0)):
        x[t] = question(subject)
    return x


@interpreted
def test_numpy_scalars_are_numbers(backend):
    for number in (np.float32(2.5), np.float16(0), np.int8(-3), np.True_, np.False_):
        assert ask(torch.zeros(1), lambda v: v if v else 7.0, number).item() == (number or 7)


@interpreted
def test_an_object_is_never_tested_behind_its_own_operators(backend):
    @dataclass
    class Options:
        gain: float = 1.0

    class Plain:
        pass

    x, usual = torch.zeros(1), Options()
    is_true, is_usual = (lambda v: bool(v)), (lambda v: v == usual)
    assert ask(x, is_true, Plain()).item() == ask(x, is_usual, usual).item() == 1
    with pytest.raises(deuteron.Error, match="its own truth value"):
        ask(x, is_true, bytearray())
    with pytest.raises(deuteron.Error, match="its own =="):
        ask(x, is_usual, Options())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"])
def test_tensors_of_small_floats_come_and_go(backend, name):
    @deuteron.kernel
    def copied(x):
        out = torch.empty(x.size(0), dtype=x.dtype, device=x.device)
        for t in dl.tile(x.size(0)):
            out[t] = x[t]
        return out, out[2:].view(torch.uint8), x.dtype

    bits = torch.arange(100, dtype=torch.uint8, device=backend.device)
    out, out_bits, dtype = copied(bits.view(getattr(torch, name)))
    assert out.dtype == dtype == getattr(torch, name)
    assert torch.equal(out.view(torch.uint8), bits) and torch.equal(out_bits, bits[2:])
    assert out_bits.data_ptr() == out.data_ptr() + 2


@interpreted
def test_the_default_dtype_is_read_on_every_call(backend):
    @deuteron.kernel
    def ones(x):
        out = torch.empty(x.size(0))
        for t in dl.tile(x.size(0)):
            out[t] = 1
        return out

    assert ones(BIAS).dtype == torch.float32
    try:
        torch.set_default_dtype(torch.float64)
        assert ones(BIAS).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@interpreted
def test_dicts_with_other_keys_than_text(backend):
    x = torch.zeros(1)
    assert ask(x, lambda table: table[2], {1: 5.0, 2: 6.0}).item() == 6
    assert ask(x, lambda table: table[2], {2: 7.0, 1: 8.0}).item() == 7
    assert ask(x, lambda table: table[torch.float32, 1], {(torch.float32, 1): 9.0}).item() == 9


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.gpu
def test_the_interpreter_takes_tensors_on_a_gpu(backend, monkeypatch):
    @deuteron.kernel
    def relay(first, second, reach):
        out = torch.zeros_like(second)
        for t in dl.tile(first.size(0)):
            first[t] = first[t] + 1
        dl.barrier()
        for t in dl.tile(second.size(0)):
            out[t] += second[t.index + reach]
        return out, out.sum().item()

    monkeypatch.setenv("DEUTERON_INTERPRET", "1")
    with torch.cuda.stream(torch.cuda.Stream()):
        pool = torch.arange(20.0, device="cuda")
        out, total = relay(pool[:12:2], pool[3:9], 0)
    assert out.is_cuda and out.tolist() == [3, 5, 5, 7, 7, 9] and total == 36
    assert pool.tolist() == [i + (i < 12 and i % 2 == 0) for i in range(20)]
    with pytest.raises(deuteron.Error, match="out-of-bounds"):
        relay(pool[:12:2], pool[3:9], 1)
