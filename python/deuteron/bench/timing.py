"""Times several functions in the same rounds, so that a drifting clock rate favours none."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

Timed = Callable[[], object]

FLUSH_BYTES = 256 * 2**20
MAX_ROUNDS = 1000
MAX_HEAD_START_US = 4000  # The host takes up to half of this to issue a backward through autograd.
SPIN_CYCLES_PER_US = 2000  # At a lower clock rate the spin only lasts longer.


@dataclass(frozen=True)
class Budget:
    """For each function, in milliseconds."""

    warmup_ms: float = 25
    measure_ms: float = 100
    min_rounds: int = 10


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread: float
    """The interquartile range, over the median."""
    samples: int


def summarize(samples_us: Sequence[float]) -> Timing:
    """Drops samples over 1.5 interquartile ranges outside the quartiles; takes the low median."""
    kept, width = samples_us, 0.0
    if len(samples_us) > 3:
        low, _, high = statistics.quantiles(samples_us, method="inclusive")
        width = high - low
        kept = [s for s in samples_us if low - 1.5 * width <= s <= high + 1.5 * width]
    median = statistics.median_low(kept)
    return Timing(median, width / median, len(kept))


def interleave(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each round starts one name later; after a full turn the direction changes."""
    for index in range(rounds):
        turn, start = divmod(index, len(names))
        order = names[::-1] if turn % 2 else names
        yield from (*order[start:], *order[:start])


def _wall_us(calls: Sequence[Timed]) -> list[float]:
    samples = []
    for call in calls:
        start = time.perf_counter_ns()
        call()
        samples.append((time.perf_counter_ns() - start) / 1e3)
    return samples


class _GpuClock:
    """Brackets each call with events, after a flush of the L2 cache.

    Before the flush, the GPU spins for longer than the host takes to issue the slowest call. The
    call is then in the queue when its first event fires, and the host's time is not measured.
    """

    def __init__(self, calls: Sequence[Timed]) -> None:
        self._flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
        host_us = max(min(_wall_us([call] * 2)) for call in calls)
        self._spin_cycles = int(min(2 * host_us, MAX_HEAD_START_US) * SPIN_CYCLES_PER_US)
        self([lambda: None])

    def __call__(self, calls: Sequence[Timed]) -> list[float]:
        stream = torch.cuda.current_stream()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
        for call, (start, end) in zip(calls, events, strict=True):
            torch.cuda._sleep(self._spin_cycles)
            self._flush.zero_()
            start.record(stream)
            call()
            end.record(stream)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]


def time_together(calls: Mapping[str, Timed], device: str, budget: Budget) -> dict[str, Timing]:
    """Times functions that have each been called before, and so have nothing left to compile."""
    if not calls:
        return {}
    names = list(calls)
    clock = _GpuClock(list(calls.values())) if device == "cuda" else _wall_us

    def run(rounds: int) -> dict[str, list[float]]:
        order = list(interleave(names, rounds))
        samples: dict[str, list[float]] = {name: [] for name in names}
        for name, sample in zip(order, clock([calls[name] for name in order]), strict=True):
            samples[name].append(sample)
        return samples

    call_ms = min(_wall_us([lambda: run(1)] * 2)) / 1e3 / len(names)

    def rounds_in(duration_ms: float) -> int:
        return min(math.ceil(duration_ms / call_ms), MAX_ROUNDS)

    run(rounds_in(budget.warmup_ms))
    samples = run(max(rounds_in(budget.measure_ms), budget.min_rounds))
    return {name: summarize(samples[name]) for name in names}
