"""`deuteron tune`, the file that it writes, and `deuteron cache`."""

import json
import runpy

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron.cli import main

KERNELS = """
import torch, deuteron, deuteron.language as dl

@deuteron.kernel(tuning_file="tunings.json")
def double(x, factor=2.0):
    rounds = dl.register_tunable("rounds", deuteron.autotuner.EnumFragment((1000, 1)))
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0), block_size=64):
        waste = x[t].detach()
        for _ in range(rounds):
            waste = torch.sqrt(waste * waste + 1.0)
        out[t] = torch.where(waste > 0, x[t] * factor, 0.0)
    return out
"""
# As format 1 has it, which every later release must read.
FORMAT_1 = """{
  "format": 1,
  "tunings": [
    {"kernel": "marks", "target": "cpu", "device": "Another CPU", "latency_us": 1.5,
     "arguments": ["float32[64,16]", "'a'"], "config": {"mark": 1}},
    {"kernel": "marks", "target": "cpu", "device": "Another CPU",
     "arguments": ["float32[160,16]", "'a'"],
     "config": {"mark": 2, "launches": [{"block_sizes": [32], "threads": 64}]}},
    {"kernel": "marks", "target": "cpu", "device": "Another CPU",
     "arguments": ["float32[64,16] in the order 1 0", "'a'"], "config": {"mark": 3}},
    {"kernel": "marks", "target": "sm_90a", "device": "NVIDIA H100 80GB HBM3",
     "arguments": ["float32[64,16]", "'a'"], "config": {"launches": [{"threads": 64}]}},
    {"kernel": "marks", "target": "cpu", "device": "Another CPU",
     "arguments": ["float32[999,16]", "'a'"], "config": {"mark": 9}}
  ]
}
"""


def marks(x, mode="a"):
    mark = dl.register_tunable("mark", deuteron.autotuner.IntegerFragment(0, 9))
    assert mark < 9
    for t in dl.tile(x.size(0)):
        x[t, :] = mark


def config_for(path, *args, **settings):
    return deuteron.kernel(marks, tuning_file=path, **settings).bind(args)._config_in_use()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tunings.json").write_text(FORMAT_1)
    return tmp_path / "tunings.json"


def test_tune_writes_a_file_that_later_processes_use(tmp_path, cache, monkeypatch, capsys):
    (tmp_path / "kernels.py").write_text(KERNELS)
    path = tmp_path / "tunings.json"
    path.write_text(json.dumps(json.loads(FORMAT_1) | {"comment": "ours"}))
    command = ["tune", str(tmp_path / "kernels.py"), "-o", str(path), "-d", "cpu", "--budget=600"]
    assert main([*command, "--arg=f32[256]", "--and", "--arg=f32[1024]"]) == 0
    assert main([*command, "--arg=f32[256]", "--backward"]) == 0
    written = json.loads(path.read_text())
    assert written["comment"] == "ours" and len(written["tunings"]) == 7
    large, small = (it for it in written["tunings"] if it["kernel"] == "double")
    assert small["arguments"] == ["float32[256]", "float"] and small["backward_latency_us"] > 0
    assert large["config"]["rounds"] == 1 and large["latency_us"] < large["untuned_us"]

    capsys.readouterr()
    assert main(["cache"]) == 0
    assert "3 tunings" in (listing := capsys.readouterr().out) and "double on " in listing
    assert main(["cache", "clear", "--only", "tunings"]) == main(["cache"]) == 0
    assert "\n0 tunings" in (listing := capsys.readouterr().out) and "\n0 kernels" not in listing

    monkeypatch.chdir(cache)
    double = runpy.run_path(str(tmp_path / "kernels.py"))["double"]
    rounds = [double.bind((torch.ones(n),))._config_in_use()["rounds"] for n in (256, 1500, 5000)]
    assert rounds == [1, 1, 1000] and double(torch.ones(256)).eq(2).all()


def test_tune_says_that_a_config_beats_its_file(tmp_path, capsys):
    path = tmp_path / "kernels.py"
    path.write_text(KERNELS.replace('tuning_file="tunings.json"', 'config={"rounds": 1}'))
    flags = ["-o", str(tmp_path / "out.json"), "-d", "cpu", "--budget=0", "--arg=f32[256]"]
    assert main(["tune", str(path), *flags]) == 0
    assert "remove double's own config" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("x", "mode", "mark"),
    [
        (torch.empty(64, 16), "a", 1),
        (torch.empty(32, 32), "a", 1),
        (torch.empty(31, 16), "a", 0),
        (torch.empty(100, 16), "a", 1),
        (torch.empty(110, 16), "a", 2),
        (torch.empty(16, 70).T, "a", 3),
        (torch.empty(64, 16), "b", 0),
        (torch.empty(64, 16).half(), "a", 0),
        (torch.empty(999, 16), "a", 0),  # Its config does not compile.
    ],
)
def test_the_nearest_entry_serves(path, x, mode, mark):
    config = config_for(path, x, mode)
    assert config["mark"] == mark and (config.block_sizes == [32] or mark != 2)


def test_an_entry_does_not_serve_a_size_whose_fragment_lacks_its_value(path):
    def marks(x, mode="a"):
        mark = dl.register_tunable("mark", deuteron.autotuner.IntegerFragment(0, x.size(0) // 64))
        for t in dl.tile(x.size(0)):
            x[t, :] = mark

    kernel = deuteron.kernel(marks, tuning_file=path)
    bound = [kernel.bind((torch.empty(rows, 16),)) for rows in (128, 120)]
    assert [it._config_in_use()["mark"] for it in bound] == [2, 0]


def test_what_beats_a_file_and_where_it_is_named(path, monkeypatch):
    x = torch.empty(64, 16)
    assert config_for(path, x, config={"mark": 5})["mark"] == 5
    assert config_for(path, x, autotune_config_overrides={"mark": 6})["mark"] == 6
    assert config_for(path, x, autotune_effort="none")["mark"] == 0
    with pytest.warns(deuteron.KernelWarning, match="absent.json is ignored"):
        assert config_for([path.with_name("absent.json"), path], x)["mark"] == 1
    monkeypatch.setenv("DEUTERON_TUNING_FILE", str(path))
    assert "__launch_bounds__(64," in deuteron.kernel(marks).bind((x,)).to_code(target="sm_90a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(path, encoding):
    path.write_text(FORMAT_1, encoding, newline="\r\n")
    assert config_for(path, torch.empty(64, 16))["mark"] == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is not JSON"),
        (FORMAT_1[:200], "is not JSON.*line 6"),
        ("[" * 10**5, "is not JSON"),
        ("[]", "lacks"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "has format 2\nhelp: upgrade"),
        (FORMAT_1.replace('"target": "sm_90a",', ""), 'tuning 4 lacks a "target"'),
        (FORMAT_1.replace('{"mark": 3}', '{"block_sizes": [-1]}'), "tuning 3 has a bad config"),
        (FORMAT_1.replace('"float32[64,16]"', "7"), "tuning 1 has .arguments. that are not"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_and_left_alone(path, capsys, text, problem):
    path.write_text(text)
    with pytest.raises(deuteron.Error, match=f"tunings.json .*{problem}"):
        config_for(path, torch.empty(64, 16))
    assert main(["tune", "deuteron.ops:softmax", "--arg=f32[4,4]", "-o", str(path)]) == 1
    assert "tunings.json" in capsys.readouterr().err and path.read_text() == text


@pytest.mark.parametrize(
    "launches", [7, [7], [{"block_sizes": [-4]}], [{"block_sizes": ["a", 2**70]}], [{}, {}]]
)
def test_malformed_advice_is_ignored(launches):
    args = (torch.empty(64, 16),)
    plain, advised = (deuteron.kernel(marks, config=it) for it in ({}, {"launches": launches}))
    assert advised.bind(args).to_code() == plain.bind(args).to_code()
