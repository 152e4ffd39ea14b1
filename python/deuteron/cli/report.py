"""Show coverage and speed from the results files of `deuteron bench`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from deuteron import Error

from ._arguments import write_text

if TYPE_CHECKING:
    from deuteron.bench.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULTS", help="oldest first; the last is shown")
    add("--html", type=Path, metavar="FILE", help="write one page, with plots")
    add("--svg", type=Path, metavar="FILE", help="write the plot of speed-ups")
    for form in ("markdown", "csv"):
        add(f"--{form}", nargs="?", const="-", metavar="FILE", help="write this form, or print it")


def _history(paths: list[Path]) -> list[Results]:
    """Neighbours are pieces of one run if they agree in origin, and have no case in common."""
    from deuteron.bench.results import by_case, load

    history: list[Results] = []
    for path, results in zip(paths, map(load, paths), strict=True):
        last = history[-1] if history else None
        if (
            last
            and (last.commit, last.device, last.versions)
            == (results.commit, results.device, results.versions)
            and by_case(last.rows).keys().isdisjoint(by_case(results.rows))
        ):
            results.merge(history.pop(), path)
        history.append(results)
    if not history[-1].rows:
        raise Error(f"{paths[-1]} has no rows\nhelp: fill it with `deuteron bench --results`")
    return history


def run(options: argparse.Namespace) -> int:
    from deuteron.bench.scoreboard import page, plots, tables, text

    history = _history(options.results)
    origin, parts = tables.origin(history[-1]), tables.tables_of(history)
    command = " ".join(["deuteron report", *(path.name for path in options.results), "--markdown"])
    forms = {
        "html": lambda: page.as_html(history),
        "svg": lambda: plots.speed_ups(history[-1].rows),
        "markdown": lambda: text.as_markdown(origin, parts, command),
        "csv": lambda: text.as_csv(parts),
    }
    wanted = {form: getattr(options, form) for form in forms if getattr(options, form)}
    for form, path in wanted.items():
        if path == "-":
            print(forms[form]())
        else:
            write_text(Path(path), forms[form](), spared=options.results)
    if "-" not in wanted.values():
        print(text.for_terminal(origin, parts[:2] if wanted else parts))
    return 0
