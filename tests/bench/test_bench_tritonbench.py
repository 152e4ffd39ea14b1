"""The flags and outputs that `deuteron bench` shares with TritonBench and Helion, and plugins."""

import json

import pytest
import torch

from deuteron.bench import catalog, provenance
from deuteron.bench.conditions import input_dtypes

PLUGIN = """
from deuteron.bench.implementations import rival

IMPLEMENTATIONS = {
    "vector_add": [rival("swapped", lambda x, y: y + x), rival("wrong", lambda x, y: x - y)]
}
"""

TWO_TUNINGS = """
import time

from deuteron.bench.model import Implementation

SETUPS = {
    "fast": lambda args: lambda: args[0] + args[1],
    "slow": lambda args: lambda: time.sleep(0.002) or args[0] + args[1],
}
BOTH = [Implementation(name, lambda device: SETUPS) for name in ("left", "right")]
IMPLEMENTATIONS = {"vector_add": BOTH}
"""


def test_the_outputs_agree_with_the_results(bench, tmp_path):
    results, table, flat = (tmp_path / name for name in ("r.json", "t.csv", "f.json"))
    flags = ["--op", "vector_add", "--num-inputs", 1, "--metrics", "latency,speedup,accuracy"]
    assert bench(*flags, "--results", results, "--output", table, "--output-json", flat)[0] == 0
    row = next(it for it in json.loads(results.read_text())["rows"] if it["impl"] == "deuteron")
    values = json.loads(flat.read_text())
    key = f"tritonbench_vector_add_fwd[x_{row['shape'][0]}-deuteron]"
    assert values[f"{key}_latency"] == pytest.approx(row["latency_us"] / 1e3)
    assert values[f"{key}_accuracy"] == 1
    header, _, average = table.read_text().splitlines()
    assert header.split(";")[1:3] == ["eager-latency", "deuteron-latency"]
    assert average.startswith("average;")

    dashboard = tmp_path / "d.json"
    for _ in range(2):
        assert bench("--merge", results, "--output", dashboard, "--append-to-output")[0] == 0
    speedups = [
        it["metric"]["benchmark_values"]
        for it in json.loads(dashboard.read_text())
        if it["metric"]["name"] == "deuteron_speedup"
    ]
    assert speedups == [[row["speedup"]]] * 2


def test_shards_divide_the_shapes():
    def shapes(shard):
        selection = catalog.Selection(device="cpu", shapes="sweep", ops=["softmax"], shard=shard)
        return sorted(case.key for case in selection.cases())

    assert sorted(it for part in (1, 2, 3) for it in shapes((part, 3))) == shapes((1, 1))


@pytest.mark.parametrize("mode", ["fwd", "bwd", "fwd_bwd"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_precision_reaches_the_inputs_of_every_case_that_it_names(precision, mode):
    cases = catalog.Selection("cpu", "tiny", mode, precision=precision, input_count=1).cases()
    assert len(cases) > 30
    assert not [
        case.key
        for case in cases
        if case.variant.dtype not in input_dtypes(case.operator, case.variant)
    ]


@pytest.mark.parametrize(
    "flags",
    [["--precision", "bf16"], ["--precision", "amp"], ["--fwd-no-grad"], ["--atol=1", "--rtol=0"]],
)
def test_a_run_passes_under_other_conditions(bench, flags):
    status, out, _ = bench("--op", "softmax", "--variant", "default", "--num-inputs", 1, *flags)
    assert (status, "softmax" in out) == (0, True)


@pytest.mark.parametrize(("op", "precision"), [("roi_align", "bf16"), ("gemm", "fp32")])
def test_a_backward_passes_in_another_precision(op, precision, bench, monkeypatch):
    monkeypatch.setenv("DEUTERON_INTERPRET", "1")
    flags = ["--op", op, "--mode", "bwd", "--precision", precision, "--num-inputs", 1, "--jobs", 1]
    status, out, err = bench(*flags, "--only", "deuteron,eager")
    assert (status, f"+{precision}" in out, "failed" in out + err) == (0, True, False)


def test_a_plugin_adds_implementations_that_face_the_gate(bench, tmp_path):
    plugin, results = tmp_path / "mine.py", tmp_path / "r.json"
    plugin.write_text(PLUGIN)
    assert bench("--op", "vector_add", "--plugin", plugin, "--results", results)[0] == 0
    correct = {(it["impl"], it["correct"]) for it in json.loads(results.read_text())["rows"]}
    assert correct == {("deuteron", True), ("eager", True), ("swapped", True), ("wrong", False)}


def test_a_plugin_that_raises_is_refused_with_its_line(bench, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("\n1 / 0\n")
    status, _, err = bench("--plugin", plugin, "--list")
    assert status != 0
    assert f"{plugin}:2: ZeroDivisionError" in err


@pytest.mark.parametrize(("mode", "jobs"), [("fwd", 2), ("bwd", 1)])
def test_configs_are_timed_beside_ours_and_kept_apart(mode, jobs, bench, tmp_path):
    results = tmp_path / "r.json"
    flags = ["--op", "vector_exp", "--num-inputs", 1, "--mode", mode, "--only", "deuteron"]
    for config in ('{"block_sizes": [16], "threads": 64}', '{"block_sizes": [1, 2, 3]}'):
        assert bench(*flags, "--jobs", jobs, "--results", results, "--config", config)[0] == 0
    rows = {it["impl"]: it for it in json.loads(results.read_text())["rows"]}
    good, bad = "config_block_sizes=[16],threads=64", "config_block_sizes=[1,2,3]"
    assert list(rows) == ["deuteron", good, bad]
    assert rows[good]["ratio"] > 0
    assert "block" in rows[bad]["error"]
    assert "config_" not in bench(*flags, "--list")[1]


@pytest.mark.parametrize("config", ["threads=64", "[64]", '{"block_sizes": ["x"]}'])
def test_a_malformed_config_is_refused(config, bench):
    status, out, err = bench("--op", "vector_add", "--config", config)
    assert (status != 0, out, "error[config]" in err) == (True, "", True)


def test_winners_come_from_several_files_and_the_later_overrides(bench, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(TWO_TUNINGS)
    flags = ["--op", "vector_add", "--num-inputs", 1, "--only", "left,right", "--plugin", plugin]
    assert bench(*flags, "--results", tmp_path / "first.json")[0] == 0
    first = json.loads((tmp_path / "first.json").read_text())
    left, right = first["rows"]
    files = {
        tmp_path / "old.json": [left | {"tuning": "slow"}, right | {"tuning": "slow"}],
        tmp_path / "new.json": [right | {"tuning": "fast"}],
    }
    for path, rows in files.items():
        path.write_text(json.dumps(first | {"rows": rows}))
    assert bench(*flags, "--tuned-from", *files, "--results", tmp_path / "r.json")[0] == 0
    rows = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert {it["impl"]: it["tuning"] for it in rows} == {"left": "slow", "right": "fast"}


def test_the_device_is_named_with_the_architecture_that_it_stands_in_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setenv("DEUTERON_ARCH", "sm_80")
    assert provenance._device_name("cuda") == "H100 (as sm_80)"
    assert "sm_80" not in provenance._device_name("cpu")
