"""The search, on the back ends that can be timed."""

import dataclasses
import math
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import Config, _core, ops
from deuteron.autotuner import BooleanFragment, EnumFragment, IntegerFragment, PowerOfTwoFragment

TIMED = ["cpu"] + ["cuda"] * (os.environ.get("DEUTERON_TEST_DEVICE") == "cuda")
pytestmark = pytest.mark.parametrize("backend", TIMED, indirect=True)

SLOW, FAST = {"rounds": 20000}, {"rounds": 1}
# A busy machine must not cut a search short.
PATIENT = {"autotune_effort": "quick", "autotune_budget_seconds": 600}


def wasteful(total, x):
    """Adds to `total`. Only its speed depends on `rounds`, and the default is the slow one."""
    rounds = dl.register_tunable("rounds", EnumFragment((20000, 1)))
    for t in dl.tile(x.size(0), block_size=64):
        waste = x[t]
        for _ in range(rounds):
            waste = torch.sqrt(waste * waste + 1.0)
        total[t] = total[t] + torch.where(waste > 0, x[t], 0.0)
    return total


def rounds_of(kernel, args):
    return kernel.bind(args)._config_in_use()["rounds"]


@pytest.fixture
def args(randn):
    return randn(200), randn(200)


def test_a_tuned_first_call_updates_its_arguments_once(backend, args, capsys):
    total, x = args
    wanted = total + x
    kernel = deuteron.kernel(wasteful, **PATIENT)
    assert kernel(total, x) is total and torch.equal(total, wanted) and total._version == 1
    assert rounds_of(kernel, args) == 1 and kernel.variant_count == 1
    assert "tuned wasteful in" in capsys.readouterr().err
    kernel(total, x)
    assert torch.equal(total, wanted + x) and not capsys.readouterr().err


def test_a_result_serves_later_kernels_until_more_is_asked(backend, args, capsys):
    assert rounds_of(deuteron.kernel(wasteful), args) == 20000
    deuteron.kernel(wasteful, **PATIENT)(*args)
    capsys.readouterr()
    for settings in ({}, PATIENT):
        kernel = deuteron.kernel(wasteful, **settings)
        kernel(*args)
        assert rounds_of(kernel, args) == 1 and not capsys.readouterr().err
    assert rounds_of(deuteron.kernel(wasteful, autotune_effort="none"), args) == 20000
    assert rounds_of(deuteron.kernel(wasteful, config={"num_warps": 4}), args) == 20000
    assert rounds_of(deuteron.kernel(wasteful), [it[:100] for it in args]) == 20000
    for settings in ({"autotune_effort": "full"}, {**PATIENT, "force_autotune": True}):
        deuteron.kernel(wasteful, **settings)(*args)
        assert "tuned wasteful" in capsys.readouterr().err
    ((name, _, tuned_us, untuned_us, config),) = _core.stored_tunings()
    assert (name, config["rounds"]) == ("wasteful", 1) and tuned_us < untuned_us


def test_a_result_does_not_outlive_its_fragment_or_its_check(backend, args):
    def offering(*choices):
        def wasteful(x):
            rounds = dl.register_tunable("rounds", EnumFragment(choices))
            for t in dl.tile(x.size(0), block_size=64):
                for _ in range(rounds):
                    x[t] = torch.sqrt(x[t].abs())

        return wasteful

    loose = {"autotune_accuracy_check": False}
    deuteron.kernel(offering(20000, 1), **loose, **PATIENT)(args[0])
    assert rounds_of(deuteron.kernel(offering(20000, 1), **loose), args[:1]) == 1
    assert rounds_of(deuteron.kernel(offering(20000, 2), **loose), args[:1]) == 20000
    assert rounds_of(deuteron.kernel(offering(20000, 1)), args[:1]) == 20000


def test_a_call_tunes_only_when_asked(backend, args, monkeypatch):
    unasked = deuteron.Settings(**deuteron.Settings().to_dict())
    assert unasked.autotune_effort == "full"
    deuteron.kernel(wasteful, settings=unasked)(*args)
    deuteron.kernel(wasteful, config=SLOW, **PATIENT)(*args)
    monkeypatch.setenv("DEUTERON_DISALLOW_AUTOTUNING", "1")
    deuteron.kernel(wasteful, **PATIENT)(*args)
    assert not _core.stored_tunings()


def test_configs_picks_its_fastest_entry(backend, args, capsys):
    configs = [{"block_sizes": [2, 2]}, SLOW, FAST, {"rounds": 10000}]
    wanted = args[0] + args[1]
    kernel = deuteron.kernel(wasteful, configs=configs)
    assert torch.equal(kernel(*args), wanted) and rounds_of(kernel, args) == 1
    assert "3 timed, 1 skipped" in capsys.readouterr().err
    assert rounds_of(deuteron.kernel(wasteful, configs=configs), args) == 1
    assert rounds_of(deuteron.kernel(wasteful, configs=configs[:2]), args) == 20000


def test_autotune_touches_nothing_and_pins_what_it_gives(backend, args):
    before = args[0].clone()
    kernel = deuteron.kernel(wasteful, config=SLOW, **PATIENT)
    assert kernel.autotune(args, force=False)["rounds"] == 20000
    assert kernel.autotune(args)["rounds"] == rounds_of(kernel, args) == 1
    assert torch.equal(args[0], before) and args[0]._version == 0
    fixed = deuteron.kernel(wasteful, autotune_config_overrides=SLOW, **PATIENT)
    assert fixed.autotune(args)["rounds"] == 20000


def test_candidates_that_go_wrong_are_skipped(backend, randn):
    @deuteron.kernel
    def treacherous(x, flag):
        kind = dl.register_tunable("kind", IntegerFragment(0, 5))
        assert kind != 1, "refused"
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=64):
            if kind == 2:
                x[t.index.long() * 2**33] = 0.0
            while kind == 3 and dl.atomic_add(flag, [0], 0) == 0:
                pass
            out[t] = x[t] * (1.1 if kind == 4 else 1.0)
        return out

    treacherous.settings.index_dtype = torch.int64
    x = randn(200) * 1e-4  # So small that only the error as a whole shows.
    before, flag = x.clone(), torch.zeros(1, dtype=torch.int32, device=x.device)
    tuning = treacherous.bind((x, flag)).tune("quick", 600)
    failures = {it.config.get("kind", 0): it.failure for it in tuning.measurements}
    assert failures[0] == failures[5] == "" and 1 not in failures
    assert "process ended" in failures[2] or "ILLEGAL_ADDRESS" in failures[2]
    assert "stopped after" in failures[3] and "off as a whole" in failures[4]
    assert tuning.config.get("kind", 0) in (0, 5)
    assert torch.equal(x, before) and torch.equal(treacherous(x, flag), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8])
def test_one_wrong_element_is_found(backend, dtype):
    @deuteron.kernel
    def last_is_off(x):
        is_off = dl.register_tunable("is_off", BooleanFragment())
        for t in dl.tile(x.size(0), block_size=512):
            x[t] = torch.where((t.index == x.size(0) - 1) & is_off, 3, x[t])

    x = torch.ones(70001, dtype=dtype, device=backend.device)
    tuning = last_is_off.bind((x,)).tune("quick", 600)
    (failure,) = {it.failure for it in tuning.measurements if it.config.get("is_off")}
    assert "1 of 70001 values are off" in failure and not tuning.config.get("is_off")


def test_a_baseline_function_has_the_last_word(backend, randn):
    def scaled(x, *, offset=1.0):
        gain = dl.register_tunable("gain", PowerOfTwoFragment(1, 4))
        for t in dl.tile(x.size(0), block_size=64):
            x[t] = x[t] * gain + offset

    def baseline(x, *, offset):
        x.mul_(2).add_(offset)

    x = randn(100)
    wanted = 2 * x + 1
    deuteron.kernel(scaled, autotune_baseline_fn=baseline, **PATIENT)(x)
    torch.testing.assert_close(x, wanted)
    kernel = deuteron.kernel(scaled, autotune_baseline_fn=lambda x, offset: None)
    with pytest.raises(deuteron.Error, match="differs from the baseline function's"):
        kernel.bind((x,)).tune("quick", 600)


def test_a_baseline_sees_small_values_in_a_dataclass_and_spares_captured_ones(backend, randn):
    @dataclasses.dataclass
    class Box:
        out: torch.Tensor

    x, total = randn(100) * 1e-4, torch.zeros(100, device=backend.device)

    def scaled(x, module):
        gain = dl.register_tunable("gain", PowerOfTwoFragment(1, 2))
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=64):
            total[t] = total[t] + 1
            out[t] = x[t] * gain * module.pi
        return Box(out)

    def baseline(x, module):
        total.add_(1)
        return Box(x * 2 * module.pi)

    box = deuteron.kernel(scaled, autotune_baseline_fn=baseline, **PATIENT)(x, math)
    assert torch.allclose(box.out, x * 2 * math.pi) and total.eq(1).all()


def test_host_code_that_needs_python_or_data(backend, randn):
    @deuteron.kernel(ignore_warnings="TensorOperationInWrapper", **PATIENT)
    def through_python(x):
        dl.register_tunable("unused", BooleanFragment())
        for t in dl.tile(x.size(0), block_size=16):
            x[t, :] = x[t, :] + 1
        inverse = torch.linalg.inv(x)
        x.renorm_(2, 0, 1.0)
        gain = 2 if inverse[0, 0].item() > 0 else 3
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=16):
            out[t, :] = inverse[t, :] * gain + x[t, :]
        return out

    x = randn(8, 8) + 9 * torch.eye(8, device=backend.device)
    changed = (x + 1).renorm(2, 0, 1.0)
    wanted = torch.linalg.inv(x + 1) * 2 + changed
    tuning = through_python.bind((x,)).tune("quick", 600)
    assert len(tuning.measurements) > 1 and not any(it.failure for it in tuning.measurements)
    torch.testing.assert_close(through_python(x), wanted)
    torch.testing.assert_close(x, changed)


def test_a_kernel_that_cannot_be_tuned_still_runs(backend, args, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    wanted = args[0] + args[1]
    with pytest.warns(deuteron.KernelWarning, match="cannot start a worker.*runs untuned"):
        assert torch.equal(deuteron.kernel(wasteful, **PATIENT)(*args), wanted)
    assert not _core.stored_tunings()


def test_schedules_are_tuned_and_their_config_repeats_them(backend, randn):
    x = randn(64, 300)
    kernel = deuteron.kernel(ops.softmax.fn)
    tuning = kernel.bind((x,)).tune("quick", 600)
    assert tuning.latency_us <= tuning.untuned_us and not any(
        it.failure for it in tuning.measurements
    )
    configs = [Config.from_json(it.config.to_json()) for it in tuning.measurements]
    assert len({kernel.bind((x,)).to_code(config) for config in configs}) == len(configs) > 2
    torch.testing.assert_close(kernel.bind((x,)).compile_config(configs[-1])(x), x.softmax(1))


def test_a_block_size_that_sizes_a_tensor_is_tuned(backend, randn):
    @deuteron.kernel
    def total(x):
        block = dl.register_block_size(64, x.size(0))
        parts = x.new_empty([dl.cdiv(x.size(0), block)])
        for t in dl.tile(x.size(0), block_size=block):
            parts[t.id] = x[t].sum(0)
        return parts.sum()

    tuning = total.bind((randn(256),)).tune("quick", 600)
    assert len(tuning.measurements) > 1 and not any(it.failure for it in tuning.measurements)


def test_a_backward_is_tuned_and_stored(backend, randn, capsys):
    def cube(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * x[t] * x[t]
        return out

    x = randn(8).requires_grad_()
    for is_first in (True, False):
        (gradient,) = torch.autograd.grad(deuteron.kernel(cube, **PATIENT)(x).sum(), x)
        torch.testing.assert_close(gradient, 3 * x * x)
        assert ("tuned the backward of cube" in capsys.readouterr().err) == is_first
    assert sorted(it[0] for it in _core.stored_tunings()) == ["cube", "cube_backward"]


def test_a_budget_ends_the_search(backend, randn):
    args = randn(256, 256), randn(256, 256)
    tuning = deuteron.kernel(ops.gemm.fn).bind(args).tune("full", 0)
    assert len(tuning.measurements) == 1 and tuning.config == Config()


def test_an_interrupt_ends_it_and_its_workers(backend, randn):
    @deuteron.kernel(**PATIENT)
    def endless(flag):
        for _ in dl.grid(1):
            while dl.atomic_add(flag, [0], 0) == 0:
                pass

    def workers():
        with open(f"/proc/self/task/{threading.main_thread().native_id}/children") as file:
            return set(file.read().split())

    flag = torch.zeros(1, dtype=torch.int32, device=backend.device)
    before, start = workers(), time.monotonic()
    # Not SIGINT, which a process in the background ignores.
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            endless(flag)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert time.monotonic() - start < 30 and workers() <= before


def test_threads_go_on_while_one_tunes(backend, randn):
    kernel, x = deuteron.kernel(wasteful, **PATIENT), randn(200)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: kernel(torch.zeros_like(x), x), range(8)))
    assert all(torch.equal(it, x) for it in results) and rounds_of(kernel, (x.clone(), x)) == 1


def test_a_terminal_gets_a_progress_bar(backend, args, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    deuteron.kernel(wasteful, **PATIENT).autotune(args)
    assert "\r\x1b[Ktuning wasteful [" in capsys.readouterr().err
    deuteron.kernel(wasteful, autotune_progress_bar=False, **PATIENT).autotune(args)
    assert not capsys.readouterr().err


def test_numpy_arrays_that_overlap(backend):
    memory = np.arange(300, dtype=np.float32)
    with warnings.catch_warnings(action="error"):
        deuteron.kernel(wasteful, **PATIENT)(memory[1::2], memory[::2])
    assert np.array_equal(memory[1::2], np.arange(150) * 4 + 1)


@pytest.mark.cuda_only
def test_a_graph_capture_puts_tuning_off(backend, args):
    kernel, graph = deuteron.kernel(wasteful, **PATIENT), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(*args)
    assert rounds_of(kernel, args) == 20000
    kernel(*args)
    assert rounds_of(kernel, args) == 1
