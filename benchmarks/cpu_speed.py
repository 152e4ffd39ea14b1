"""Times float32 operators on the CPU, beside eager and torch.compile on as many threads.

Each memory-bound operator runs on two shapes: one of 16 MB a tensor, and one of 128 MB or so. A
ratio is the faster rival's time over ours.
"""

import argparse
import statistics
import sys
from dataclasses import replace

import torch

from deuteron.bench.catalog import find_operator
from deuteron.bench.measure import measure_case
from deuteron.bench.model import Case, Shape, in_family, is_ours
from deuteron.bench.report import aligned
from deuteron.bench.timing import Budget

VECTORS = [(2**22,), (2**25,)]
ROWS = [(4096, 1024), (2048, 16384)]
GATES = [(1, 1024, 64, 4096), (4, 1024, 64, 8192)]
JAGGED = [(256, 64, 1000, 50), (128, 512, 1000, 25)]
MEMORY_BOUND: dict[str, list[Shape]] = {
    **dict.fromkeys(["vector_add", "vector_exp", "low_mem_dropout"], VECTORS),
    **dict.fromkeys(["swiglu", "geglu"], GATES),
    "rope": [(32, 8, 1024, 128), (32, 8, 4096, 256)],
    **dict.fromkeys(["sum", "softmax", "rms_norm", "layer_norm", "welford"], ROWS),
    **dict.fromkeys(["cross_entropy", "kl_div", "jsd"], ROWS),
    **dict.fromkeys(["jagged_sum", "jagged_mean", "jagged_softmax", "jagged_layer_norm"], JAGGED),
}
PRODUCTS: dict[str, list[Shape]] = {
    "gemm": [(1024, 1024, 1024)],
    "flash_attention": [(4, 16, 1024, 64)],
}


def cases_of(name: str) -> list[Case]:
    operator = find_operator(name)
    variants = [it for it in operator.variants if not it.name.endswith("d128")]
    variants = variants if name in PRODUCTS else variants[:1]
    shapes = (MEMORY_BOUND | PRODUCTS)[name]
    return [Case(operator, replace(v, dtype=torch.float32), s) for v in variants for s in shapes]


def latencies_us(case: Case, budget: Budget) -> tuple[float, dict[str, float]]:
    """Ours, and that of each rival."""
    families = ["deuteron", "eager"] + ["torch_compile"] * (case.operator.name not in PRODUCTS)
    chosen = [
        it
        for it in case.operator.implementations
        if any(in_family(it.name, family) for family in families) and it.candidates("cpu")
    ]
    measured = measure_case(case, chosen, "cpu", budget)
    for name, error in measured.errors.items():
        if is_ours(name):
            sys.exit(f"{case}: {error}")
        print(f"{name} failed on {case}: {error}", file=sys.stderr)
    found = {it.name: measured.timings.get(it.name) for it in chosen}
    times = {name: timing.median_us for name, timing in found.items() if timing}
    return times.pop("deuteron"), times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all")
    parser.add_argument("--iter", type=float, default=150, metavar="MS", help="default: 150")
    options = parser.parse_args()
    lines = [[f"{torch.get_num_threads()} threads", "faster rival", "ours, ms", "ratio"]]
    ratios = []
    for name in options.ops or MEMORY_BOUND | PRODUCTS:
        for case in cases_of(name):
            ours, rivals = latencies_us(case, Budget(measure_ms=options.iter, min_rounds=7))
            rival = min(rivals, key=rivals.__getitem__)
            lines.append([str(case), rival, f"{ours / 1e3:.2f}", f"{rivals[rival] / ours:.2f}"])
            ratios += [rivals[rival] / ours] * (name in MEMORY_BOUND)
    print(aligned(lines, left_columns=2))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Memory-bound: {mean:.2f} in geometric mean, and at least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
