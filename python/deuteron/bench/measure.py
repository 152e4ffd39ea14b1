"""Checks, tunes and times the implementations of one computation on one set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .accuracy import Gate
from .model import Args, Call, Implementation, Setup
from .timing import Budget, Timed, Timing, time_together

TUNING_BUDGET = Budget(warmup_ms=2, measure_ms=10, min_rounds=5)
COPY = "copy"


@dataclass
class Measurements:
    timings: dict[str, Timing] = field(default_factory=dict)
    """Of the implementations that are right, and of the copy."""
    tunings: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Of the implementations that are wrong or fail."""
    device_lost: bool = False
    """The last of them faulted, after which this process cannot use the GPU."""


class _Rejected(Exception):
    pass


def _checked(setup: Setup, args: Args, gate: Gate) -> Call:
    try:
        call = setup(args)
        gate.poison_allocator()
        objection = gate.objection(call())
    except Exception as error:
        raise _Rejected(f"{type(error).__name__}: {str(error).strip()}") from None
    if objection:
        raise _Rejected(f"wrong result: {objection}")
    return call


def _fastest(implementation: Implementation, args: Args, gate: Gate) -> tuple[str, Call]:
    """The fastest of the candidates that pass the gate."""
    device = gate.reference.device.type
    calls, rejections = {}, []
    for tuning, setup in implementation.candidates(device).items():
        try:
            calls[tuning] = _checked(setup, args, gate)
        except _Rejected as rejection:
            rejections.append(str(rejection))
    if not calls or _is_lost(device):
        raise _Rejected(rejections[0])
    best = next(iter(calls))
    if len(calls) > 1:
        timings = time_together(calls, device, TUNING_BUDGET)
        best = min(timings, key=lambda tuning: timings[tuning].median_us)
    return best, calls[best]


def _is_lost(device: str) -> bool:
    try:
        if device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _copy(moved_bytes: int, device: str) -> Timed:
    """Reads half of `moved_bytes`, and writes the other half."""
    source = torch.rand(max(1, moved_bytes // 8), device=device)
    destination = torch.empty_like(source)
    return lambda: destination.copy_(source)


def measure(
    implementations: Sequence[Implementation],
    args: Args,
    gate: Gate,
    budget: Budget,
    copy_bytes: int = 0,
) -> Measurements:
    """With `copy_bytes`, a copy that moves as many is timed in the same rounds, as `COPY`."""
    device = gate.reference.device.type
    measured = Measurements()
    calls: dict[str, Timed] = {}
    for implementation in implementations:
        name = implementation.name
        try:
            measured.tunings[name], calls[name] = _fastest(implementation, args, gate)
        except _Rejected as rejection:
            measured.errors[name] = str(rejection)
            if _is_lost(device):
                measured.device_lost = True
                return measured
    if calls and copy_bytes:
        calls[COPY] = _copy(copy_bytes, device)
    measured.timings = time_together(calls, device, budget)
    return measured
