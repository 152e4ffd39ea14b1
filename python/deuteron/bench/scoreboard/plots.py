"""The plots of a report, as SVG that needs no script and no font of its own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ..model import FAMILIES, case_text
from ..report import printable
from ..results import Results, Row, by_case
from ..roofline import BANDWIDTH
from ..scores import RATIO_CAP, capped_mean, is_timed, our_row, ratios_by_operator
from .tables import modes_of, trend

WIDTH = 900
# Colours that those who confuse red and green can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
LOSS, RULE, INK = "#d55e00", "#dddddd", "#222222"


def _tag(name: str, text: str = "", tip: str = "", **attributes: object) -> str:
    def spelt(value: object) -> str:
        return f"{value:.1f}" if isinstance(value, float) else escape(str(value))

    listed = "".join(f' {key.replace("_", "-")}="{spelt(it)}"' for key, it in attributes.items())
    inner = escape(printable(text)) + (f"<title>{escape(printable(tip))}</title>" if tip else "")
    return f"<{name}{listed}>{inner}</{name}>"


def _text(x: float, y: float, text: str, anchor: str = "middle", fill: str = INK) -> str:
    return _tag("text", text, x=x, y=y + 4, text_anchor=anchor, fill=fill)


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str = RULE) -> str:
    return _tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke)


def _svg(title: str, height: float, parts: Iterable[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12">'
    )
    ground = _tag("rect", width="100%", height="100%", fill="white")
    return "\n".join([head, ground, _text(WIDTH / 2, 14, title), *parts, "</svg>"])


class _Scale:
    """Logarithmic. What lies beyond an end is drawn at it."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self._low, self._high, self._start, self._end = low, high, start, end

    def __call__(self, value: float) -> float:
        low, high = math.log(self._low), math.log(self._high)
        share = (math.log(min(max(value, self._low), self._high)) - low) / (high - low)
        return self._start + share * (self._end - self._start)


def speed_ups(rows: Sequence[Row]) -> str:
    """A bar for each operator's mean against the best rival, and a whisker over its cases."""
    modes = {title: ratios_by_operator(group, FAMILIES) for title, group in modes_of(rows).items()}
    panels = [
        (title, {op: it for (op, _), it in found.items()})
        for title, found in modes.items()
        if found
    ]
    means = {op: capped_mean(it) for _, found in reversed(panels) for op, it in found.items()}
    names = sorted(means, key=means.__getitem__, reverse=True)
    left, top, step = 225, 66, 14
    bottom = top + step * len(names)
    parts = [_text(left - 8, top + step * (i + 0.5), name, "end") for i, name in enumerate(names)]
    width = (WIDTH - left) / max(len(panels), 1)
    for index, (title, found) in enumerate(panels):
        x = _Scale(0.5, RATIO_CAP, left + width * index + 10, left + width * (index + 1) - 25)
        parts.append(_text(x(1.25), 36, title))
        for tick in (0.5, 0.75, 1, 1.5, 2, RATIO_CAP):
            label = f"{tick:g}" + "+" * (tick == RATIO_CAP)
            parts += [
                _line(x(tick), top, x(tick), bottom, INK if tick == 1 else RULE),
                _text(x(tick), 54, label),
            ]
        for i, name in enumerate(names):
            if not (ratios := found.get(name)):
                continue
            mean, y = capped_mean(ratios), top + step * (i + 0.5)
            tip = f"{name}: {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
            parts += [
                _tag(
                    "rect",
                    tip=tip,
                    x=min(x(1), x(mean)),
                    y=y - 5,
                    width=abs(x(mean) - x(1)) + 1.0,
                    height=10,
                    fill=LOSS if round(mean, 2) < 1 else COLOURS[0],
                ),
                _line(x(min(ratios)), y, x(max(ratios)), y, INK),
            ]
    title = (
        "The best rival's time over Deuteron's: each operator's mean, and the range of its cases"
    )
    return _svg(title, bottom + 10, parts)


def _decades(values: Sequence[float]) -> list[float]:
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    return [10.0**power for power in range(max(low, high - 12), high + 1)]


def _legend(titles: Iterable[str], x: float, y: float) -> list[str]:
    return [
        _text(x, y + 16 * i, f"● {it}", "start", COLOURS[i % len(COLOURS)])
        for i, it in enumerate(titles)
    ]


def _roofs(
    ceilings: Mapping[str, float], x: _Scale, y: _Scale, least: float, most: float
) -> list[str]:
    tb_per_s = ceilings.get(BANDWIDTH, 0) / 1e3
    parts = []
    for unit, tflops in ceilings.items():
        if unit != BANDWIDTH and tb_per_s:
            ridge = min(max(tflops / tb_per_s, least), most)
            parts += [
                _line(x(least), y(least * tb_per_s), x(ridge), y(ridge * tb_per_s), INK),
                _line(x(ridge), y(tflops), x(most), y(tflops), INK),
                _text(x(most) + 4, y(tflops), unit, "start"),
            ]
    return parts


def roofline(results: Results) -> str | None:
    """Our rows by their arithmetic for each byte, under the ceilings that were measured."""
    groups = {
        title: [
            (1e3 * row["tflops"] / row["gbps"], row["tflops"], case_text(key))
            for key, case in by_case(rows).items()
            if (row := our_row(case)) and is_timed(row) and row.get("tflops") and row.get("gbps")
        ]
        for title, rows in modes_of(results.rows).items()
    }
    points = [point for group in groups.values() for point in group]
    if not points:
        return None
    peaks = [it for unit, it in results.ceilings.items() if unit != BANDWIDTH]
    across, up = _decades([it[0] for it in points]), _decades([it[1] for it in points] + peaks)
    x, y = _Scale(across[0], across[-1], 80, WIDTH - 50), _Scale(up[0], up[-1], 440, 36)
    parts = [_text(WIDTH / 2, 476, "FLOP for each byte"), _text(8, 16, "TFLOP/s", "start")]
    for tick in across:
        parts += [_line(x(tick), 36, x(tick), 440), _text(x(tick), 454, f"{tick:g}")]
    for tick in up:
        parts += [_line(80, y(tick), WIDTH - 50, y(tick)), _text(72, y(tick), f"{tick:g}", "end")]
    parts += _roofs(results.ceilings, x, y, across[0], across[-1])
    for index, group in enumerate(groups.values()):
        colour = COLOURS[index % len(COLOURS)]
        parts += [
            _tag(
                "circle",
                tip=f"{name}: {speed:.3g} TFLOP/s",
                cx=x(density),
                cy=y(speed),
                r=3,
                fill=colour,
                fill_opacity="0.6",
            )
            for density, speed, name in group
        ]
    return _svg("Deuteron's cases under the roofline", 490, [*parts, *_legend(groups, 96, 52)])


def over_time(history: Sequence[Results]) -> str | None:
    means = trend(history)
    values = [it for each in means.values() for it in each if it]
    if len(history) < 2 or not values:
        return None
    low, high = min(*values, 1) / 1.1, max(*values, 1) * 1.1
    y = _Scale(low, high, 230, 40)
    xs = [120 + (WIDTH - 360) * i / (len(history) - 1) for i in range(len(history))]
    parts = [_line(80, y(1), WIDTH - 200, y(1), INK), _text(72, y(1), "1", "end")]
    for i, (x, results) in enumerate(zip(xs, history, strict=True)):
        if i % math.ceil(len(history) / 10) == 0:
            parts += [_line(x, 40, x, 230), _text(x, 246, results.commit[:7])]
    marks: dict[float, list[tuple[float, str]]] = {x: [] for x in xs}
    for index, each in enumerate(means.values()):
        colour = COLOURS[index % len(COLOURS)]
        points = [(x, it) for x, it in zip(xs, each, strict=True) if it]
        path = " ".join(f"{x:.1f},{y(it):.1f}" for x, it in points)
        parts.append(_tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2))
        for x, it in points:
            marks[x].append((it, colour))
    for x, column in marks.items():
        place = math.inf
        for rank, (it, colour) in enumerate(sorted(column)):
            place = min(y(it) - 12, place - 16) if rank else y(it) + 12
            parts += [
                _tag("circle", cx=x, cy=y(it), r=4, fill=colour),
                _text(x + 6, place, f"{it:.2f}", "start", colour),
            ]
    return _svg(
        "Eager's time over Deuteron's, run by run", 262, [*parts, *_legend(means, WIDTH - 180, 52)]
    )
