"""Has processes take turns: at a file, and when Inductor times a kernel.

Inductor would otherwise time its configs on a GPU that it shares, and could keep a slow one.
"""

import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LONGEST_TURN_S = 10.0  # So that a kernel that hangs holds up no other process.


@contextlib.contextmanager
def locked(path: Path) -> Iterator[int]:
    """Gives the descriptor that holds the lock on this file or folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    with locked(Path(__file__)) as lock:
        expiry = threading.Timer(LONGEST_TURN_S, fcntl.flock, [lock, fcntl.LOCK_UN])
        expiry.start()
        try:
            yield
        finally:
            expiry.cancel()
            expiry.join()


def in_turn(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    """`benchmark(call, ...)`, in one process at a time."""

    def timed(call: Callable[[], Any], *args: Any, **options: Any) -> Any:
        call()  # The first may compile, or autotune kernels of its own.
        with _turn():
            return benchmark(call, *args, **options)

    return timed


@functools.cache
def autotune_in_turns() -> None:
    """For the rest of this process."""
    from torch._inductor.runtime.benchmarking import benchmarker

    vars(benchmarker)["benchmark_gpu"] = in_turn(benchmarker.benchmark_gpu)
