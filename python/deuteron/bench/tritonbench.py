"""Rows in the forms that TritonBench and Helion's dashboard write."""

import statistics
from collections.abc import Sequence
from typing import Any

from .model import in_family
from .report import METRICS, axes_of, columns_of, csv_text
from .results import Row, by_case
from .scores import CaseRows, is_timed, rows_of

# The prefix of each family's metrics on the dashboard.
DASHBOARD_FAMILIES = ("deuteron", "helion", "triton", "torch_compile")


def by_operator(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["op"], row["mode"]), []).append(row)
    return groups


def _x_value(variant: str, shape: Sequence[int]) -> str:
    text = str(shape[0]) if len(shape) == 1 else str(tuple(shape))
    return f"{text} {variant}".strip()


def _value(row: Row | None, metric: str) -> Any:
    """TritonBench's latencies are in milliseconds."""
    if row is None:
        return "not supported"
    if metric == "accuracy":
        return int(row["correct"])
    if not row["correct"]:
        error = row.get("error") or "wrong result"
        return "CUDA OOM" if "out of memory" in error else error.splitlines()[0]
    value = METRICS[metric].value_in(row)
    return value / 1e3 if metric == "latency" and value else value


def _table(
    rows: Sequence[Row], metrics: Sequence[str], baseline: str
) -> tuple[list[tuple[str, str]], dict[str, list[Any]]]:
    """The columns, and the cells of each input; the last line is the arithmetic mean."""
    columns = [
        (name, metric)
        for name, metric in columns_of(rows, metrics)
        if not (in_family(name, baseline) and metric in ("speedup", "accuracy"))
    ]
    columns.sort(key=lambda column: not in_family(column[0], baseline))
    lines = {
        _x_value(variant, shape): [_value(case.get(name), metric) for name, metric in columns]
        for (_, variant, _, shape), case in by_case(rows).items()
    }
    numbers = (
        [it for it in cells if isinstance(it, int | float)]
        for cells in zip(*lines.values(), strict=True)
    )
    return columns, lines | {"average": [statistics.fmean(it) if it else None for it in numbers]}


def as_csv(rows: Sequence[Row], metrics: Sequence[str], baseline: str) -> str:
    """A table for each operator."""
    tables = []
    for (op, _), group in by_operator(rows).items():
        columns, lines = _table(group, metrics, baseline)
        label = f"({', '.join(axes_of(op).split(' x '))})"
        header = [label, *(f"{name}-{metric}" for name, metric in columns)]
        tables.append(csv_text([header, *([x, *cells] for x, cells in lines.items())]))
    return "\n\n".join(tables)


def as_json(rows: Sequence[Row], metrics: Sequence[str], baseline: str) -> dict[str, Any]:
    flat = {}
    for (op, mode), group in by_operator(rows).items():
        columns, lines = _table(group, metrics, baseline)
        for x, cells in lines.items():
            for (name, metric), cell in zip(columns, cells, strict=True):
                key = f"[{name}]-{metric}-avg" if x == "average" else f"[x_{x}-{name}]_{metric}"
                flat[f"tritonbench_{op}_{mode}{key}"] = cell
    return flat


def _dashboard_values(case: CaseRows, family: str) -> dict[str, float]:
    """0 stands for what is absent or failed."""
    timed = filter(is_timed, rows_of(case, [family]))
    row = min(timed, key=lambda it: it["latency_us"], default={})
    values = {"speedup": row.get("speedup") or 0.0, "accuracy": float(bool(row))}
    if family in ("deuteron", "helion"):
        values["latency_ms"] = row.get("latency_us", 0) / 1e3
        values["compile_time_s"] = row.get("compile_s") or 0.0
    return values


def as_dashboard(rows: Sequence[Row], device: str) -> list[dict[str, Any]]:
    """A record for each operator and metric."""
    records = []
    for (op, mode), group in by_operator(rows).items():
        cases = by_case(group)
        for family in DASHBOARD_FAMILIES:
            if not any(in_family(row["impl"], family) for row in group):
                continue
            values = [_dashboard_values(case, family) for case in cases.values()]
            records += [
                {
                    "benchmark": {
                        "name": "Helion Benchmark",
                        "extra_info": {"device": device, "backend": "deuteron"},
                    },
                    "model": {"name": op if mode == "fwd" else f"{op}-{mode}"},
                    "metric": {
                        "name": f"{family}_{metric}",
                        "benchmark_values": [it[metric] for it in values],
                    },
                    "shape": [_x_value(key[1], key[3]) for key in cases],
                }
                for metric in values[0]
            ]
    return records
