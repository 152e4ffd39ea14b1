"""Check the operators, and time them beside eager PyTorch, torch.compile and Triton."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deuteron import Config, Error

from ._arguments import choose_device, write_text
from ._bench_flags import add_arguments

if TYPE_CHECKING:
    from deuteron.bench.catalog import Selection
    from deuteron.bench.conditions import Conditions
    from deuteron.bench.results import Row

__all__ = ["add_arguments", "run"]


def _operators_and_mode(options: argparse.Namespace) -> tuple[list[str], str]:
    from deuteron.bench.catalog import LIGER

    mode = options.mode.removesuffix("_no_grad")
    names = [name.removesuffix("-bwd") for name in options.op]
    backwards = [name.endswith("-bwd") for name in options.op]
    if any(backwards) and not all(backwards):
        raise Error(
            "--op names both forwards and backwards\nhelp: run them in turn, with one --results"
        )
    if options.op_collection == "liger":
        names += LIGER
    return names, "bwd" if any(backwards) else mode


def _configs(options: argparse.Namespace) -> list[Config]:
    return [Config.from_json(text) for text in options.config]


def _selection(options: argparse.Namespace) -> Selection:
    from deuteron.bench.catalog import Selection
    from deuteron.bench.configured import name_of

    device = choose_device(options.device)
    shapes = options.shapes or ("suite" if device == "cuda" else "tiny")
    ops, mode = _operators_and_mode(options)
    by_prefix = options.only_match_mode == "prefix-with-baseline"
    implied = [*[options.baseline] * by_prefix, *map(name_of, _configs(options))]
    selection = Selection(
        device=device,
        shapes=shapes,
        mode=mode,
        ops=ops,
        variants=options.variant,
        only=options.only and options.only + implied,
        first_input=options.input_id,
        input_count=options.num_inputs,
        skip=options.skip,
        by_prefix=by_prefix,
        precision=options.precision,
        spreads_inputs=options.input_sample_mode == "equally-spaced-k",
        shard=options.input_shard or (1, 1),
    )
    is_listing = options.list or options.list_backends
    if (device, shapes) == ("cpu", "tiny") and not options.only and not is_listing:
        # Minutes of compiling would only measure the cost of its guards.
        print("torch_compile is left out of tiny CPU runs; --only adds it", file=sys.stderr)
        return dataclasses.replace(selection, skip=[*options.skip, "torch_compile"])
    return selection


def _conditions(options: argparse.Namespace, selection: Selection) -> Conditions:
    from deuteron.bench.conditions import Conditions
    from deuteron.bench.results import case_key, load

    if (options.atol is None) != (options.rtol is None):
        raise Error("--atol and --rtol go together\nhelp: give both, or neither")
    if options.cudagraph and selection.device != "cuda":
        raise Error("--cudagraph needs a GPU\nhelp: leave it out")
    selection.require_implementations([options.baseline])
    earlier = [row for path in options.tuned_from for row in load(path).rows]
    return Conditions(
        cuda_graphs=options.cudagraph,
        no_grad=options.mode == "fwd_no_grad",
        baseline=options.baseline,
        tolerance=None if options.atol is None else (options.atol, options.rtol),
        tunings={(case_key(it), it["impl"]): it["tuning"] for it in earlier if it.get("tuning")},
    )


def _measure(options: argparse.Namespace) -> tuple[str, list[Row]]:
    from deuteron.bench import provenance, runner, timing, workers

    selection = _selection(options)
    conditions = _conditions(options, selection)
    results = provenance.empty_results(selection.device, options.commit)
    results.device += " (CUDA graphs)" * options.cudagraph  # Such times do not mix with others.
    budget = timing.Budget(options.warmup, options.iter)
    jobs = max(options.jobs or workers.default_workers(), 1 + options.isolate)
    return results.device, runner.run(selection, results, options.results, budget, jobs, conditions)


def _merge(options: argparse.Namespace) -> tuple[str, list[Row]]:
    from deuteron.bench.results import load, save

    *earlier, last = options.merge
    merged = load(last)
    for path in reversed(earlier):
        merged.merge(load(path), path)
    if options.results:
        merged = save(merged, options.results)
    return merged.device, merged.rows


def _earlier_records(options: argparse.Namespace) -> list[Any]:
    if not options.append_to_output:
        return []
    path = options.output
    try:
        if not path or path.suffix != ".json":
            raise ValueError("--output names no .json file")
        records = json.loads(path.read_bytes()) if path.exists() else []
        if not isinstance(records, list):
            raise ValueError(f"{path} holds no list")
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot append: {error}\nhelp: leave out --append-to-output") from None
    return records


def _write_files(
    options: argparse.Namespace, device: str, rows: list[Row], metrics: list[str]
) -> None:
    from deuteron.bench import tritonbench

    def table(some: list[Row], as_csv: bool) -> str:
        if as_csv:
            return tritonbench.as_csv(some, metrics, options.baseline)
        return json.dumps(tritonbench.as_json(some, metrics, options.baseline), indent=2)

    files: dict[Path, str] = {}
    if options.output and options.output.suffix == ".json":
        records = _earlier_records(options) + tritonbench.as_dashboard(rows, device)
        files[options.output] = json.dumps(records, indent=2)
    elif options.output:
        files[options.output] = table(rows, as_csv=True)
    if options.output_json:
        files[options.output_json] = table(rows, as_csv=False)
    for op in dict.fromkeys(row["op"] for row in rows if options.output_dir):
        name = "".join(it if it.isalnum() else "_" for it in op) + (
            ".csv" if options.csv else ".json"
        )
        files[options.output_dir / name] = table([it for it in rows if it["op"] == op], options.csv)
    for path, text in files.items():
        write_text(path, text, spared=filter(None, [options.results, *(options.merge or ())]))


def _run(options: argparse.Namespace) -> int:
    from deuteron.bench import catalog, report, scores, summary
    from deuteron.bench.model import is_ours

    if options.list_metrics:
        print(report.aligned([[name, it.meaning] for name, it in report.METRICS.items()], 2))
        return 0
    if options.list or options.list_backends:
        print(report.listing(_selection(options), with_shapes=options.list))
        return 0
    metrics = options.metrics or list(report.DEFAULT_METRICS)
    catalog.require_known("metric", metrics, report.METRICS)
    _earlier_records(options)  # So that no run is spent on a file that is refused.
    device, rows = _merge(options) if options.merge else _measure(options)
    rows = scores.against_baseline(rows, options.baseline)
    if options.csv and not options.skip_print:
        print(report.as_csv(rows, metrics), flush=True)
    elif not options.skip_print:
        sections = [] if options.simple_output else summary.sections(rows)
        print(
            "\n\n".join([report.printable(device), *report.tables(rows, metrics), *sections]),
            flush=True,
        )
    for message in report.failures(rows):
        print(message, file=sys.stderr)
    _write_files(options, device, rows, metrics)
    return int(any(is_ours(row["impl"]) and not row["correct"] for row in rows))


def run(options: argparse.Namespace) -> int:
    from deuteron.bench import configured, plugins

    paths = [*plugins.named_in_environment(), *map(os.path.abspath, options.plugin)]
    for_workers = {
        plugins.VARIABLE: os.pathsep.join(paths),
        configured.VARIABLE: configured.as_text(_configs(options)),
    }
    before = {name: os.environ.get(name, "") for name in for_workers}
    os.environ.update(for_workers)
    try:
        return _run(options)
    finally:
        os.environ.update(before)
