"""Compare two results files, and fail if Deuteron got slower or wrong."""

import argparse
import sys
from pathlib import Path

from deuteron import Error

from ._arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument(
        "--threshold",
        type=at_least(0, float),
        metavar="PERCENT",
        help="the least slowdown of one case that counts (default: 11)",
    )


def run(options: argparse.Namespace) -> int:
    from deuteron.bench.report import aligned, printable
    from deuteron.bench.results import load
    from deuteron.bench.scoreboard.compare import THRESHOLD, compare

    old, new = load(options.old), load(options.new)
    found = compare(old, new, THRESHOLD if options.threshold is None else options.threshold / 100)
    if not found.changes and not found.broken:
        raise Error(
            f"{options.old} and {options.new} have no case that was timed beside a rival in both\n"
            "help: run the same cases, with eager"
        )
    if old.device != new.device:
        print(printable(f"The devices differ: {old.device}, and {new.device}."), file=sys.stderr)
    regressions = found.regressions()
    for title, changes in {"Slower": regressions, "Faster": found.gains()}.items():
        lines = [
            [it.name, f"{it.old:.3f}", f"{it.new:.3f}", f"{it.slowdown:+.1%}", f"{it.allowed:.1%}"]
            for it in changes
        ]
        if lines:
            print(
                aligned([[title, "old ratio", "new ratio", "time", "noise"], *lines], 1), end="\n\n"
            )
    for name in found.broken:
        print(f"Wrong or failing now: {printable(name)}")
    if found.skipped:
        print(f"Not compared: {len(found.skipped)} cases, such as {printable(found.skipped[0])}")
    close = sum(abs(it.slowdown) <= 0.07 for it in found.changes)
    print(
        f"{len(found.changes)} cases compared, of which {close} agree within 7%: "
        f"{len(regressions) + len(found.broken)} regressions"
    )
    return int(bool(regressions or found.broken))
