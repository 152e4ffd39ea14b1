"""Inductor's autotuning in turns. Threads stand in for the processes: they lock alike."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker

from deuteron.bench import turns
from deuteron.bench.implementations import torch_compile


def test_no_two_benchmarks_overlap():
    running = []

    def benchmark(call, *, rep):
        running.append(call)
        time.sleep(0.01)
        together = len(running)
        running.pop()
        return together, rep

    timed = turns.in_turn(benchmark)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda rep: timed(int, rep=rep), range(12)))
    assert found == [(1, rep) for rep in range(12)]


def test_a_hang_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_TURN_S", 0.05)
    hangs, released = threading.Event(), threading.Event()

    def hang(call):
        hangs.set()
        return released.wait(20)

    with ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(turns.in_turn(hang), int)
        hangs.wait()
        turns.in_turn(lambda call: released.set())(int)
        assert hanging.result()


def test_a_benchmark_that_fails_ends_its_turn():
    with pytest.raises(ZeroDivisionError):
        turns.in_turn(lambda call: 1 / 0)(int)
    start = time.monotonic()
    turns.in_turn(lambda call: 0)(int)
    assert time.monotonic() - start < turns.LONGEST_TURN_S / 2


def test_the_compiled_rival_times_its_configs_in_turns(monkeypatch):
    events = []
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda call, **_: events.append("timed"))
    monkeypatch.setattr(turns.fcntl, "flock", lambda *_: events.append("locked"))
    turns.autotune_in_turns.cache_clear()
    torch_compile(torch.neg).candidates("cpu")["default"]((torch.ones(1),))
    turns.autotune_in_turns.cache_clear()
    benchmarker.benchmark(lambda: events.append("compiled"), device="cuda")
    assert events == ["compiled", "locked", "timed"]
