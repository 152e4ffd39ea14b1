"""Rows as tables and as CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .catalog import Selection, all_operators, variant_label
from .model import Operator, case_text, in_family, is_ours, shape_text
from .results import Row, by_case, case_key


@dataclass(frozen=True)
class Metric:
    field: str
    heading: str
    format: str
    shown_for: Callable[[str], bool] = lambda implementation: True


METRICS = {
    "latency": Metric("latency_us", "us", ".1f"),
    "spread": Metric("spread", "spread", ".1%"),
    "ratio": Metric("ratio", "ratio", ".3f"),
    "speedup": Metric("speedup", "speedup", ".3f", lambda name: not in_family(name, "eager")),
    "copy_share": Metric("copy_share", "of copy", ".3f", is_ours),
    "read_share": Metric("read_share", "of read", ".3f", is_ours),
    "peak_mem": Metric("peak_mb", "peak MB", ".1f"),
    "tflops": Metric("tflops", "TFLOP/s", ".4g"),
    "gbps": Metric("gbps", "GB/s", ".4g"),
    "accuracy": Metric("correct", "right", "d"),
}
DEFAULT_METRICS = ("latency", "copy_share", "read_share", "ratio")


def _columns(rows: Sequence[Row], metrics: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of an implementation and a metric that have something to show."""
    return [
        (name, metric)
        for name in dict.fromkeys(row["impl"] for row in rows)
        for metric in metrics
        if METRICS[metric].shown_for(name)
        if metric == "latency"
        or any(row["impl"] == name and row.get(METRICS[metric].field) is not None for row in rows)
    ]


def _cell(row: Row | None, metric: str, format_spec: str) -> str:
    value = row.get(METRICS[metric].field) if row else None
    if value is None:
        return "failed" if row and not row["correct"] else ""
    return format(value, format_spec)


def aligned(lines: Sequence[Sequence[str]], left_columns: int) -> str:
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
    columns = _columns(rows, metrics)
    names = [name for name, _ in columns]
    axes = next((o.axes for o in all_operators() if o.name == op), "shape")
    lines = [
        [f"{op} {mode}", "", *(n if names.index(n) == i else "" for i, n in enumerate(names))],
        [axes, "", *(METRICS[metric].heading for _, metric in columns)],
    ]
    for (_, variant, _, shape), case in by_case(rows).items():
        cells = [_cell(case.get(name), metric, METRICS[metric].format) for name, metric in columns]
        lines.append([shape_text(shape), variant, *cells])
    notes = dict.fromkeys(f"{row['impl']}: {row['note']}" for row in rows if row.get("note"))
    return "\n".join([aligned(lines, left_columns=2), *notes])


def tables(rows: Sequence[Row], metrics: Sequence[str]) -> list[str]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["op"], row["mode"]), []).append(row)
    return [_table(op, mode, group, metrics) for (op, mode), group in groups.items()]


def as_csv(rows: Sequence[Row], metrics: Sequence[str]) -> str:
    columns = _columns(rows, metrics)
    text = io.StringIO()
    writer = csv.writer(text, delimiter=";", lineterminator="\n")
    writer.writerow(["op", "variant", "mode", "shape", *(f"{n}-{m}" for n, m in columns)])
    for (op, variant, mode, shape), case in by_case(rows).items():
        cells = [_cell(case.get(name), metric, ".9g") for name, metric in columns]
        writer.writerow([op, variant, mode, shape_text(shape), *cells])
    return text.getvalue().rstrip("\n")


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


def listing(selection: Selection) -> str:
    """The operators, with their shapes of the selected set and all their implementations."""
    parts = []
    for op in selection.operators():
        names = ", ".join({i.name: i for v in op.variants for i in op.of(v).implementations})
        parts.append(f"{op.name} {op.mode} ({op.axes}{_backward_origin(op)}): {names}")
        for variant in op.variants:
            shapes = " ".join(map(shape_text, variant.shapes.get(selection.shapes, ())))
            dtype = str(variant.dtype).removeprefix("torch.")
            parts.append(f"  {variant_label(variant):16}{dtype:10}{shapes or '-'}")
    return "\n".join(parts)
