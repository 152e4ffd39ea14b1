"""Compiles ahead and in parallel: ours in threads, and the rivals in worker processes.

A worker calls a rival once, which fills its compiler's cache on disk. Nothing depends on the
outcome: what fails here fails again when it is measured, and is recorded then.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass

import torch

from .catalog import find_operator
from .model import Case, CaseKey, Implementation, in_family

# A job's inputs and outputs, and the copies of them that an autotuner makes.
MEMORY_PER_BYTE_MOVED = 3
MAX_WORKERS = 32  # Each holds a CUDA context of about 0.5 GB.


@dataclass(frozen=True)
class Job:
    case_key: CaseKey
    implementation: str
    tuning: str
    memory_bytes: int
    in_thread: bool


def jobs_for(case: Case, implementations: Sequence[Implementation], device: str) -> list[Job]:
    memory_bytes = MEMORY_PER_BYTE_MOVED * case.cost().bytes
    return [
        Job(case.key, i.name, tuning, memory_bytes, in_thread=i.kernel is not None)
        for i in implementations
        if i.kernel is not None or i.fills_disk_cache
        for tuning in i.candidates(device)
    ]


def default_workers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_WORKERS)


def _compile(job: Job, device: str) -> None:
    name, variant_name, mode, shape = job.case_key
    operator = find_operator(name, mode)
    variant = next(v for v in operator.variants if v.name == variant_name)
    case = Case(operator, variant, shape)
    implementation = next(i for i in case.operator.implementations if i.name == job.implementation)
    with contextlib.suppress(Exception):
        if implementation.kernel is not None:
            implementation.kernel.bind(case.inputs(device)).compile()
        else:
            implementation.candidates(device)[job.tuning](case.inputs(device))()
    torch.cuda.empty_cache()


def _start_worker(environment: dict[str, str]) -> None:
    # The fork server has the environment of the time when it started.
    os.environ.clear()
    os.environ.update(environment)
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)


def _processes(jobs: Sequence[Job], workers: int) -> futures.Executor:
    preload = [__name__]
    if any(in_family(job.implementation, "torch_compile") for job in jobs):
        # The workers are the parallelism; a pool of Inductor's in each would swamp the machine.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        preload.append("torch._dynamo")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    return futures.ProcessPoolExecutor(workers, context, _start_worker, (dict(os.environ),))


def _memory_budget(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _run(jobs: Sequence[Job], pool: futures.Executor, device: str, workers: int) -> Iterator[Job]:
    # The slowest start first, or the last of them would run alone.
    waiting = sorted(jobs, key=lambda job: "autotune" not in job.tuning)
    running: dict[futures.Future[None], Job] = {}
    budget = _memory_budget(device)
    with pool, contextlib.suppress(futures.BrokenExecutor):
        while waiting or running:
            free = budget - sum(job.memory_bytes for job in running.values())
            job = next((j for j in waiting if j.memory_bytes <= free or not running), None)
            if job and len(running) < workers:
                waiting.remove(job)
                running[pool.submit(_compile, job, device)] = job
            else:
                for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    yield running.pop(future)


def precompile(jobs: Sequence[Job], device: str, workers: int) -> Iterator[Job]:
    """Yields each job as it ends. Running jobs share half of the GPU's free memory."""
    here = [job for job in jobs if job.in_thread]
    yield from _run(here, futures.ThreadPoolExecutor(workers), device, workers)
    if elsewhere := [job for job in jobs if not job.in_thread]:
        yield from _run(elsewhere, _processes(elsewhere, workers), device, workers)
