"""How long quick tuning takes, and how much it gains over the cost model's choice.

First softmax, gemm and attention are tuned alone, on their large shapes and with an empty cache.
Then each operator is tuned on its middle shape, and both choices are checked and timed in the same
rounds. Without a GPU, the shapes are the tiny ones.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from deuteron import Tuning
from deuteron.bench.catalog import Selection
from deuteron.bench.implementations import ours
from deuteron.bench.measure import measure
from deuteron.bench.model import Case
from deuteron.bench.report import aligned
from deuteron.bench.timing import Budget

DEVICE, SHAPES = ("cuda", "suite") if torch.cuda.is_available() else ("cpu", "tiny")
TIMED_ALONE = ["softmax", "gemm", "flash_attention"]
SHARED_BUDGET_SECONDS = 60  # Searches that share the cores must not be cut short by each other.


def cases_of(name: str) -> list[Case]:
    cases = Selection(DEVICE, SHAPES, ops=[name], only=["deuteron"]).cases()
    return [case for case in cases if case.variant is cases[0].variant]


def middle_case(name: str) -> Case:
    cases = cases_of(name)
    return cases[len(cases) // 2]


def tune(case: Case, budget_seconds: float | None = None) -> Tuning:
    case.kernel.settings.autotune_progress_bar = False
    tuning = case.kernel.bind(case.inputs(DEVICE)).tune("quick", budget_seconds)
    torch.cuda.empty_cache()
    return tuning


def tune_middle(name: str) -> Tuning:
    return tune(middle_case(name), SHARED_BUDGET_SECONDS)


def print_durations(names: list[str]) -> None:
    lines = [["quick tuning", "seconds", "candidates"]]
    for case in (cases_of(name)[-1] for name in names):
        start = time.perf_counter()
        count = len(tune(case).measurements)
        lines.append([str(case), f"{time.perf_counter() - start:.1f}", str(count)])
    print(aligned(lines, left_columns=1), flush=True)


def print_gains(tunings: dict[str, Tuning]) -> None:
    lines, shares = [["case", "untuned us", "tuned us", "share"]], []
    for name, tuning in tunings.items():
        case = middle_case(name)
        args = case.inputs(DEVICE)
        both = [ours(case.kernel), ours(case.kernel._twin(tuning.config), "deuteron_tuned")]
        measured = measure(both, args, case.gate(args), Budget(5, 20))
        if measured.errors:
            sys.exit(f"{case}: {measured.errors}")
        untuned, tuned = (measured.timings[it.name].median_us for it in both)
        shares.append(min(tuned / untuned, 1))
        lines.append([str(case), f"{untuned:.1f}", f"{tuned:.1f}", f"{shares[-1]:.3f}"])
    print(aligned(lines, left_columns=1))
    print(f"Untuned, {statistics.geometric_mean(shares):.3f} of the tuned speed in geometric mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=4, help="searches at a time (default: 4)")
    parser.add_argument("--dump", type=Path, help="write each candidate's time and estimate here")
    options = parser.parse_args()
    names = [it.name for it in Selection(DEVICE, SHAPES, ops=options.ops).operators()]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DEUTERON_CACHE_DIR"] = cache
        print_durations([name for name in TIMED_ALONE if name in names])
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            tunings = dict(zip(names, pool.map(tune_middle, names), strict=True))
        if options.dump:
            rows = {str(middle_case(name)): it.measurements for name, it in tunings.items()}
            options.dump.write_text(json.dumps(rows, default=dict))
        print_gains(tunings)


if __name__ == "__main__":
    main()
