import os
import subprocess
import sys

import pytest

import deuteron
from deuteron.cli import main

HEADER = "import torch, deuteron, deuteron.language as dl\n"
SCALE = """
@deuteron.kernel
def scale(x, factor, dtype):
    out = torch.empty(x.size(), dtype=dtype, device=x.device)
    for i, j in dl.tile(x.size()):
        out[i, j] = x[i, j] * factor
    return out

if __name__ == "__main__":
    raise SystemExit("the file ran as a script")
"""
ARGS = ["--arg", "f32[64, 128]", "--arg", "2.5", "--arg", "bf16"]


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "my kernels.py"
        path.write_text(HEADER + text)
        return path

    return write


def python(*words, **environment):
    return subprocess.run(
        [sys.executable, *words], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--emit ir", "bf16"),
        ("--emit cpp", 'extern "C"'),
        ("--emit cuda --target sm_90a", "__global__"),
        ("--emit ptx --target sm_90a", ".target sm_90a"),
    ],
)
def test_compile_prints_each_kind_of_code(command, write, flags, expected):
    status, out, _ = command("compile", write(SCALE), *ARGS, *flags.split())
    assert status == 0 and expected in out


def test_compile_takes_a_module_and_transposed_tensors(command):
    def ir(b):
        return command("compile", "deuteron.ops:gemm", "--arg=f16[8,16]", "--arg", b, "--emit=ir")

    plain, transposed = ir("f16[16,24]"), ir("f16[24,16].T")
    assert (plain[0], transposed[0]) == (0, 0)
    assert "dot" in plain[1] and plain[1] != transposed[1]


def test_compile_asks_which_of_several_kernels(command, write):
    path = write(SCALE + SCALE.replace("def scale", "def other"))
    status, _, err = command("compile", path, *ARGS, "--emit", "ir")
    assert status == 1 and "several kernels" in err and "scale, other" in err
    assert "other" in command("compile", f"{path}:other", *ARGS, "--emit", "ir")[1]
    assert "no kernel 'third'" in command("compile", f"{path}:third", "--emit", "ir")[2]


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        ("", ARGS, "has no kernel"),
        ("def (", ARGS, "SyntaxError"),
        ("\n1 / 0", ARGS, "my kernels.py:3: ZeroDivisionError"),
        ("raise SystemExit(0)", ARGS, "my kernels.py:2: SystemExit"),
        (SCALE, ARGS[:2], "factor"),
        (SCALE, ["--arg", "f33[4]"], "cannot read the argument 'f33[4]'"),
        (SCALE, ["--arg", "f32[-4]"], "cannot read the argument"),
        (SCALE, ["--arg", "f32[4].T"], "cannot read the argument"),
        (SCALE, ["--arg", f"f32[{10**30}]"], "cannot read the argument"),
        (SCALE, [*ARGS, "--target", "abacus"], "abacus"),
        (SCALE.replace("* factor", "* typo"), ARGS, "my kernels.py:7:"),
    ],
)
def test_compile_explains_mistakes(command, write, text, args, message):
    status, out, err = command("compile", write(text), *args, "--emit", "ir")
    assert (status, out) == (1, "")
    assert message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("location", "message"),
    [("absent.py", "there is no file absent.py"), ("absent:f", "No module named 'absent'")],
)
def test_compile_names_what_it_cannot_find(command, location, message):
    status, _, err = command("compile", location, "--emit", "ir")
    assert status == 1 and message in err


def test_doctor_reports_a_working_machine(command):
    status, out, _ = command("doctor")
    assert status == 0
    assert "Kernels can run on the CPU." in out and os.environ["DEUTERON_CACHE_DIR"] in out


def test_doctor_says_what_to_do_about_each_missing_piece(tmp_path):
    (tmp_path / "file").touch()
    names = ["DEUTERON_CXX", "DEUTERON_NVRTC", "DEUTERON_CUDA_DRIVER", "DEUTERON_CACHE_DIR"]
    child = python("-m", "deuteron", "doctor", **dict.fromkeys(names, str(tmp_path / "file" / "x")))
    assert (child.returncode, child.stderr) == (1, "")
    assert child.stdout.count("help:") >= len(names)
    assert "Kernels cannot run on the CPU." in child.stdout


def test_version():
    assert python("-m", "deuteron", "--version").stdout == f"deuteron {deuteron.__version__}\n"


def test_bench_without_pytorch_says_what_to_install():
    program = "import sys, deuteron.cli as c; sys.modules['torch'] = None; sys.exit(c.main())"
    child = python("-c", program, "bench")
    assert child.returncode == 1
    assert "pip install 'deuteron[bench]'" in child.stderr and "Traceback" not in child.stderr


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    environment = {"PYTHONIOENCODING": "ascii", "DEUTERON_CACHE_DIR": str(tmp_path / "Zoë")}
    done = python("-m", "deuteron", "cache", **environment)
    assert done.returncode == 0 and r"Zo\xeb" in done.stdout
