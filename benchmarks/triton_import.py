"""Times the benchmark's Triton kernels under Triton and through `deuteron.from_triton`.

On a GPU: the suite's shapes, each side with the best of the kernel's configs for it, and both
through the accuracy gate. On a CPU: three kernels, beside Triton's interpreter.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from deuteron.bench import provenance, runner
from deuteron.bench.catalog import Selection
from deuteron.bench.imported import TWINS, routed
from deuteron.bench.report import aligned, failures
from deuteron.bench.results import Row, by_case
from deuteron.bench.scores import is_timed
from deuteron.bench.timing import Budget
from deuteron.bench.triton_kernels import pointer_gemm, softmax, vector_add
from deuteron.bench.workers import default_workers

Call = Callable[[], torch.Tensor]


def print_means(rows: list[Row]) -> None:
    """Of Triton's time over ours, for each operator and pass, and over those."""
    lines = []
    for theirs, ours in TWINS.items():
        ratios: dict[str, list[float]] = {}
        for (op, _, mode, _), case in by_case(rows).items():
            if all(name in case and is_timed(case[name]) for name in (theirs, ours)):
                ratio = case[theirs]["latency_us"] / case[ours]["latency_us"]
                ratios.setdefault(f"{op} {mode}", []).append(ratio)
        means = {name: statistics.geometric_mean(found) for name, found in ratios.items()}
        if means:
            means["all"] = statistics.geometric_mean(means.values())
        lines += [[theirs, name, f"{mean:.3f}"] for name, mean in means.items()]
    print(aligned(lines, left_columns=2))
    if failed := failures(rows):
        sys.exit("\n".join(failed))


def on_gpu() -> None:
    rows = []
    for mode, more in [("fwd", ["pointers"]), ("bwd", [])]:
        selection = Selection("cuda", "suite", mode, only=["triton", "imported", *more])
        results = provenance.empty_results("cuda", None)
        rows += runner.run(selection, results, None, Budget(5, 20), default_workers())
    print_means(rows)


def cpu_calls() -> dict[str, Call]:
    x, a, b = torch.randn(1024, 1024), torch.randn(256, 256), torch.randn(256, 256)
    return {
        "add 1048576": lambda: vector_add.run(x.view(-1), x.view(-1), block=1024, warps=4),
        "softmax 1024x1024": lambda: softmax.run(x, per_thread=8),
        "gemm 256x256x256": lambda: pointer_gemm.run(a, b, rows=64, columns=64, stages=3, warps=4),
    }


def least_ms(call: Call, runs: int) -> float:
    samples = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        samples.append(1e3 * (time.perf_counter() - start))
    return min(samples)


def interpret() -> None:
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    # Triton 3.6 takes `int` of a one-element array, which NumPy refuses from 2.4 on.
    def patch_further(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with mock.patch.object(interpreter, "_patch_lang_tensor", patch_further):
        print(*(least_ms(call, 3) for call in cpu_calls().values()))


def on_cpu() -> None:
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # Triton reads it once.
    interpreted = subprocess.check_output([sys.executable, __file__], env=environment).split()
    lines = [["kernel", "Deuteron, ms", "interpreter, ms", "ratio"]]
    for (name, call), theirs in zip(cpu_calls().items(), map(float, interpreted), strict=True):
        ours = least_ms(functools.partial(routed, call), 20)
        lines.append([name, f"{ours:.2f}", f"{theirs:.0f}", f"{theirs / ours:.0f}"])
    print(aligned(lines, left_columns=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    device = parser.parse_args().device
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpret()
    elif device == "cuda":
        on_gpu()
    else:
        on_cpu()


if __name__ == "__main__":
    main()
