"""Regressions between two runs.

Times differ from card to card and from hour to hour, so what is compared is our ratio to a rival
that was timed in the same rounds: eager, or torch.compile where there is no eager.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..model import PYTORCH, case_text, is_ours
from ..results import Results, Row, by_case
from ..scores import CaseRows, fastest_rival, our_row

THRESHOLD = 0.11  # Well above the 7% within which most ratios repeat on an H100.
JITTER_US = 1.5  # A short call moves by up to 1.2 between runs, however many samples they take.
STANDARD_ERRORS = 3
MEDIAN_ERROR = 0.93  # Of the interquartile range, over the root of the number of samples.
FEWEST_FOR_A_MEAN = 10
MEAN_SHARE = 0.4  # Of the threshold, for the mean of many cases, in which noise cancels.


@dataclass(frozen=True)
class Change:
    name: str
    old: float
    new: float
    allowed: float
    """The slowdown that could be noise."""

    @property
    def slowdown(self) -> float:
        return self.old / self.new - 1


@dataclass
class Comparison:
    changes: list[Change] = field(default_factory=list)
    mean: Change | None = None
    broken: list[str] = field(default_factory=list)
    """Cases that are wrong now, and were not."""
    skipped: list[str] = field(default_factory=list)
    """Cases of the old run that have no ratio to the same rival in both."""

    def regressions(self) -> list[Change]:
        found = [it for it in (*self.changes, self.mean) if it and it.slowdown > it.allowed]
        return sorted(found, key=lambda it: -it.slowdown)

    def gains(self) -> list[Change]:
        found = [it for it in self.changes if it.new / it.old - 1 > it.allowed]
        return sorted(found, key=lambda it: it.slowdown)


def _noise(rows: Sequence[Row | None]) -> float:
    """The standard error of a quotient of their medians."""
    errors = (
        MEDIAN_ERROR * (it.get("spread") or 0) / math.sqrt(it.get("samples") or 1)
        for it in rows
        if it
    )
    return math.hypot(*errors)


def _changes(name: str, old: CaseRows, new: CaseRows, threshold: float) -> Iterator[Change]:
    for family in PYTORCH:
        before, after = fastest_rival(old, [family]), fastest_rival(new, [family])
        if before and after and (ours := our_row(old)):
            noise = STANDARD_ERRORS * _noise([before[1], after[1], ours, our_row(new)])
            jitter = JITTER_US / ours["latency_us"]
            yield Change(name, before[0], after[0], max(threshold, noise, jitter))


def _is_broken(case: CaseRows) -> bool:
    return any(is_ours(name) and not row["correct"] for name, row in case.items())


def compare(old: Results, new: Results, threshold: float = THRESHOLD) -> Comparison:
    comparison = Comparison()
    old_cases, new_cases = by_case(old.rows), by_case(new.rows)
    for key in old_cases | new_cases:
        name, before, after = case_text(key), old_cases.get(key, {}), new_cases.get(key, {})
        if _is_broken(after) and not _is_broken(before):
            comparison.broken.append(name)
        elif change := next(_changes(name, before, after, threshold), None):
            comparison.changes.append(change)
        elif before:
            comparison.skipped.append(name)
    if len(changes := comparison.changes) >= FEWEST_FOR_A_MEAN:
        was = statistics.geometric_mean(it.old for it in changes)
        now = statistics.geometric_mean(it.new for it in changes)
        logs = [math.log(it.old / it.new) for it in changes]
        noise = STANDARD_ERRORS * statistics.stdev(logs) / math.sqrt(len(logs))
        comparison.mean = Change("the mean of all", was, now, max(MEAN_SHARE * threshold, noise))
    return comparison
