"""The flags and outputs that `deuteron bench` shares with TritonBench and Helion, and plugins."""

import json

import pytest

from deuteron.bench import catalog
from deuteron.bench.conditions import input_dtypes

PLUGIN = """
from deuteron.bench.implementations import rival

IMPLEMENTATIONS = {
    "vector_add": [rival("swapped", lambda x, y: y + x), rival("wrong", lambda x, y: x - y)]
}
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


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_precision_reaches_the_inputs_of_every_case_that_it_names(precision):
    selection = catalog.Selection(device="cpu", shapes="tiny", precision=precision, input_count=1)
    cases = selection.cases()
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
