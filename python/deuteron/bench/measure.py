"""Checks, tunes and times the implementations of one computation on one set of inputs."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from deuteron import ops

from .accuracy import Gate, Judge, Result, is_dense, tensors_in
from .conditions import USUAL, Conditions, under
from .model import Args, Call, Case, Implementation, Setup
from .timing import Budget, Timed, Timing, time_together

TUNING_BUDGET = Budget(warmup_ms=2, measure_ms=10, min_rounds=5)
COPY, READ = "copy", "read"

Announce = Callable[[str], object]
"""Hears which implementation is about to run, or "" before a step that is of no single one."""


@dataclass
class Measurements:
    timings: dict[str, Timing] = field(default_factory=dict)
    """Of the implementations that are right, and of the copy and the read."""
    tunings: dict[str, str] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """On a GPU, the most that a call holds at once beyond its inputs."""
    compile_seconds: dict[str, float] = field(default_factory=dict)
    """Of the first calls of all an implementation's candidates."""
    errors: dict[str, str] = field(default_factory=dict)
    """Of the implementations that are wrong or fail."""
    device_lost: bool = False
    """The last of them faulted, after which this process cannot use the GPU."""


class _Rejected(Exception):
    pass


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def _reject(reason: str, args: Args) -> Call:
    raise _Rejected(reason)


def _device(args: Args) -> str:
    return tensors_in(args)[0].device.type


def _peak_bytes(call: Timed) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _as_graph(call: Call) -> Call:
    for _ in range(2):  # Libraries set up their workspaces.
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = call()
    for tensor in tensors_in(result):
        if tensor.is_floating_point() and is_dense(tensor):
            tensor.detach().fill_(torch.nan)

    def replay(keeps_alive: Call = call) -> Result:
        graph.replay()
        return result

    return replay


def _checked(setup: Setup, args: Args, gate: Judge, seconds: list[float]) -> Call:
    """Adds the time of the setup and the first call to `seconds`."""
    try:
        start = time.perf_counter()
        call = setup(args)
        gate.poison_allocator()
        result = call()
        seconds.append(time.perf_counter() - start)
        objection = gate.objection(result)
    except _Rejected:
        raise
    except Exception as error:
        raise _Rejected(_describe(error)) from None
    if objection:
        raise _Rejected(f"wrong result: {objection}")
    return call


def _fastest(implementation: Implementation, args: Args, gate: Judge) -> tuple[str, Call, float]:
    """The fastest of the candidates that pass the gate, and how long all took to compile."""
    device = _device(args)
    if isinstance(gate, Gate):
        tolerance = implementation.tolerance or gate.tolerance
        gate = replace(gate, dtype=implementation.dtype or gate.dtype, tolerance=tolerance)
    calls, rejections = {}, []
    seconds: list[float] = []
    for tuning, setup in implementation.candidates(device).items():
        try:
            calls[tuning] = _checked(setup, args, gate, seconds)
        except _Rejected as rejection:
            rejections.append(str(rejection))
    if not calls or device_is_lost(device):
        raise _Rejected(rejections[0])
    best = next(iter(calls))
    if len(calls) > 1:
        timings = time_together(calls, device, TUNING_BUDGET)
        best = min(timings, key=lambda tuning: timings[tuning].median_us)
    return best, calls[best], implementation.compile_seconds or sum(seconds)


def device_is_lost(device: str) -> bool:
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
    announce: Announce = str,
) -> Measurements:
    """A copy of `copy_bytes` and a read of `read_bytes` are timed along, as `COPY` and `READ`."""
    device = _device(args)
    measured = Measurements()
    calls: dict[str, Timed] = {}
    for implementation in implementations:
        name = implementation.name
        announce(name)
        try:
            measured.tunings[name], calls[name], seconds = _fastest(implementation, args, gate)
            measured.compile_seconds[name] = seconds
        except _Rejected as rejection:
            measured.errors[name] = str(rejection)
            if device_is_lost(device):
                measured.device_lost = True
                return measured
    announce("")
    if device == "cuda":
        measured.peak_bytes = {name: _peak_bytes(call) for name, call in calls.items()}
    if calls and read_bytes:
        calls[READ] = _read(read_bytes, device)
    if calls and copy_bytes:
        calls[COPY] = _copy(copy_bytes, device)
    measured.timings = time_together(calls, device, budget)
    return measured


def _narrowed(implementation: Implementation, case: Case, conditions: Conditions) -> Implementation:
    """With only the candidate that won before, if it still has that."""
    won = conditions.tunings.get((case.key, implementation.name))

    def candidates(device: str) -> Mapping[str, Setup]:
        setups = implementation.candidates(device)
        return {won: setups[won]} if won is not None and won in setups else setups

    return replace(implementation, candidates=candidates)


def _replayed(implementation: Implementation) -> Implementation:
    def candidates(device: str) -> Mapping[str, Setup]:
        setups = implementation.candidates(device).items()
        return {
            name: partial(lambda it, args: _as_graph(it(args)), setup) for name, setup in setups
        }

    return replace(implementation, candidates=candidates)


def measure_case(
    case: Case,
    implementations: Sequence[Implementation],
    device: str,
    budget: Budget,
    announce: Announce = str,
    conditions: Conditions = USUAL,
) -> Measurements:
    cost = case.cost()
    copy_bytes = cost.bytes if case.operator.memory_bound else 0
    read_bytes = cost.bytes if case.shape in case.variant.read_bound else 0
    try:
        args = case.inputs(device)
        gate = case.gate(args)
        if conditions.tolerance and isinstance(gate, Gate):
            gate = replace(gate, for_each=conditions.tolerance)
        chosen = [_narrowed(it, case, conditions) for it in implementations]
        chosen = list(map(_replayed, chosen)) if conditions.cuda_graphs else chosen
        with under(conditions, case, device):
            measured = measure(chosen, args, gate, budget, copy_bytes, read_bytes, announce)
        if conditions.cuda_graphs:
            measured.peak_bytes.clear()  # A replay allocates nothing.
        return measured
    except torch.OutOfMemoryError:
        return Measurements(errors={i.name: "the case ran out of memory" for i in implementations})


def _tried(setup: Setup, args: Args, device: str) -> Setup:
    """`setup` after one call. If that fails, one that fails alike without compiling again."""
    try:
        setup(args)()
        torch.get_device_module(device).synchronize()
    except Exception as error:
        if device_is_lost(device):
            raise
        # Memory may well suffice once the case has the device to itself.
        if not re.search("out of memory|alloc", str(error), re.IGNORECASE):
            return partial(_reject, _describe(error))
    return setup


def _warm(implementation: Implementation, args: Args, device: str) -> Implementation:
    start = time.perf_counter()
    setups = implementation.candidates(device)
    tried = {tuning: _tried(setup, args, device) for tuning, setup in setups.items()}
    seconds = time.perf_counter() - start
    return replace(implementation, candidates=lambda device: tried, compile_seconds=seconds)


def warmed_up(
    case: Case,
    implementations: Sequence[Implementation],
    device: str,
    announce: Announce,
    conditions: Conditions = USUAL,
) -> list[Implementation]:
    """The implementations, with every candidate compiled for this case."""
    args = case.inputs(device)
    ready = []
    with under(conditions, case, device):
        for implementation in implementations:
            announce(implementation.name)
            ready.append(_warm(_narrowed(implementation, case, conditions), args, device))
    return ready
