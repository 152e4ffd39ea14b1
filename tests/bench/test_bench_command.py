"""`deuteron bench` from the outside: flags, output, exit status and the results file."""

import csv
import dataclasses
import json
import os

import pytest
import torch

from deuteron.bench import catalog, provenance, runner
from deuteron.bench.implementations import eager, ours


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def with_implementations(monkeypatch):
    """Leaves vector_add as the only operator, and gives it these implementations."""
    original = catalog.find_operator("vector_add")

    def install(*implementations):
        operator = dataclasses.replace(original, implementations=implementations)
        monkeypatch.setattr(catalog, "all_operators", lambda: (operator,))

    return install


def rows(path):
    return json.loads(path.read_text())["rows"]


def broken(x, y):
    raise RuntimeError("no such luck")


def test_default_run_checks_and_times_every_operator(bench, path):
    status, out, _ = bench("--results", path)
    assert status == 0
    data = json.loads(path.read_text())
    assert (data["format"], data["commit"]) == (1, "abc")
    assert data["device"] and data["versions"]["torch"] == torch.__version__
    for op in catalog.Selection("cpu", "tiny").operators():
        of_op = [row for row in data["rows"] if row["op"] == op.name]
        assert {row["impl"].partition("_")[0] for row in of_op} == {"deuteron", "eager"}
        assert all(row["correct"] and row["latency_us"] > 0 for row in of_op)
        memory_bound = {variant.name: op.of(variant).memory_bound for variant in op.variants}
        assert all(bool(row["copy_share"]) == memory_bound[row["variant"]] for row in of_op)
        assert f"{op.name} fwd" in out
    assert all(title in out for title in ["Mean ratio", "The worst cases", "Share of a copy"])


def test_ratios_come_from_the_latencies(bench, path):
    bench("--op", "softmax", "--results", path)
    ours, rival = rows(path)
    assert (ours["variant"], ours["mode"], ours["shape"]) == ("", "fwd", [13, 37])
    expected = pytest.approx(rival["latency_us"] / ours["latency_us"], rel=1e-3)
    assert rival["ratio"] == expected and ours["speedup"] == expected
    assert ours["gbps"] == pytest.approx(2 * 13 * 37 * 4 / ours["latency_us"] / 1e3, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cases"),
    [
        ("--op gemm,softmax --variant nt,default", ["nt 19x23x37", " 13x37"]),
        ("--op sum --variant default --num-inputs 1", [" 1003"]),
        ("--op sum --input-id 1", [" 13x37"]),
        ("--op sum --shapes aligned --input-id -1", [" 70x520", "first_axis 70x520"]),
    ],
)
def test_flags_select_the_lines_of_the_csv(bench, flags, cases):
    _, out, _ = bench(*flags.split(), "--only", "eager", "--csv", "--metrics", "accuracy,tflops")
    header, *lines = csv.reader(out.splitlines(), delimiter=";")
    assert header == ["op", "variant", "mode", "shape", "eager-accuracy", "eager-tflops"]
    assert [f"{line[1]} {line[3]}" for line in lines] == cases
    assert all(line[4] == "1" and float(line[5]) > 0 for line in lines)


def test_list_shows_shapes_and_implementations(bench):
    status, out, _ = bench("--list", "--shapes", "suite")
    assert status == 0
    assert all(word in out for word in ["1024x131072", "4x48x4096x128", "eager_cudnn", "triton"])


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_list_says_which_backwards_are_written_by_hand(bench, mode):
    lines = bench("--list", "--mode", mode)[1].splitlines()
    by_hand = [line.split()[0] for line in lines if "backward written by hand)" in line]
    assert by_hand == ["fused_linear_jsd", "gather_gemv", "int4_gemm", "mixed_gemm"]
    assert sum("backward derived)" in line for line in lines) == 30


def test_all_modes_share_a_results_file(bench, path):
    for mode in ("fwd", "bwd", "fwd_bwd"):
        status, out, _ = bench("--op", "softmax,int4_gemm", "--mode", mode, "--results", path)
        assert status == 0 and f"softmax {mode}" in out
    moved = {
        row["mode"]: round(row["gbps"] * row["latency_us"] * 1e3 / (13 * 37 * 4))
        for row in rows(path)
        if row["op"] == "softmax" and row["copy_share"]
    }
    assert moved == {"fwd": 2, "bwd": 3, "fwd_bwd": 5}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--op sofmax", "there is no operator 'sofmax'\nhelp: choose from "),
        ("--op gemm --variant causal", "there is no variant 'causal'"),
        ("--only cublas", "there is no implementation 'cublas'"),
        ("--metrics joules", "there is no metric 'joules'"),
        ("--mode bwd --op low_mem_dropout", "there is no benchmark of the mode 'bwd'"),
        ("--only triton", "select nothing"),
        ("--input-id 9", "select nothing"),
        ("--device cuda", "no CUDA device"),
    ],
)
def test_bad_flags_are_explained(bench, flags, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = bench(*flags.split())
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize("flags", ["--iter -1", "--iter nan", "--num-inputs 0", "--jobs many"])
def test_bad_numbers_are_usage_errors(bench, flags):
    with pytest.raises(SystemExit, match="2"):
        bench(*flags.split())


@pytest.mark.parametrize("mistake", [torch.sub, broken])
def test_our_failure_fails_the_run_and_is_tried_again(bench, path, with_implementations, mistake):
    with_implementations(ours(mistake), eager(torch.add))
    status, out, err = bench("--results", path)
    assert status == 1 and "failed" in out and "deuteron failed on vector_add 1003" in err
    assert {row["impl"]: row["correct"] for row in rows(path)} == {"deuteron": False, "eager": True}
    with_implementations(ours(torch.add), eager(torch.add))
    assert bench("--results", path)[0] == 0
    assert [row["correct"] for row in rows(path)] == [True, True]


def test_a_rivals_failure_is_recorded_and_the_run_goes_on(bench, path, with_implementations):
    with_implementations(ours(torch.add), eager(broken, "eager_broken"), eager(torch.add))
    status, _, err = bench("--results", path)
    assert status == 0 and "no such luck" in err
    failed = [(row["impl"], row["latency_us"]) for row in rows(path) if not row["correct"]]
    assert failed == [("eager_broken", None)] and len(rows(path)) == 3
    assert "already has 1 of 1 cases" in bench("--results", path)[2]


def test_an_interrupted_run_resumes(bench, path, monkeypatch):
    flags = ["--op", "gemm", "--only", "eager", "--results", path]
    measure, measured = runner.measure_case, []

    def interrupt_the_third(*args):
        measured.append(args)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(*args)

    monkeypatch.setattr(runner, "measure_case", interrupt_the_third)
    assert bench(*flags)[0] == 130
    first = rows(path)
    assert bench(*flags)[0] == 0
    assert len(first) == 2 and rows(path)[:2] == first
    assert len(rows(path)) == 4 and len(measured) == 5


def test_a_rival_timed_alone_is_timed_again_beside_us(bench, path):
    for only in ("eager", "deuteron", "deuteron,eager"):
        bench("--op", "vector_add", "--only", only, "--results", path)
    assert {row["impl"]: bool(row["ratio"]) for row in rows(path)} == {
        "deuteron": False,
        "eager": True,
    }


def test_stored_speedups_follow_the_baseline(bench, path):
    flags = ["--op", "vector_add", "--results", path, "--csv", "--metrics", "speedup"]
    bench(*flags)
    (line,) = csv.DictReader(bench(*flags, "--baseline", "deuteron")[1].splitlines(), delimiter=";")
    assert float(line["deuteron-speedup"]) == 1
    assert float(line["eager-speedup"]) == pytest.approx(1 / rows(path)[1]["ratio"])


def test_rows_are_checked_again_under_other_tolerances(bench, path, with_implementations):
    with_implementations(ours(lambda x, y: x + y + 0.5), eager(torch.add))
    loose = ["--atol", 1, "--rtol", 0]
    assert [bench("--results", path, *flags)[0] for flags in (loose, [], loose)] == [0, 1, 0]
    assert "already has 1 of 1" in bench("--results", path, *loose)[2]


def test_pieces_merge(bench, tmp_path, path):
    pieces = [tmp_path / "new folder" / name for name in ("softmax", "vector_add")]
    for piece in pieces:
        bench("--op", piece.name, "--only", "eager", "--results", piece)
    status, out, _ = bench("--merge", *pieces, "--results", path)
    assert status == 0 and "softmax" in out and "vector_add" in out
    assert rows(path) == rows(pieces[0]) + rows(pieces[1])
    assert "cannot read" in bench("--merge", tmp_path / "absent")[2]


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(commit="def"), "the commit 'def', not 'abc'"),
        (edited(device="Abacus"), "the device 'Abacus'"),
        (edited(versions={"torch": "1.0"}), "the torch version '1.0'"),
        (edited(format=2), "its format is 2"),
        (edited(rows=[{"op": "gemm"}]), "row 0 is malformed"),
        (edited(rows=None), "'rows' is missing"),
        (lambda text: text[:-20], "not a usable results file"),
        (lambda text: "", "not a usable results file"),
        (lambda text: "[]", "it has no 'format'"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused_and_kept(bench, path, damage, message):
    bench("--op", "softmax", "--only", "eager", "--results", path)
    text = damage(path.read_text())
    path.write_text(text)
    status, _, err = bench("--op", "sum", "--only", "eager", "--results", path)
    assert status == 1 and message in err
    assert path.read_text() == text


def test_each_state_of_a_checkout_has_a_name_of_its_own(monkeypatch):
    def commit_with(diff):
        answers = {"rev-parse": "abc", "status": diff and "M x.py", "diff": diff}
        monkeypatch.setattr(provenance, "_git", lambda word, *rest: answers.get(word, ""))
        return provenance.empty_results("cpu").commit

    clean, first, second = map(commit_with, ["", "+1", "+2"])
    assert clean == "abc" and first != second and first.endswith("-dirty")


def test_a_failed_write_loses_nothing(bench, path, monkeypatch):
    bench("--op", "softmax", "--only", "eager", "--results", path)
    before = path.read_text()

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    status, _, err = bench("--op", "sum", "--only", "eager", "--results", path)
    assert status == 1 and "No space left" in err
    assert path.read_text() == before and os.listdir(path.parent) == [path.name]


def test_a_rival_that_lacks_its_package_is_absent(bench, path, with_implementations):
    with_implementations(ours(torch.add), eager(broken, needs="no_such_package"))
    status, _, err = bench("--results", path)
    assert status == 0 and [row["impl"] for row in rows(path)] == ["deuteron"]
    assert "eager is absent from vector_add: it needs the package no_such_package" in err


def test_notes_are_shown_and_files_without_the_newer_fields_open(bench, path, with_implementations):
    with_implementations(ours(torch.add, note="exact sums"), eager(torch.add))
    assert "deuteron: exact sums" in bench("--results", path)[1]
    newer = {"note", "peak_mb", "read_share"}
    older = [{key: row[key] for key in row.keys() - newer} for row in rows(path)]
    path.write_text(edited(rows=older)(path.read_text()))
    status, out, _ = bench("--merge", path, "--metrics", "latency,peak_mem,read_share")
    assert status == 0 and "1003" in out and "exact sums" not in out


def test_torch_compile_traces_more_cases_than_dynamo_would_recompile(bench, path, monkeypatch):
    compile, graphs = torch.compile, []

    def without_inductor(function, mode, **options):
        return compile(function, backend=lambda graph, _: graphs.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", without_inductor)
    assert (
        bench("--op", "gemm,sum,flash_attention", "--only", "torch_compile", "--results", path)[0]
        == 0
    )
    assert all(row["correct"] for row in rows(path))
    assert len(graphs) == len(rows(path)) > torch._dynamo.config.recompile_limit
