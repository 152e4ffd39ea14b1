import time
from collections import Counter

import pytest
import torch

from deuteron.bench.accuracy import Gate
from deuteron.bench.implementations import eager
from deuteron.bench.measure import COPY, READ, measure
from deuteron.bench.model import Implementation
from deuteron.bench.summary import mean_ratio, sections
from deuteron.bench.timing import Budget, interleave, summarize, time_together

QUICK = Budget(warmup_ms=0, measure_ms=0, min_rounds=5)


def test_summary_is_the_low_median_without_outliers():
    timing = summarize([10, 11, 12, 13, 14, 15, 900])
    assert (timing.median_us, timing.samples) == (12, 6)
    assert summarize([1, 900, 2]).samples == 3


def test_each_name_takes_each_place_and_follows_both_neighbours():
    order = list(interleave("abc", 6))
    assert set(Counter((name, i % 3) for i, name in enumerate(order)).values()) == {2}
    assert {order[i - 1] for i in range(1, len(order)) if order[i] == "a"} >= {"b", "c"}


def test_functions_are_timed_in_the_same_rounds():
    log = []
    calls = {"slow": lambda: (log.append(1), time.sleep(0.02)), "fast": lambda: log.append(-1)}
    timings = time_together(calls, "cpu", QUICK)
    assert timings["fast"].median_us < 20_000 <= timings["slow"].median_us
    assert all(log[i] + log[i + 1] == 0 for i in range(0, len(log), 2))


@pytest.mark.gpu
def test_gpu_times_leave_out_the_host():
    x = torch.ones(16, device="cuda")

    def slow_to_issue():
        end = time.perf_counter() + 200e-6
        while time.perf_counter() < end:
            pass
        return x + x

    slow_to_issue()
    assert time_together({"add": slow_to_issue}, "cuda", Budget())["add"].median_us < 50


def test_the_fastest_right_candidate_is_timed_and_failures_are_recorded():
    x = torch.ones(8)
    candidates = {
        "wrong": lambda args: lambda: x * 0,
        "broken": lambda args: 1 / 0,
        "slow": lambda args: lambda: time.sleep(0.02) or x,
        "fast": lambda args: lambda: x,
    }
    implementations = [
        eager(torch.zeros_like, "eager_wrong"),
        eager(lambda x: x[99], "eager_broken"),
        Implementation("triton", lambda device: candidates),
    ]
    measured = measure(implementations, (x,), Gate(x.double(), x.dtype), QUICK, copy_bytes=64)
    assert measured.tunings == {"triton": "fast"}
    assert measured.timings.keys() == {"triton", COPY}
    assert measured.errors["eager_wrong"].startswith("wrong result")
    assert measured.errors["eager_broken"].startswith("IndexError")


def test_mean_ratio_is_geometric_capped_and_even_between_operators():
    def row(op, size, impl, ratio):
        return dict(op=op, variant="", mode="fwd", shape=[size], impl=impl, ratio=ratio)

    rows = [
        row("a", 1, "eager_cudnn", 0.5),
        row("a", 1, "eager_flash", 2.0),
        row("a", 2, "eager_cudnn", 2.0),
        row("b", 1, "eager", 100.0),
        row("b", 1, "triton", 0.25),
        row("b", 1, "torch_compile", None),
    ]
    assert mean_ratio(rows, ["eager"]) == pytest.approx(3**0.5)
    assert mean_ratio(rows, ["eager", "triton"]) == pytest.approx(0.5)
    assert mean_ratio(rows, ["torch_compile"]) is None


def test_a_plain_read_is_timed_in_the_same_rounds():
    x = torch.ones(8)
    measured = measure([eager(torch.clone)], (x,), Gate(x.double(), x.dtype), QUICK, read_bytes=64)
    assert measured.timings.keys() == {"eager", READ}


def test_summary_ranks_the_worst_cases_and_shows_the_largest_shapes():
    def case(op, size, ratios, **ours):
        row = dict(op=op, variant="", mode="fwd", shape=[size], latency_us=size, gbps=1)
        rivals = [row | {"impl": name, "ratio": ratio} for name, ratio in ratios.items()]
        return [row | {"impl": "deuteron", **ours}, *rivals]

    rows = [
        *case("a", 2, {"eager": 2.0, "torch_compile": 9.0, "triton": 0.5}, copy_share=0.9),
        *case("a", 1, {"eager": 4.0, "torch_compile": 0.5}, copy_share=0.1),
        *case("b", 1, {"eager": 9.0}, read_share=0.7),
        *case("b", 2, {}),
    ]
    copies, reads, worst, means = (" ".join(text.split()) for text in sections(rows))
    assert copies.endswith(": a 2 0.900") and reads.endswith(": b 1 0.700")
    assert worst.endswith(": a 1 torch_compile 0.500 a 2 eager 2.000 b 1 eager 9.000")
    assert "without 1 of 4 cases" in means
    assert "the fastest of eager and torch_compile 1.732" in means
