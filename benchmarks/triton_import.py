"""Times the benchmark's Triton kernels under Triton and through `deuteron.from_triton`.

On a GPU: the suite's shapes, each side with the best of the kernel's configs for it, and with our
result checked against Triton's. On a CPU: three kernels, beside Triton's interpreter.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from triton.runtime import KernelInterface

import deuteron
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection
from deuteron.bench.model import Case
from deuteron.bench.report import aligned
from deuteron.bench.timing import Budget, time_together
from deuteron.bench.triton_kernels import pointer_attention, pointer_gemm, softmax, vector_add

POINTER_STYLE = {"gemm": pointer_gemm, "flash_attention": pointer_attention}

Call = Callable[[], torch.Tensor]


def imported(call: Call) -> torch.Tensor:
    def launcher(kernel: KernelInterface, grid: tuple[int, ...]) -> Callable[..., None]:
        return deuteron.from_triton(kernel)[grid]

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        return call()


@functools.cache
def rows() -> list[tuple[Case, str]]:
    cases = Selection("cuda", "suite", only=["triton"]).cases()
    cases = [c for c in cases if any(i.name == "triton" for i in c.operator.implementations)]
    in_pointer_style = [(case, "pointers") for case in cases if case.operator.name in POINTER_STYLE]
    return [(case, "rival") for case in cases] + in_pointer_style


def calls_of(case: Case, style: str) -> list[Call]:
    """One for each config."""
    args = case.inputs("cuda")
    if style == "pointers":
        module = POINTER_STYLE[case.operator.name]
        return [functools.partial(module.run, *args, **config) for config in module.CONFIGS]
    rival = next(i for i in case.operator.implementations if i.name == "triton")
    return [setup(args) for setup in rival.candidates("cuda").values()]


def fill_caches(row: int) -> None:
    for call in calls_of(*rows()[row]):
        call()
        imported(call)
    torch.cuda.empty_cache()


def compare(case: Case, style: str) -> tuple[float, float]:
    calls = {}
    for number, call in enumerate(calls_of(case, style)):
        objection = Gate(call().double(), case.variant.dtype).objection(imported(call))
        if objection:
            sys.exit(f"{case}, config {number}: {objection}")
        calls |= {f"triton {number}": call, f"ours {number}": functools.partial(imported, call)}
    timings = time_together(calls, "cuda", Budget(2, 6, min_rounds=5))
    theirs, ours = (
        min(timing.median_us for name, timing in timings.items() if name.startswith(side))
        for side in ("triton", "ours")
    )
    return theirs, ours


def on_gpu() -> None:
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(fill_caches, range(len(rows())), chunksize=1)
    ratios: dict[tuple[str, str], list[float]] = {}
    for case, style in rows():
        theirs, ours = compare(case, style)
        ratios.setdefault((style, case.operator.name), []).append(theirs / ours)
        print(f"{case}, {style}: {ours:.1f} us, {theirs / ours:.3f} of Triton's speed", flush=True)
    means = {key: statistics.geometric_mean(found) for key, found in ratios.items()}
    rivals = [mean for (style, _), mean in means.items() if style == "rival"]
    means["rival", "all"] = statistics.geometric_mean(rivals)
    print(aligned([[name, style, f"{mean:.3f}"] for (style, name), mean in means.items()], 2))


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
        ours = least_ms(functools.partial(imported, call), 20)
        lines.append([name, f"{ours:.2f}", f"{theirs:.0f}", f"{theirs / ours:.0f}"])
    print(aligned(lines, left_columns=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Counting GPUs leaves CUDA untouched, so that the workers can be forked.
    default = "cuda" if torch.cuda.device_count() else "cpu"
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
