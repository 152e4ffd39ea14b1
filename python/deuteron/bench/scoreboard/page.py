"""A report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Sequence
from html import escape

from ..report import printable
from ..results import Results
from . import plots
from .tables import Cell, Table, origin, tables_of
from .text import METHOD

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Deuteron's scoreboard</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
nav a { margin-right: 1rem; color: #0072b2 }
p, svg { max-width: 62rem }
svg { display: block; width: 100%; margin: 2rem 0 }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 13px }
th, td { padding: 0.15rem 0.4rem; text-align: right; overflow-wrap: normal }
td { white-space: nowrap }
th { border-bottom: 1px solid #222; vertical-align: bottom }
tbody tr:nth-child(even) { background: #f5f5f5 }
.name { text-align: left; white-space: normal }
.bad { color: #a83b00; background: #fde9dc; font-weight: 600 }
</style>
<h1>Deuteron's scoreboard</h1>"""


def _safe(text: str) -> str:
    return escape(printable(text))


def _cell(tag: str, cell: Cell, is_left: bool) -> str:
    classes = " ".join(["name"] * is_left + ["bad"] * cell.is_bad)
    attributes = f' class="{classes}"' * bool(classes)
    attributes += f' title="{_safe(cell.detail)}"' * bool(cell.detail)
    return f"<{tag}{attributes}>{_safe(cell.text)}</{tag}>"


def _table(number: int, table: Table) -> str:
    def line(tag: str, cells: Sequence[Cell]) -> str:
        inner = "".join(_cell(tag, it, i < table.left_columns) for i, it in enumerate(cells))
        return f"<tr>{inner}</tr>"

    head = line("th", [Cell(text) for text in table.header])
    body = "\n".join(line("td", cells) for cells in table.lines)
    return (
        f'<h2 id="part-{number}">{_safe(table.title)}</h2>\n<p>{_safe(table.note)}</p>\n'
        f'<div class="wide"><table><thead>{head}</thead><tbody>\n{body}\n</tbody></table></div>'
    )


def as_html(history: Sequence[Results]) -> str:
    last, tables = history[-1], tables_of(history)
    links = "".join(f'<a href="#part-{i}">{_safe(it.title)}</a>' for i, it in enumerate(tables))
    lead = (
        f"<p>{_safe(origin(last))} {METHOD} Losses and failures are marked.</p>\n<nav>{links}</nav>"
    )
    figures = filter(
        None, [plots.speed_ups(last.rows), plots.roofline(last), plots.over_time(history)]
    )
    summary, *rest = (_table(*it) for it in enumerate(tables))
    return "\n".join([HEAD, lead, summary, *figures, *rest, "</html>"])
