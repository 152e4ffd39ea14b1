"""What a machine may lack, and what a new process has to do again."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import _core

pytestmark = [
    pytest.mark.parametrize("backend", ["cpu"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

X = torch.zeros(8)


def increment(x):
    for t in dl.tile(x.size(0)):
        x[t] = x[t] + 1


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DEUTERON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_script(tmp_path, text, **environment):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(text))
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("variable", "target", "query", "message"),
    [
        ("DEUTERON_CXX", None, _core.compiler_info, r"C\+\+ compiler"),
        ("DEUTERON_NVRTC", "sm_90a", _core.nvrtc_info, "NVRTC"),
        ("DEUTERON_CUDA_DRIVER", "cuda", _core.driver_version, "NVIDIA driver"),
    ],
)
def test_a_missing_tool(monkeypatch, tmp_path, variable, target, query, message):
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    for attempt in (query, lambda: deuteron.kernel(increment).bind((X,)).compile(target)):
        with pytest.raises(deuteron.Error, match=f"(?s){message}.*help: "):
            attempt()


def test_a_missing_gpu():
    with pytest.raises(deuteron.Error, match=r"(?s)(GPU|driver).*help: ") as caught:
        deuteron.kernel(increment).bind((X,)).compile("cuda:999")
    assert caught.value.code == "device"


@pytest.mark.usefixtures("empty_cache")
def test_a_kernel_works_once_the_compiler_is_there(monkeypatch):
    kernel, x = deuteron.kernel(increment), torch.zeros(3)
    with monkeypatch.context() as patch, pytest.raises(deuteron.Error, match="compiler"):
        patch.setenv("DEUTERON_CXX", "/no/such/compiler")
        kernel(x)
    kernel(x)
    assert x.tolist() == [1, 1, 1]


def test_importing_loads_no_large_library(tmp_path):
    script = """
        import sys, deuteron, deuteron.language
        print([name for name in ("torch", "triton", "numpy") if name in sys.modules])
        print(deuteron.ops.softmax.__name__)
    """
    assert run_script(tmp_path, script).split() == ["[]", "softmax"]


def test_a_warm_start_runs_no_compiler(tmp_path, empty_cache):
    log = tmp_path / "log"
    wrapper = tmp_path / "logging-compiler"
    wrapper.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec "{shutil.which("c++")}" "$@"\n')
    wrapper.chmod(0o700)
    script = """
        import numpy, sys, deuteron, deuteron.language as dl

        @deuteron.kernel
        def increment(x):
            for t in dl.tile(x.size(0)):
                x[t] = x[t] + 1

        x = numpy.zeros(8, dtype="float32")
        increment(x)
        increment.bind((x,)).compile("sm_90a")
        print(x.sum(), "torch" in sys.modules)
    """

    def start():
        assert run_script(tmp_path, script, DEUTERON_CXX=str(wrapper)).split() == ["8.0", "False"]
        entries = {path: path.stat().st_ino for path in empty_cache.rglob("*")}
        return log.read_text(), entries

    assert start() == start()
