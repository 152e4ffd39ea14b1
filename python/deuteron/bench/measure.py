"""Checks, tunes and times the implementations of one computation on one set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from deuteron import ops

from .accuracy import Gate, Judge, tensors_in
from .model import Args, Call, Implementation, Setup
from .timing import Budget, Timed, Timing, time_together

TUNING_BUDGET = Budget(warmup_ms=2, measure_ms=10, min_rounds=5)
COPY, READ = "copy", "read"


@dataclass
class Measurements:
    timings: dict[str, Timing] = field(default_factory=dict)
    """Of the implementations that are right, and of the copy and the read."""
    tunings: dict[str, str] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """On a GPU, the most that a call holds at once beyond its inputs."""
    errors: dict[str, str] = field(default_factory=dict)
    """Of the implementations that are wrong or fail."""
    device_lost: bool = False
    """The last of them faulted, after which this process cannot use the GPU."""


class _Rejected(Exception):
    pass


def _device(args: Args) -> str:
    return tensors_in(args)[0].device.type


def _peak_bytes(call: Timed) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _checked(setup: Setup, args: Args, gate: Judge) -> Call:
    try:
        call = setup(args)
        gate.poison_allocator()
        objection = gate.objection(call())
    except Exception as error:
        raise _Rejected(f"{type(error).__name__}: {str(error).strip()}") from None
    if objection:
        raise _Rejected(f"wrong result: {objection}")
    return call


def _fastest(implementation: Implementation, args: Args, gate: Judge) -> tuple[str, Call]:
    """The fastest of the candidates that pass the gate."""
    device = _device(args)
    if isinstance(gate, Gate):
        tolerance = implementation.tolerance or gate.tolerance
        gate = Gate(gate.reference, implementation.dtype or gate.dtype, tolerance)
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


def _read(read_bytes: int, device: str) -> Timed:
    """Sums that many bytes, with the faster of PyTorch's kernel and ours."""
    source = torch.rand(max(1, read_bytes // 4), device=device)
    sums = Implementation(
        READ, lambda _: {"eager": lambda _: source.sum, "ours": lambda _: lambda: ops.sum(source)}
    )
    return _fastest(sums, (source,), Gate(source.sum(dtype=torch.float64), source.dtype))[1]


def measure(
    implementations: Sequence[Implementation],
    args: Args,
    gate: Judge,
    budget: Budget,
    copy_bytes: int = 0,
    read_bytes: int = 0,
) -> Measurements:
    """A copy of `copy_bytes` and a read of `read_bytes` are timed along, as `COPY` and `READ`."""
    device = _device(args)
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
    if device == "cuda":
        measured.peak_bytes = {name: _peak_bytes(call) for name, call in calls.items()}
    if calls and read_bytes:
        calls[READ] = _read(read_bytes, device)
    if calls and copy_bytes:
        calls[COPY] = _copy(copy_bytes, device)
    measured.timings = time_together(calls, device, budget)
    return measured
