import importlib
import runpy
from pathlib import Path

import pytest
import torch

from deuteron.bench.accuracy import Gate
from deuteron.bench.example import check_and_time

ROOT = Path(__file__).parents[2]
# Small shapes of several tiles with a tail, and the shapes that the examples time.
SHAPES = {
    "linear_gelu": ((264, 280, 200), (4096, 4096, 4096)),
    "l2_normalize": ((70, 6144), (16384, 6144)),
    "capped_attention": ((1, 2, 328, 128), (4, 16, 4096, 128)),
}


def load(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", SHAPES)
def test_kernel_matches_its_reference(name, backend):
    example = load(name)
    torch.manual_seed(0)
    args = example["make_inputs"](*SHAPES[name][0], backend.device)
    gate = Gate(example["reference"](*args), torch.bfloat16)
    assert gate.objection(example[name](*args)) is None


@pytest.mark.parametrize("name", ["linear_gelu", "capped_attention"])
def test_unseen_kernels_get_tma_and_wgmma(name):
    example = load(name)
    args = example["make_inputs"](*SHAPES[name][1], "meta")
    code = example[name].bind(args).to_code("cuda", "sm_90a")
    kernel = code[code.rindex("__global__") :]
    assert "tma_load" in kernel
    assert "wgmma_" in kernel


@pytest.mark.parametrize("name", SHAPES)
def test_script_checks_itself_without_a_gpu(name, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    load(name)["main"]()
    assert "matches the reference on cpu" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_rivals_match_the_reference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("capped_attention")  # Dynamo looks its module up by name.
    torch.manual_seed(0)
    args = example.make_inputs(1, 2, 64, 32, "cpu")
    gate = Gate(example.reference(*args), torch.bfloat16)
    for tanh in (torch.tanh, example.approximate_tanh()):
        result = example.flex_with(tanh)(*(tensor.float() for tensor in args))
        assert gate.objection(result.bfloat16()) is None


def test_a_wrong_kernel_ends_the_script():
    x = torch.ones(4)
    with pytest.raises(SystemExit, match="The result is wrong"):
        check_and_time(torch.zeros_like, (x,), x.double(), [])


def test_first_call_script_reports_the_share_of_our_passes(monkeypatch, capsys):
    script = str(ROOT / "benchmarks" / "first_call.py")
    monkeypatch.setattr("sys.argv", [script, "vector_add"])
    runpy.run_path(script, run_name="__main__")
    name, _, *figures = capsys.readouterr().out.splitlines()[1].split()
    assert name == "vector_add"
    cold, warm = ([float(it) for it in part] for part in (figures[:3], figures[3:]))
    for total_ms, passes_ms, native_ms in (cold, warm):
        assert 0 < passes_ms <= passes_ms + native_ms <= total_ms + 0.2
    assert warm[2] < cold[2]
