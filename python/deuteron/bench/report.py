"""Rows as tables and as CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .catalog import Selection, all_operators, variant_label
from .model import Operator, case_text, is_ours, shape_text
from .results import Row, by_case, case_key


@dataclass(frozen=True)
class Metric:
    field: str
    heading: str
    format: str
    meaning: str
    shown_for: Callable[[str], bool] = lambda implementation: True
    scale: float = 1

    def value_in(self, row: Row) -> Any:
        value = row.get(self.field)
        return value if value is None or self.scale == 1 else value * self.scale


METRICS = {
    "latency": Metric("latency_us", "us", ".1f", "the median time"),
    "spread": Metric("spread", "spread", ".1%", "the interquartile range over the median"),
    "ratio": Metric("ratio", "ratio", ".3f", "a rival's time over ours"),
    "speedup": Metric("speedup", "speedup", ".3f", "the baseline's time over this one"),
    "copy_share": Metric("copy_share", "of copy", ".3f", "a copy's time over ours", is_ours),
    "read_share": Metric("read_share", "of read", ".3f", "a plain read's time over ours", is_ours),
    "hw_roofline": Metric(
        "roofline_share",
        "of roofline",
        ".3f",
        "the least time by the measured ceilings, over this one",
    ),
    "peak_mem": Metric("peak_mb", "peak MB", ".1f", "the most memory beyond the inputs, in MB"),
    "gpu_peak_mem": Metric("peak_mb", "peak GB", ".4f", "the same in GB", scale=1e-3),
    "tflops": Metric("tflops", "TFLOP/s", ".4g", "from the least arithmetic"),
    "gbps": Metric("gbps", "GB/s", ".4g", "from the least bytes"),
    "tbps": Metric("gbps", "TB/s", ".4g", "the same in TB/s", scale=1e-3),
    "accuracy": Metric("correct", "right", "d", "1 if it passed the check"),
    "compile_time": Metric(
        "compile_s", "compile s", ".2f", "the first calls of all its candidates, in seconds"
    ),
    "best_config": Metric("tuning", "config", "s", "the candidate that won"),
}
DEFAULT_METRICS = ("latency", "copy_share", "read_share", "ratio")


def printable(text: str) -> str:
    """Without what would steer a terminal, or end a line."""
    return "".join(it if it.isprintable() else " " for it in text)


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    """A spreadsheet would run a cell that starts as a formula does, so that gets an apostrophe."""

    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        cell = printable(cell)
        return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) and cell != "-" else cell

    text = io.StringIO()
    csv.writer(text, delimiter=";", lineterminator="\n").writerows(map(inert, it) for it in lines)
    return text.getvalue().rstrip("\n")


def axes_of(op: str) -> str:
    return next((it.axes for it in all_operators() if it.name == op), "shape")


def columns_of(rows: Sequence[Row], metrics: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of an implementation and a metric that have something to show."""

    def has_value(name: str, metric: str) -> bool:
        values = {METRICS[metric].value_in(row) for row in rows if row["impl"] == name}
        if metric == "speedup" and not is_ours(name):
            values.discard(1)  # That of the baseline, over itself.
        return bool(values - {None, ""})

    return [
        (name, metric)
        for name in dict.fromkeys(row["impl"] for row in rows)
        for metric in metrics
        if METRICS[metric].shown_for(name)
        if metric == "latency" or has_value(name, metric)
    ]


def _cell(row: Row | None, metric: str, format_spec: str) -> str:
    value = METRICS[metric].value_in(row) if row else None
    if value is None:
        return "failed" if row and not row["correct"] else ""
    return value if isinstance(value, str) else format(value, format_spec)


def aligned(lines: Sequence[Sequence[str]], left_columns: int) -> str:
    lines = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
            if width
        ).rstrip()
        for line in lines
    )


def _table(op: str, mode: str, rows: Sequence[Row], metrics: Sequence[str]) -> str:
    columns = columns_of(rows, metrics)
    names = [name for name, _ in columns]
    lines = [
        [f"{op} {mode}", "", *(n if names.index(n) == i else "" for i, n in enumerate(names))],
        [axes_of(op), "", *(METRICS[metric].heading for _, metric in columns)],
    ]
    for (_, variant, _, shape), case in by_case(rows).items():
        cells = [_cell(case.get(name), metric, METRICS[metric].format) for name, metric in columns]
        lines.append([shape_text(shape), variant, *cells])
    notes = dict.fromkeys(f"{row['impl']}: {row['note']}" for row in rows if row.get("note"))
    return "\n".join([aligned(lines, left_columns=2), *map(printable, notes)])


def tables(rows: Sequence[Row], metrics: Sequence[str]) -> list[str]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["op"], row["mode"]), []).append(row)
    return [_table(op, mode, group, metrics) for (op, mode), group in groups.items()]


def as_csv(rows: Sequence[Row], metrics: Sequence[str]) -> str:
    columns = columns_of(rows, metrics)
    lines = [["op", "variant", "mode", "shape", *(f"{n}-{m}" for n, m in columns)]]
    for (op, variant, mode, shape), case in by_case(rows).items():
        cells = [_cell(case.get(name), metric, ".9g") for name, metric in columns]
        lines.append([op, variant, mode, shape_text(shape), *cells])
    return csv_text(lines)


def failures(rows: Iterable[Row]) -> list[str]:
    """A message for each row that is wrong or failed: ours in full, a rival's in one line."""
    messages = []
    for row in rows:
        if not row["correct"]:
            error = row.get("error") or "wrong result"
            detail = error if is_ours(row["impl"]) else error.splitlines()[0]
            messages.append(f"{row['impl']} failed on {case_text(case_key(row))}: {detail}")
    return messages


def _backward_origin(op: Operator) -> str:
    if op.backward is None:
        return ""
    by_hand = any(i.kernel and i.kernel.has_custom_backward for i in op.implementations)
    origin = "; backward written by hand" if by_hand else "; backward derived"
    return origin if op.backward.in_means else f"{origin}, not in the means"


def listing(selection: Selection, with_shapes: bool = True) -> str:
    """The operators, with their shapes of the selected set and all their implementations."""
    parts = []
    for op in selection.operators():
        names = ", ".join({i.name: i for v in op.variants for i in op.of(v).implementations})
        parts.append(f"{op.name} {op.mode} ({op.axes}{_backward_origin(op)}): {names}")
        for variant in op.variants if with_shapes else ():
            shapes = " ".join(map(shape_text, variant.shapes.get(selection.shapes, ())))
            dtype = str(variant.dtype).removeprefix("torch.")
            parts.append(f"  {variant_label(variant):16}{dtype:10}{shapes or '-'}")
    return "\n".join(parts)
