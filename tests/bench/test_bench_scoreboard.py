"""`deuteron report` and `deuteron compare`, on results files that are made up here."""

import csv
import html.parser
import json
import os
import random
from xml.etree import ElementTree

import pytest

from deuteron.cli import main

HOSTILE = '=1+1<script>alert("x")</script>|&'


def case(op, size, ours_us, **rivals_us):
    common = {"op": op, "variant": "", "mode": "fwd", "shape": [size], "correct": True}
    measured = {"spread": 0.02, "samples": 50, "tflops": 1.0, "gbps": 100.0}
    return [
        common | measured | {"impl": name, "latency_us": us, "ratio": ratio}
        for name, us, ratio in [
            ("deuteron", ours_us, None),
            *((name, us, us / ours_us) for name, us in rivals_us.items()),
        ]
    ]


def noisy_rows(seed, slower=None, clock=1.0):
    noise = random.Random(seed)
    rows = []
    for size in range(1, 21):
        ours_us = 10 * size * clock * noise.uniform(0.99, 1.01) * (slower or {}).get(size, 1)
        rows += case("vector_add", size, ours_us, eager=12 * size * clock)
    return rows


@pytest.fixture
def saved(tmp_path):
    def save(name, rows, **fields):
        header = {"format": 1, "device": "a card", "commit": name, "versions": {}}
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(header | {"rows": rows} | fields, indent=1))
        return path

    return save


@pytest.fixture
def run(capsys):
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def test_the_summary_takes_the_best_rival_and_marks_losses(run, saved):
    rows = case("vector_add", 8, 10, eager=40, torch_compile=20) + case("sum", 8, 10, eager=5)
    status, out, _ = run("report", saved("a", rows), "--markdown")
    assert status == 0
    assert "| Forward | Eager | 1.22 | **0.50** | 2 | 2 | 1 |" in out  # 4 is capped at 3.
    assert "| Forward | The best of them | 1.00 | **0.50** | 2 | 2 | 1 |" in out


def test_the_shapes_of_one_variant_crowd_no_other_out_of_the_worst(run, saved):
    rows = [row for size in range(1, 13) for row in case("sum", size, 10 + size, eager=5)]
    out = run("report", saved("a", rows + case("softmax", 8, 10, eager=9)), "--markdown")[1]
    assert "--: |\n| sum 12 | eager | **0.23** |\n| softmax 8 | eager | **0.90** |\n\n" in out


def test_a_wrong_rival_enters_no_ratio(run, saved):
    rows = case("vector_add", 8, 10, eager=20, triton=1)
    rows[2] |= {"correct": False, "latency_us": None, "ratio": None, "error": "wrong"}
    assert "| The best of them | 2.00 |" in run("report", saved("a", rows), "--markdown")[1]


def test_a_ratio_is_of_the_rounds_in_which_its_rival_ran(run, saved):
    rows = case("vector_add", 8, 10, eager=20) + case("vector_add", 8, 40, triton=40)
    assert "| Forward | Eager | 2.00 |" in run("report", saved("a", rows), "--markdown")[1]


def test_names_stay_text(run, saved, tmp_path):
    files = [saved(name, case(HOSTILE, 8, 10, eager=20), device=HOSTILE) for name in "ab"]
    page, plot, table = (tmp_path / name for name in ("a.html", "a.svg", "a.csv"))
    assert run("report", *files, "--html", page, "--svg", plot, "--csv", table)[0] == 0

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert HOSTILE in texts
    assert tags.count("svg") == 3
    assert not {"script", "link", "img"} & set(tags)

    assert HOSTILE in ElementTree.parse(plot).getroot().itertext()
    cells = [
        it for line in csv.reader(table.read_text().splitlines(), delimiter=";") for it in line
    ]
    assert any(HOSTILE in it for it in cells)
    assert not any(it.startswith("=") for it in cells)


def test_a_file_saved_with_a_bom_and_crlf_reads_the_same(run, saved):
    path = saved("a", noisy_rows(0))
    before = run("report", path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert before[0] == 0
    assert run("report", path) == before


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": 2}, "upgrade Deuteron"),
        ({"format": "1"}, "repair it"),
        ({"rows": [7]}, "row 0 is malformed: it is not an object"),
        ({"rows": [{"op": "sum"}]}, "it has no 'variant'"),
        ({"rows": case("sum", 8, float("nan"))}, "its 'latency_us' is NaN"),
        ({"rows": case("sum", 8.0, 10)}, "its 'shape' is [8.0]"),
        ({"rows": case("sum", 8, 10, eager=0)}, "row 1 is malformed: its 'ratio' is 0.0"),
        ({"ceilings": {"copy": "fast"}}, "its 'ceilings'"),
    ],
)
def test_a_malformed_or_newer_file_is_refused_by_name(run, saved, fields, cause):
    path = saved("a", [])
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    for words in (["report", path], ["compare", path, path]):
        status, _, err = run(*words)
        assert status != 0
        assert str(path) in err and cause in err


def test_a_report_never_overwrites_its_results(run, saved):
    path = saved("a", noisy_rows(0))
    before = path.read_text()
    assert run("report", path, "--html", path)[0] != 0
    assert run("report", "--csv", path, saved("b", noisy_rows(1)))[0] != 0
    assert path.read_text() == before


def test_a_report_goes_into_a_pipe(run, saved):
    ends = os.pipe()
    with open(ends[0]) as reader, open(ends[1], "w"):
        assert run("report", saved("a", noisy_rows(0)), "--csv", f"/dev/fd/{ends[1]}")[0] == 0
        assert reader.readline() == "Summary\n"


def test_compare_passes_a_rerun_on_a_slower_card(run, saved):
    status, out, _ = run("compare", saved("a", noisy_rows(0)), saved("b", noisy_rows(1, clock=1.3)))
    assert (status, "20 cases compared" in out) == (0, True)


@pytest.mark.parametrize(
    ("slower", "named"),
    [({7: 1.15}, "vector_add 7"), (dict.fromkeys(range(1, 21), 1.07), "the mean of all")],
)
def test_compare_catches_a_planted_slowdown(run, saved, slower, named):
    status, out, _ = run("compare", saved("a", noisy_rows(0)), saved("b", noisy_rows(1, slower)))
    assert status == 1
    assert named in out
    assert "1 regressions" in out


@pytest.mark.parametrize(
    ("scale", "ours_us", "status"), [(1, 10.688, 0), (10, 10.688, 1), (1, 11.3, 1)]
)
def test_compare_lets_a_short_call_move_by_a_microsecond(run, saved, scale, ours_us, status):
    # The first times are those of one kernel in two runs on one H100.
    old = case("rms_norm", 1024, 9.792 * scale, eager=11.36 * scale)
    new = case("rms_norm", 1024, ours_us * scale, eager=11.104 * scale)
    assert run("compare", saved("a", old), saved("b", new))[0] == status


def test_compare_fails_on_a_result_that_became_wrong(run, saved):
    rows = noisy_rows(1)
    rows[0] |= {"correct": False, "latency_us": None, "error": "wrong"}
    status, out, _ = run("compare", saved("a", noisy_rows(0)), saved("b", rows))
    assert status == 1
    assert "Wrong or failing now: vector_add 1" in out
