"""The tables of a report, apart from how they are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..catalog import all_operators
from ..model import FAMILIES, UNTUNED, case_text, shape_text
from ..results import Results, Row, by_case, case_key
from ..scores import (
    RATIO_CAP,
    CaseRows,
    counted,
    fastest_rival,
    mean_ratio,
    our_row,
    ratio_of,
    ratios_by_operator,
    rows_of,
)

MODES = {"fwd": "Forward", "bwd": "Backward", "fwd_bwd": "Forward and backward"}
TITLES = {
    "deuteron": "Deuteron",
    "eager": "Eager",
    "torch_compile": "torch.compile",
    "triton": "Triton",
    "helion": "Helion",
}
WORST_COUNT = 10
NOTHING = "-"


class Cell(NamedTuple):
    text: str
    is_bad: bool = False
    detail: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: Sequence[str]
    lines: Sequence[Sequence[Cell]]
    left_columns: int = 1


def modes_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows under the title of each mode."""
    modes = dict.fromkeys([*MODES, *(row["mode"] for row in rows)])
    groups = {MODES.get(it, it): [row for row in rows if row["mode"] == it] for it in modes}
    return {title: group for title, group in groups.items() if group}


def families_in(rows: Sequence[Row]) -> list[str]:
    named = {row["impl"]: row for row in rows}
    return [family for family in FAMILIES if rows_of(named, [family])]


def _ratio(ratio: float | None, detail: str = "") -> Cell:
    return Cell(NOTHING) if ratio is None else Cell(f"{ratio:.2f}", round(ratio, 2) < 1, detail)


def _means(rows: Sequence[Row]) -> Table:
    lines = []
    for title, group in modes_of(rows).items():
        for label, families in [
            *((TITLES[it], [it]) for it in FAMILIES),
            ("The best of them", FAMILIES),
        ]:
            by_operator = ratios_by_operator(counted(group), families)
            ratios = [ratio for each in by_operator.values() for ratio in each]
            counts = len(by_operator), len(ratios), sum(round(it, 2) < 1 for it in ratios)
            figures = _ratio(mean_ratio(group, families)), _ratio(min(ratios, default=None))
            lines.append([Cell(title), Cell(label), *figures, *(Cell(str(n)) for n in counts)])
    note = (
        "A ratio is a rival's time over ours, so above 1 Deuteron is faster. A mean is geometric, "
        f"with each ratio capped at {RATIO_CAP} and the same weight for each operator. Rivals that "
        "failed or are untuned do not count."
    )
    header = ["Pass", "Rival", "Mean", "Worst", "Operators", "Cases", "Losses"]
    return Table("Summary", note, header, lines, left_columns=2)


def _worst(rows: Sequence[Row]) -> Table:
    found = filter(None, (fastest_rival(case, FAMILIES) for case in by_case(rows).values()))
    lines: dict[tuple[str, str, str], list[Cell]] = {}
    for ratio, row in sorted(found, key=lambda pair: pair[0]):
        key = case_key(row)
        lines.setdefault(key[:3], [Cell(case_text(key)), Cell(row["impl"]), _ratio(ratio)])
    note = "Against the best rival of each. A variant has only its worst shape of each pass here."
    header = ["Case", "Rival", "Ratio"]
    return Table("The worst cases", note, header, list(lines.values())[:WORST_COUNT], 2)


def _tick(cases: Sequence[CaseRows], family: str) -> Cell:
    groups = [rows_of(case, [family]) for case in cases]
    if not any(groups):
        return Cell(NOTHING)
    right = [[row for row in group if row["correct"]] for group in groups]
    count = sum(map(bool, right))
    if count < len(cases):
        failed = any(group and not good for group, good in zip(groups, right, strict=True))
        return Cell(f"{count} of {len(cases)}", failed, "some failed" * failed)
    is_tuned = any(row.get("tuning") != UNTUNED for group in right for row in group)
    return Cell("yes" if is_tuned else UNTUNED)


def _coverage(rows: Sequence[Row]) -> Table:
    passes = ("fwd", "bwd")
    cases: dict[tuple[str, str], list[CaseRows]] = {}
    for (op, _, mode, _), case in by_case(rows).items():
        cases.setdefault((op, mode), []).append(case)
    known = {(op.name, op.mode) for op in all_operators() if op.mode in passes}
    entries = {(op.name, op.mode) for op in all_operators() if any(v.in_means for v in op.variants)}
    columns = [(mode, family) for mode in passes for family in TITLES]
    ticks = {
        op: [
            _tick(cases.get((op, mode), []), family)
            if (op, mode) in known | set(cases)
            else Cell("")
            for mode, family in columns
        ]
        for op in sorted({op for op, _ in (*known, *cases)})
    }
    totals = []
    for index, (mode, _) in enumerate(columns):
        names = [op for op in ticks if (op, mode) in entries]
        totals.append(
            Cell(f"{sum(ticks[op][index].text == 'yes' for op in names)} of {len(names)}")
        )
    note = '"yes" is right on every case that was run. The totals count the entries of the means.'
    header = ["Operator", *(f"{TITLES[family]} {mode}" for mode, family in columns)]
    lines = [[Cell(op), *cells] for op, cells in [*ticks.items(), ("All", totals)]]
    return Table("Coverage", note, header, lines)


def _against(case: CaseRows, family: str) -> Cell:
    if found := fastest_rival(case, [family]):
        ratio, row = found
        return _ratio(ratio, " ".join(filter(None, [row["impl"], row.get("tuning")])))
    for row in rows_of(case, [family]):
        if untuned := ratio_of(case, row):
            return Cell(f"({untuned:.2f} {UNTUNED})")
        if not row["correct"]:
            return Cell("failed", detail=row.get("error") or "")
    return Cell(NOTHING)


def _ours(row: Row | None) -> list[Cell]:
    formats = {"spread": ".0%", "roofline_share": ".2f", "peak_mb": ".0f", "compile_s": ".1f"}
    if row is None or not row["correct"] or not row["latency_us"]:
        first = Cell("failed", True, row.get("error") or "") if row else Cell(NOTHING)
        return [first, *[Cell("")] * len(formats)]
    latency = Cell(f"{row['latency_us']:.{int(row['latency_us'] < 100)}f}")
    return [
        latency,
        *(
            Cell("" if row.get(it) is None else format(row[it], spec))
            for it, spec in formats.items()
        ),
    ]


def _speeds(title: str, rows: Sequence[Row]) -> Table:
    families = families_in(rows)
    header = [
        "Operator",
        "Shape",
        "Deuteron, µs",
        "Spread",
        "Of roofline",
        "Peak MB",
        "Compiling, s",
    ]
    header += [TITLES[family] for family in families]
    lines = [
        [
            Cell(f"{op} {variant}".strip()),
            Cell(shape_text(shape)),
            *_ours(our_row(case)),
            *(_against(case, family) for family in families),
        ]
        for (op, variant, _, shape), case in by_case(rows).items()
    ]
    kept = [i for i in range(len(header)) if any(line[i].text for line in lines)]
    lines = [[line[i] for i in kept] for line in lines]
    return Table(
        title, "A rival's column is its time over ours.", [header[i] for i in kept], lines, 2
    )


def trend(history: Sequence[Results]) -> dict[str, list[float | None]]:
    """For each mode, the mean against eager of each run, over the cases that all of them have."""
    means: dict[str, list[float | None]] = {}
    for title in modes_of([row for results in history for row in results.rows]):
        runs = [modes_of(results.rows).get(title, []) for results in history]
        timed = [
            {k for k, it in by_case(run).items() if fastest_rival(it, ["eager"])} for run in runs
        ]
        common = set.intersection(*filter(None, timed)) if any(timed) else set()
        means[title] = [
            mean_ratio([row for row in run if case_key(row) in common], ["eager"]) for run in runs
        ]
    return means


def _trend(history: Sequence[Results]) -> Table:
    means = trend(history)
    lines = [
        [Cell(it.commit[:12]), Cell(it.device), *(_ratio(each[i]) for each in means.values())]
        for i, it in enumerate(history)
    ]
    note = "The mean ratio of eager, over the cases that all these runs have."
    return Table("Trend", note, ["Commit", "Device", *means], lines, 2)


def origin(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    text = f"Measured on {results.device}, at commit {results.commit[:12]}"
    return f"{text}, with {versions}." if versions else f"{text}."


def tables_of(history: Sequence[Results]) -> list[Table]:
    """Of the last run, and the trend if there are more."""
    rows = history[-1].rows
    tables = [_means(rows), _worst(rows), *([_trend(history)] if len(history) > 1 else [])]
    return [*tables, _coverage(rows), *(_speeds(*it) for it in modes_of(rows).items())]
