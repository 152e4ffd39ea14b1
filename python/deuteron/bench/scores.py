"""Ratios between the rows of a case, and their means."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from .catalog import all_operators
from .model import UNTUNED, in_family, is_ours
from .results import Row, by_case, case_key

RATIO_CAP = 3

CaseRows = Mapping[str, Row]


def is_timed(row: Row) -> bool:
    return bool(row["correct"] and row["latency_us"])


def our_row(case: CaseRows) -> Row | None:
    """The fastest that is right, or else any."""
    ours = [row for name, row in case.items() if is_ours(name)]
    return min(
        filter(is_timed, ours), key=lambda row: row["latency_us"], default=next(iter(ours), None)
    )


def ratio_of(case: CaseRows, rival: Row) -> float | None:
    """Its latency over ours, if both are right and were timed in the same rounds."""
    if "correct" not in rival:  # A caller of `mean_ratio` need give no more than the ratios.
        return rival.get("ratio")
    ours = our_row(case)
    if ours is None or not is_timed(ours) or not is_timed(rival):
        return None
    if not is_ours(rival["impl"]) and not rival.get("ratio", True):
        return None
    # A later run may have timed ours again, without this rival.
    return float(rival.get("ratio") or rival["latency_us"] / ours["latency_us"])


def rows_of(case: CaseRows, families: Sequence[str]) -> list[Row]:
    return [row for name, row in case.items() if any(in_family(name, it) for it in families)]


def fastest_rival(case: CaseRows, families: Sequence[str]) -> tuple[float, Row] | None:
    """With its ratio. One that is untuned, or that failed, does not count."""
    rivals = [row for row in rows_of(case, families) if row.get("tuning") != UNTUNED]
    pairs = [(ratio, row) for row in rivals if (ratio := ratio_of(case, row))]
    return min(pairs, key=lambda pair: pair[0], default=None)


def against_baseline(rows: Sequence[Row], baseline: str) -> list[Row]:
    """With speed-ups over `baseline`, where those that are stored refer to another."""
    cases = by_case(rows)

    def speedup_of(row: Row) -> float | None:
        case = cases[case_key(row)]
        bases = list(filter(is_timed, rows_of(case, [baseline])))
        base = min(bases, key=lambda it: it["latency_us"], default=None)
        if base is None or base.get("speedup") == 1:
            return row.get("speedup") if base else None
        above, below = ratio_of(case, base), ratio_of(case, row)
        return above / below if above and below else None

    return [row | {"speedup": speedup_of(row)} if row["correct"] else row for row in rows]


def counted(rows: Iterable[Row]) -> list[Row]:
    """Without the extras that the means leave out."""
    extras = {
        (op.name, v.name, op.mode) for op in all_operators() for v in op.variants if not v.in_means
    }
    return [r for r in rows if (r["op"], r["variant"].partition("+")[0], r["mode"]) not in extras]


def ratios_by_operator(
    rows: Iterable[Row], families: Sequence[str]
) -> dict[tuple[str, str], list[float]]:
    """By operator and mode."""
    ratios: dict[tuple[str, str], list[float]] = {}
    for (op, _, mode, _), case in by_case(rows).items():
        if found := fastest_rival(case, families):
            ratios.setdefault((op, mode), []).append(found[0])
    return ratios


def capped_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(min(ratio, RATIO_CAP) for ratio in ratios)


def mean_ratio(rows: Iterable[Row], families: Sequence[str]) -> float | None:
    """Our speed against each case's fastest rival of these families.

    The mean is geometric; each ratio is capped, and each operator has the same weight.
    """
    means = list(map(capped_mean, ratios_by_operator(counted(rows), families).values()))
    return statistics.geometric_mean(means) if means else None
