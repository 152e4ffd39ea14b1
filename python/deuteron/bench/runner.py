"""Runs a selection: compiles ahead, then measures case by case, and saves rows as they come."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from tqdm import tqdm

from deuteron import Error

from . import roofline
from .catalog import Selection
from .conditions import USUAL, Conditions
from .measure import COPY, READ, Measurements, measure_case
from .model import Case, Implementation, in_family, is_ours
from .results import Results, Row, by_case, case_key, save
from .timing import Budget
from .workers import Pool

Work = list[tuple[Case, list[Implementation]]]


def _check_of(conditions: Conditions) -> str | None:
    return conditions.tolerance and "atol {!r}, rtol {!r}".format(*conditions.tolerance)


def _still_to_time(wanted: list[Implementation], stored: Mapping[str, Row]) -> list[Implementation]:
    """Nothing if the case is complete; else all, since a ratio needs both sides from one run.

    A rival that has failed is not tried again, but we are.
    """
    failed = {name for name, row in stored.items() if not row["correct"]}
    remaining = [i for i in wanted if is_ours(i.name) or i.name not in failed]
    complete = all(i.name in stored and i.name not in failed for i in remaining)
    if complete and any(is_ours(i.name) for i in remaining):
        complete = all(stored[i.name].get("ratio") for i in remaining if not is_ours(i.name))
    return [] if complete else remaining


def _quotient(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or not denominator:
        return None
    return float(f"{numerator / denominator:.6g}")


def _rows(
    case: Case, measured: Measurements, baseline: str, ceilings: Mapping[str, float]
) -> list[Row]:
    latency = {name: timing.median_us for name, timing in measured.timings.items()}
    copy_us, read_us = latency.pop(COPY, None), latency.pop(READ, None)
    notes = {i.name: i.note for i in case.operator.implementations}
    ours_us = min((us for name, us in latency.items() if is_ours(name)), default=None)
    base_us = min((us for name, us in latency.items() if in_family(name, baseline)), default=None)
    op, variant, mode, shape = case.key
    identity: Row = {"op": op, "variant": variant, "mode": mode, "shape": list(shape)}
    cost, least_us = case.cost(), roofline.floor_us(case, ceilings)
    timed = [
        identity
        | {
            "impl": name,
            "latency_us": round(us, 3),
            "correct": True,
            "spread": round(measured.timings[name].spread, 4),
            "samples": measured.timings[name].samples,
            "tuning": measured.tunings[name],
            "tflops": _quotient(cost.flops / 1e6, us),
            "gbps": _quotient(cost.bytes / 1e3, us),
            "copy_share": _quotient(copy_us, us),
            "read_share": _quotient(read_us, us),
            "peak_mb": _quotient(measured.peak_bytes.get(name), 1e6),
            "roofline_share": _quotient(least_us, us),
            "compile_s": round(measured.compile_seconds[name], 3),
            "note": notes[name],
            "speedup": _quotient(base_us, us),
            "ratio": None if is_ours(name) else _quotient(us, ours_us),
        }
        for name, us in latency.items()
    ]
    failed = [
        identity | {"impl": name, "latency_us": None, "correct": False, "error": error}
        for name, error in measured.errors.items()
    ]
    return [*timed, *failed]


def _progress(total: int, what: str) -> tqdm:
    # A log gets a line now and then; a terminal gets a live bar.
    interval_s = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=what, unit="", mininterval=interval_s, dynamic_ncols=True)


def _in_this_process(
    work: Work, device: str, budget: Budget, conditions: Conditions
) -> Iterator[Measurements]:
    for case, chosen in work:
        try:
            yield measure_case(case, chosen, device, budget, str, conditions)
        except torch.AcceleratorError as error:
            raise Error(f"the GPU faulted while {case} was timed: {error}") from None


@contextlib.contextmanager
def _measurements(
    work: Work, device: str, budget: Budget, workers: int, conditions: Conditions
) -> Iterator[Iterator[Measurements]]:
    if workers == 1 or not work:
        yield _in_this_process(work, device, budget, conditions)
        return
    with contextlib.closing(Pool(work, device, workers, conditions)) as pool:
        with _progress(len(work), "compiling") as bar:
            for _ in pool.compile():
                bar.update()
        yield pool.measure(budget)


def run(
    selection: Selection,
    results: Results,
    path: Path | None,
    budget: Budget,
    workers: int,
    conditions: Conditions = USUAL,
) -> list[Row]:
    """The selection's rows. `results` says who measures; rows already in `path` are kept."""
    cases = selection.cases()
    held = save(results, path) if path else dataclasses.replace(results)
    check = _check_of(conditions)
    stored = by_case(row for row in held.rows if row.get("check") == check)
    wanted = [(case, selection.implementations(case.operator)) for case in cases]
    work = [(case, _still_to_time(chosen, stored.get(case.key, {}))) for case, chosen in wanted]
    work = [(case, chosen) for case, chosen in work if chosen]
    if len(work) < len(cases):
        print(f"{path} already has {len(cases) - len(work)} of {len(cases)} cases", file=sys.stderr)
    for message in selection.absences():
        print(message, file=sys.stderr)
    if work:
        ceilings = held.ceilings or roofline.ceilings(selection.device)
        results = dataclasses.replace(results, ceilings=ceilings)

    with (
        _measurements(work, selection.device, budget, workers, conditions) as measurements,
        _progress(len(work), "measuring") as bar,
    ):
        for case, _ in work:
            bar.set_postfix_str(str(case), refresh=sys.stderr.isatty())
            measured = next(measurements)
            rows = _rows(case, measured, conditions.baseline, results.ceilings)
            rows = [row | {"check": check} for row in rows] if check else rows
            held.add(rows)
            if path:
                save(dataclasses.replace(results, rows=rows), path)
            if measured.device_lost:
                name, error = measured.errors.popitem()
                raise Error(
                    f"{name} faulted on {case}, so this process cannot use the GPU: {error}\n"
                    "help: with --jobs 2 or more, a fault ends only one worker process"
                )
            bar.update()

    order = [(case.key, i.name) for case, chosen in wanted for i in chosen]
    found = {(case_key(row), row["impl"]): row for row in held.rows}
    return [found[key] for key in order]
