"""Compiles cases in parallel in worker processes, then measures them there, one at a time.

A case is measured by the worker that compiled it, so nothing is traced twice. An implementation
that crashes, hangs or faults the GPU ends only its worker, and the case goes on without it.
"""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection

import torch
from tqdm import tqdm

from .catalog import find_case
from .conditions import USUAL, Conditions
from .measure import Measurements, device_is_lost, measure_case, warmed_up
from .model import Case, CaseKey, Implementation, in_family
from .timing import Budget

# A case's inputs and outputs, and the copies of them that an autotuner makes.
MEMORY_PER_BYTE_MOVED = 3
IDLE_BYTES = 2**28  # What a worker may keep between cases.
MAX_WORKERS = 32  # Each holds a CUDA context of about 0.5 GB.
# On a GPU, a step that takes longer is taken to hang.
STEP_SECONDS, COMPILING_STEP_SECONDS = 90, 300


def default_workers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_WORKERS)


def _serve(
    pipe: connection.Connection, device: str, conditions: Conditions, environment: dict[str, str]
) -> None:
    """Takes (case, names, budget), and only compiles if there is no budget.

    It sends the name of each implementation that it turns to, "" for a step that is of none, and
    at last the `Measurements`.
    """
    # The fork server has the environment of the time when it started.
    os.environ.clear()
    os.environ.update(environment)
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    # PyTorch's tracing makes bars. Their own lock is a semaphore, which a killed worker leaks.
    tqdm.set_lock(threading.RLock())
    compiled: dict[CaseKey, Sequence[Implementation]] = {}
    while True:
        key, names, budget = pipe.recv()
        case = find_case(key)
        chosen = [i for i in compiled.pop(key, case.operator.implementations) if i.name in names]
        measured = Measurements()
        try:
            if budget:
                measured = measure_case(case, chosen, device, budget, pipe.send, conditions)
            else:
                compiled[key] = warmed_up(case, chosen, device, pipe.send, conditions)
        except Exception as error:
            if device_is_lost(device):
                pipe.send(RuntimeError(str(error)))
                return
            measured.errors = dict.fromkeys(names, f"{type(error).__name__}: {error}")
        if measured.device_lost:
            pipe.send(RuntimeError(measured.errors.popitem()[1]))
            return
        if device == "cuda":
            if torch.cuda.memory_allocated() > IDLE_BYTES:
                gc.collect()  # Tracing leaves cycles that hold the inputs.
            torch.cuda.empty_cache()
        pipe.send(measured)


@dataclass
class _Job:
    case: Case
    implementations: Sequence[Implementation]
    memory_bytes: int
    casualties: dict[str, str] = field(default_factory=dict)
    """The implementations that ended a worker, and how."""
    worker: "_Worker | None" = None

    def names(self) -> list[str]:
        return [i.name for i in self.implementations if i.name not in self.casualties]


class _Worker:
    def __init__(self, device: str, conditions: Conditions) -> None:
        self._device, self._conditions = device, conditions
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._device, self._conditions, dict(os.environ))
        )
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def begin(self, job: _Job, budget: Budget | None) -> None:
        self.job, self._budget, job.worker = job, budget, self
        if not self._process.is_alive():
            self._start()
        self._turn_to("")
        self.pipe.send((job.case.key, job.names(), budget))

    def _turn_to(self, name: str) -> None:
        compiles = any(i.name == name and i.compiles_slowly for i in self.job.implementations)
        self._name, self._since = name, time.monotonic()
        self._seconds = COMPILING_STEP_SECONDS if compiles else STEP_SECONDS

    def poll(self) -> Measurements | None:
        """The outcome of its job, if that is done."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, Measurements):
                    return message
                if not isinstance(message, str):
                    return self._recover(f"it faulted the GPU: {message}")
                self._turn_to(message)
        except (EOFError, OSError):
            self._process.join(1)
            return self._recover(f"its process crashed, with the status {self._process.exitcode}")
        if self._device == "cuda" and time.monotonic() > self._since + self._seconds:
            return self._recover(f"it took over {self._seconds} seconds")
        return None

    def _recover(self, cause: str) -> Measurements | None:
        self.stop()
        blamed = [self._name] if self._name else self.job.names()
        self.job.casualties |= dict.fromkeys(blamed, cause)
        if not self.job.names():
            return Measurements()
        self.begin(self.job, self._budget)
        return None


def _finished(busy: Sequence[_Worker]) -> dict[_Worker, Measurements]:
    """Waits for at least one."""
    while True:
        connection.wait([worker.pipe for worker in busy], timeout=1)
        if done := {worker: outcome for worker in busy if (outcome := worker.poll())}:
            return done


def _memory_budget(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


class Pool:
    def __init__(
        self,
        work: Sequence[tuple[Case, Sequence[Implementation]]],
        device: str,
        size: int,
        conditions: Conditions = USUAL,
    ) -> None:
        self._device = device
        self._jobs = [_Job(c, chosen, MEMORY_PER_BYTE_MOVED * c.cost().bytes) for c, chosen in work]
        preload = [__name__]
        if any(in_family(name, "torch_compile") for job in self._jobs for name in job.names()):
            # The workers are the parallelism; a pool of Inductor's in each would swamp the machine.
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
            preload.append("torch._dynamo")
        if any(job.case.operator.mode != "fwd" for job in self._jobs):
            preload.append("torch.fx.experimental.symbolic_shapes")  # Autograd imports it late.
        multiprocessing.get_context("forkserver").set_forkserver_preload(preload)
        self._workers = [_Worker(device, conditions) for _ in range(min(size, len(work)))]

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def compile(self) -> Iterator[Case]:
        """Yields each case as it is ready. Those under way share half of the GPU's free memory."""
        # Products are the slowest to tune. They start first, or the last of them would run alone.
        waiting = sorted(self._jobs, key=lambda job: job.case.operator.memory_bound)
        busy: list[_Worker] = []
        budget = _memory_budget(self._device)
        while waiting or busy:
            free = budget - sum(worker.job.memory_bytes for worker in busy)
            fits = [n for n, job in enumerate(waiting) if job.memory_bytes <= free or not busy]
            if fits and len(busy) < len(self._workers):
                busy.append(next(worker for worker in self._workers if worker not in busy))
                busy[-1].begin(waiting.pop(fits[0]), budget=None)
                continue
            for worker in _finished(busy):
                busy.remove(worker)
                yield worker.job.case

    def measure(self, budget: Budget) -> Iterator[Measurements]:
        """Of each case in order, once all are compiled and so the device is idle."""
        for job in self._jobs:
            measured = Measurements()
            if job.worker and job.names():
                job.worker.begin(job, budget)
                (measured,) = _finished([job.worker]).values()
            measured.errors |= job.casualties
            yield measured
