"""Times the first call of each operator, in a fresh process with empty caches.

The clock starts after the imports, with the CUDA context and the inputs made, and stops when the
result is ready. The shape is the large one of the suite on a GPU, and the tiny one on a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from deuteron import Error
from deuteron.bench.catalog import Selection
from deuteron.bench.model import Case
from deuteron.bench.report import aligned


def time_first_call(case: Case, device: str) -> dict[str, float]:
    kernel, args = case.kernel, case.inputs(device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    kernel(*args)
    synchronize()
    total = time.perf_counter() - start
    times = kernel.bind(args).compile()
    return {"total": total, "passes": times.passes_seconds, "native": times.native_seconds}


def in_fresh_process(index: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        # The second variable keeps NVRTC from answering out of the driver's own cache.
        environment = os.environ | {"DEUTERON_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        command = [sys.executable, __file__, *sys.argv[1:], "--case", str(index)]
        child = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(child.returncode)
    return json.loads(child.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all")
    parser.add_argument("--all-variants", action="store_true", help="not only the first of each")
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    device, shapes = ("cuda", "suite") if torch.cuda.is_available() else ("cpu", "tiny")
    cases = Selection(device, shapes, ops=options.ops, only=["deuteron"], first_input=-1).cases()
    if not options.all_variants:
        cases = [case for case in cases if case.variant is case.operator.variants[0]]
    if options.case is not None:
        print(json.dumps(time_first_call(cases[options.case], device)))
        return
    lines = [[f"first call on {device}", "total ms", "our passes ms", "native compiler ms"]]
    for index, case in enumerate(cases):
        seconds = in_fresh_process(index)
        lines.append([str(case), *(f"{value * 1e3:.1f}" for value in seconds.values())])
    print(aligned(lines, left_columns=1))


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
