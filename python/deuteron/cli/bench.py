"""Check the operators, and time them beside eager PyTorch, torch.compile and Triton."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ._arguments import at_least, choose_device

if TYPE_CHECKING:
    from deuteron.bench.catalog import Selection
    from deuteron.bench.results import Row


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_names(flag: str, help: str) -> None:
        parser.add_argument(
            flag, type=_names, action="extend", default=[], metavar="A,B", help=help
        )

    add = parser.add_argument
    add("--list", action="store_true", help="list operators, variants, shapes and implementations")
    add_names("--op", "operators (default: all)")
    add_names("--variant", "variants; the unnamed one is 'default' (default: all)")
    add_names("--only", "implementations, or families of them: deuteron,eager,torch_compile,triton")
    add("--mode", choices=["fwd", "bwd", "fwd_bwd"], default="fwd", help="default: fwd")
    add("--device", "-d", choices=["cuda", "cpu"], help="default: cuda, if there is a GPU")
    add(
        "--shapes",
        choices=["tiny", "aligned", "suite", "sweep"],
        help="default: suite on a GPU, tiny on a CPU",
    )
    add("--input-id", type=int, default=0, metavar="I", help="first shape; -1 is the largest")
    add("--num-inputs", type=at_least(1, int), metavar="N", help="how many shapes (default: all)")
    add("--warmup", type=at_least(0, float), default=25, metavar="MS", help="default: 25")
    add("--iter", type=at_least(0, float), default=100, metavar="MS", help="default: 100")
    add("--jobs", type=at_least(1, int), metavar="N", help="worker processes (default: cores)")
    add_names(
        "--metrics",
        "latency,copy_share,read_share,ratio (the default),speedup,accuracy,spread,tflops,gbps,"
        "peak_mem",
    )
    add("--csv", action="store_true", help="print CSV, separated by semicolons")
    add("--results", type=Path, metavar="FILE", help="save rows here, and skip those that it has")
    add("--commit", help="record this commit, in a copy of the source that has no Git history")
    add(
        "--merge",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="measure nothing: print these results files, and add them to --results",
    )


def _selection(options: argparse.Namespace) -> Selection:
    from deuteron.bench.catalog import Selection

    device = choose_device(options.device)
    shapes = options.shapes or ("suite" if device == "cuda" else "tiny")
    selection = Selection(
        device=device,
        shapes=shapes,
        mode=options.mode,
        ops=options.op,
        variants=options.variant,
        only=options.only,
        first_input=options.input_id,
        input_count=options.num_inputs,
    )
    if (device, shapes) == ("cpu", "tiny") and not options.only and not options.list:
        # Minutes of compiling would only measure the cost of its guards.
        print("torch_compile is left out of tiny CPU runs; --only adds it", file=sys.stderr)
        return dataclasses.replace(selection, only=["deuteron", "eager"])
    return selection


def _measure(options: argparse.Namespace) -> tuple[str, list[Row]]:
    from deuteron.bench import provenance, runner, timing, workers

    selection = _selection(options)
    results = provenance.empty_results(selection.device, options.commit)
    budget = timing.Budget(options.warmup, options.iter)
    jobs = options.jobs or workers.default_workers()
    return results.device, runner.run(selection, results, options.results, budget, jobs)


def _merge(options: argparse.Namespace) -> tuple[str, list[Row]]:
    from deuteron.bench.results import load, save

    *earlier, last = options.merge
    merged = load(last)
    for path in reversed(earlier):
        merged.merge(load(path), path)
    if options.results:
        merged = save(merged, options.results)
    return merged.device, merged.rows


def run(options: argparse.Namespace) -> int:
    from deuteron.bench import catalog, report, summary
    from deuteron.bench.model import is_ours

    if options.list:
        print(report.listing(_selection(options)))
        return 0
    metrics = options.metrics or report.DEFAULT_METRICS
    catalog.require_known("metric", metrics, report.METRICS)
    device, rows = _merge(options) if options.merge else _measure(options)
    if options.csv:
        print(report.as_csv(rows, metrics), flush=True)
    else:
        parts = [device, *report.tables(rows, metrics), *summary.sections(rows)]
        print("\n\n".join(parts), flush=True)
    for message in report.failures(rows):
        print(message, file=sys.stderr)
    return int(any(is_ours(row["impl"]) and not row["correct"] for row in rows))
