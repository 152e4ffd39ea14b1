"""Times the first call of each operator in a fresh process: with an empty cache, then a warm one.

The clock starts after the imports, with the CUDA context and the inputs made, and stops when the
call returns; the kernel may still be running then. The shape is the large one of the suite on a
GPU, and the tiny one on a CPU. Processes get ready side by side. Once all of a batch are, they
take turns for the call, so that none is held up by the driver's work for another.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from typing import Any

import torch

from deuteron import Error
from deuteron.bench.catalog import Selection
from deuteron.bench.model import Case
from deuteron.bench.report import aligned


def cases_of(options: argparse.Namespace) -> list[Case]:
    shapes = "suite" if options.device == "cuda" else "tiny"
    selection = Selection(
        options.device, shapes, ops=options.ops, only=["deuteron"], first_input=-1
    )
    return [
        case
        for case in selection.cases()
        if options.all_variants or case.variant is case.operator.variants[0]
    ]


def time_first_call(
    options: argparse.Namespace, index: int, cache: str, batch: Any, turn: Any
) -> list[float]:
    """In milliseconds: all of it, our passes, and the native compiler or the cache."""
    # The second variable keeps NVRTC from answering out of the driver's own cache.
    os.environ |= dict.fromkeys(["DEUTERON_CACHE_DIR", "CUDA_CACHE_PATH"], f"{cache}/{index}")
    case = cases_of(options)[index]
    kernel, args = case.kernel, case.inputs(options.device)
    kernel.settings.autotune_effort = None  # As a user has it, who may have stored tunings.
    synchronize = torch.get_device_module(options.device).synchronize
    synchronize()
    batch.wait()
    with turn:
        start = time.perf_counter()
        kernel(*args)
        total = time.perf_counter() - start
        synchronize()
    batch.wait()
    return [seconds * 1e3 for seconds in (total, *kernel.bind(args).compile())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all")
    parser.add_argument("--all-variants", action="store_true", help="not only the first of each")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time (default: 1)")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = cases_of(options)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["deuteron.bench.catalog", "deuteron.ops"])
    with tempfile.TemporaryDirectory() as cache, context.Manager() as manager:
        turn = manager.Lock()

        def run_batch(indices: range) -> list[list[float]]:
            batch = manager.Barrier(len(indices))
            with ProcessPoolExecutor(len(indices), context) as pool:
                jobs = [
                    pool.submit(time_first_call, options, i, cache, batch, turn) for i in indices
                ]
                for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
                    if error := job.exception():
                        batch.abort()
                        raise error
            return [job.result() for job in jobs]

        def run_all() -> list[list[float]]:
            indices = range(len(cases))
            batches = [indices[i : i + options.jobs] for i in indices[:: options.jobs]]
            return [row for batch in batches for row in run_batch(batch)]

        rows = [[*cold, *warm] for cold, warm in zip(run_all(), run_all(), strict=True)]
    named = list(zip(map(str, cases), rows, strict=True))
    named += [(f.__name__, list(map(f, zip(*rows, strict=True)))) for f in (statistics.median, max)]
    lines = [
        [
            f"first call on {options.device}, ms",
            "cold",
            "passes",
            "native",
            "warm",
            "passes",
            "native",
        ]
    ]
    lines += [[name, *(f"{value:.1f}" for value in row)] for name, row in named]
    print(aligned(lines, left_columns=1))


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
