"""What a run comes to: mean ratios, the worst cases, and shares of the memory's bandwidth."""

from collections.abc import Iterable, Sequence

from .model import FAMILIES, PYTORCH, case_text, is_ours
from .report import aligned
from .results import Row, by_case, case_key
from .scores import RATIO_CAP as RATIO_CAP
from .scores import fastest_rival, mean_ratio

WORST_COUNT = 10


def _section(title: str, lines: Sequence[Sequence[str]], left_columns: int = 1) -> list[str]:
    indented = [[f"  {first}", *rest] for first, *rest in lines]
    return [f"{title}:\n{aligned(indented, left_columns)}"] if lines else []


def _means(rows: Sequence[Row]) -> list[str]:
    groups: dict[str, Sequence[str]] = {family: [family] for family in FAMILIES}
    groups["the fastest of eager and torch_compile"] = PYTORCH
    if mean_ratio(rows, ["triton", "helion"]):
        groups["the fastest of all"] = FAMILIES
    means = {label: mean_ratio(rows, families) for label, families in groups.items()}
    lines = [[label, f"{mean:.3f}"] for label, mean in means.items() if mean]
    title = "Mean ratio of a rival's time to ours (above 1, Deuteron is faster)"
    cases = by_case(rows).values()
    if missing := sum(fastest_rival(case, FAMILIES) is None for case in cases):
        title += f", without {missing} of {len(cases)} cases that have no ratio"
    return _section(title, lines)


def _worst(rows: Sequence[Row]) -> list[str]:
    rivals = filter(None, (fastest_rival(case, PYTORCH) for case in by_case(rows).values()))
    lines = [
        [case_text(case_key(row)), row["impl"], f"{ratio:.3f}"]
        for ratio, row in sorted(rivals, key=lambda pair: pair[0])[:WORST_COUNT]
    ]
    return _section("The worst cases against eager and torch_compile", lines, left_columns=2)


def _shares(title: str, rows: Iterable[Row], field: str) -> list[str]:
    ours = [row for row in rows if is_ours(row["impl"]) and row.get(field)]
    ours.sort(key=lambda row: row[field])
    return _section(title, [[case_text(case_key(row)), f"{row[field]:.3f}"] for row in ours])


def _largest_shapes(rows: Sequence[Row]) -> Iterable[Row]:
    """Our row that moves the most bytes, for each variant."""

    def moved(row: Row) -> float:
        return (row.get("gbps") or 0) * (row["latency_us"] or 0)

    ours = sorted((row for row in rows if is_ours(row["impl"])), key=moved)
    return {case_key(row)[:3]: row for row in ours}.values()


def sections(rows: Sequence[Row]) -> list[str]:
    """The means; and the rest where there are too many tables to take in, of several operators."""
    if len({row["op"] for row in rows}) < 2:
        return _means(rows)
    largest = _largest_shapes(rows)
    return [
        *_shares("Share of a copy's bandwidth, on the largest shapes", largest, "copy_share"),
        *_shares("Share of a plain read's bandwidth", rows, "read_share"),
        *_worst(rows),
        *_means(rows),
    ]
