"""The scoreboard's page as Chromium lays it out. A second page holds it in a frame and measures."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from deuteron.cli import main

RESULTS = Path(__file__).parents[2] / "benchmarks/results/h100.json"
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--allow-file-access-from-files",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--dump-dom",
]
FRAME = """<iframe src="page.html" width="{width}" height="800"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const box = (element) => element.getBoundingClientRect();
  const sticksOut = (inner, outer) => inner.left < outer.left - 1 || inner.right > outer.right + 1
    || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
  const meet = (a, b) => a.left < b.right && b.left < a.right
    && a.top < b.bottom && b.top < a.bottom;
  const trend = [...all("svg").at(-1).querySelectorAll("text")];
  const colour = (selector) => getComputedStyle(page.querySelector(selector)).color;
  document.querySelector("pre").textContent = JSON.stringify({{
    title: page.title,
    text: page.body.innerText,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    scrolling_tables: all(".wide").filter((it) => it.scrollWidth > it.clientWidth).length,
    plot_heights: all("svg").map((plot) => box(plot).height),
    clipped: all("svg text").filter((it) => sticksOut(box(it), box(it.closest("svg"))))
      .map((it) => it.textContent),
    overlapping: trend.filter((a) => trend.some((b) => a != b && meet(box(a), box(b))))
      .map((it) => it.textContent),
    dead_links: all("a").map((it) => it.hash).filter((hash) => !page.querySelector(hash)),
    active_elements: all("script, img, link, iframe").length,
    marks_losses: colour("td.bad") != colour("td:not(.bad)"),
  }});
}};
</script>"""

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def rendered(folder, files, width):
    assert main(["report", *map(str, files), "--html", str(folder / "page.html")]) == 0
    frame = folder / "frame.html"
    frame.write_text(FRAME.format(width=width))
    command = ["chromium", *FLAGS, f"--user-data-dir={folder / 'profile'}", frame.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))


def saved_as(path, **fields):
    path.write_text(json.dumps(json.loads(RESULTS.read_text()) | fields))
    return path


@pytest.mark.parametrize("width", [400, 1200])
def test_the_published_results_fit_the_window(tmp_path, width):
    page = rendered(tmp_path, [saved_as(tmp_path / "old.json", commit="older"), RESULTS], width)
    assert "41 of 41" in page["text"]
    assert len(page["plot_heights"]) == 3
    assert min(page["plot_heights"]) > 50
    assert (page["overflow"], page["clipped"], page["dead_links"]) == (0, [], [])
    assert page["marks_losses"]
    assert (page["scrolling_tables"] == 0) == (width == 1200)


def test_close_means_keep_their_labels_apart(tmp_path):
    forwards = [row for row in json.loads(RESULTS.read_text())["rows"] if row["op"] == "gemm"]
    rows = [row | {"mode": mode} for row in forwards for mode in ("fwd", "bwd")]
    files = [saved_as(tmp_path / f"{commit}.json", commit=commit, rows=rows) for commit in "ab"]
    page = rendered(tmp_path, files, 1200)
    assert page["overlapping"] == []


def test_markup_in_a_name_is_shown_and_not_run(tmp_path):
    page = rendered(tmp_path, [saved_as(tmp_path / "a.json", device=HOSTILE)], 1200)
    assert HOSTILE in page["text"]
    assert (page["title"], page["active_elements"]) == ("Deuteron's scoreboard", 0)
