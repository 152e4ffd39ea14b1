"""The host's time for a tiny add and its result's allocation, beside eager's; and the import's."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from deuteron import ops

CALLS = 500  # Few enough for a GPU's queue, so that the host never waits.
ROUNDS = 101
IMPORT = "import time; t = time.perf_counter(); import deuteron; print(time.perf_counter() - t)"


def host_us(call: Callable[[], object], device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(device: str) -> None:
    add, x, y = ops.vector_add, torch.randn(1024, device=device), torch.randn(1024, device=device)
    assert torch.equal(add(x, y), x + y)
    calls = [lambda: add(x, y), lambda: x + y]
    rounds = [[host_us(call, device) for call in calls] for _ in range(ROUNDS)]
    ours, eager = map(statistics.median, zip(*rounds, strict=True))
    print(f"{device}: {ours:.2f} us a call, against eager's {eager:.2f}: {ours / eager:.2f} times")


def main() -> None:
    for device in ["cuda"] * torch.cuda.is_available() + ["cpu"]:
        compare(device)
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import deuteron: {statistics.median(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
