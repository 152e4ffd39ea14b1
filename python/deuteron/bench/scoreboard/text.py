"""A report for a terminal, as Markdown, and as CSV."""

import re
import textwrap
from collections.abc import Sequence

from ..report import aligned, csv_text, printable
from .tables import Cell, Table

METHOD = (
    "Every result is checked before it is timed. The implementations of a case run in the same "
    "rounds, in rotating order, and on a GPU after a flush of the L2 cache. A time is the median, "
    "and the spread the interquartile range over it. Deuteron is untuned."
)


def for_terminal(origin: str, tables: Sequence[Table]) -> str:
    parts = [f"{printable(origin)}\nA ! marks a loss or a failure."]
    for table in tables:
        lines = [[cell.text + " !" * cell.is_bad for cell in line] for line in table.lines]
        body = aligned([table.header, *lines], table.left_columns)
        parts.append(f"{printable(table.title)}\n{textwrap.fill(table.note, 100)}\n\n{body}")
    return "\n\n".join(parts)


def _escaped(text: str) -> str:
    """An underscore within a word is plain text already."""
    return re.sub(r"([\\`*\[\]<>|&!~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text))


def _marked(cell: Cell) -> str:
    return f"**{_escaped(cell.text)}**" if cell.is_bad else _escaped(cell.text)


def as_markdown(origin: str, tables: Sequence[Table], command: str) -> str:
    lead = f"{_escaped(origin)} {METHOD} Losses and failures are in bold."
    parts = [
        "# Benchmarks",
        textwrap.fill(lead, 100),
        f"This page is written by {_escaped(command)}.",
    ]
    for table in tables:
        rule = ["---" if i < table.left_columns else "--:" for i in range(len(table.header))]
        lines = [list(map(_escaped, table.header)), rule, *(map(_marked, it) for it in table.lines)]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        parts += [f"## {_escaped(table.title)}", textwrap.fill(table.note, 100), body]
    return "\n\n".join(parts)


def as_csv(tables: Sequence[Table]) -> str:
    return "\n\n".join(
        csv_text([[it.title], it.header, *([cell.text for cell in line] for line in it.lines)])
        for it in tables
    )
