"""The C++ examples, built outside the checkout as docs/cpp.md says, and run with no Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from deuteron.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "cpp"
DEVICES = ["cpu"] + ["cuda"] * (os.environ.get("DEUTERON_TEST_DEVICE") == "cuda")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif("DEUTERON_TEST_BUILD" not in os.environ, reason="`make test` names the build")
def test_a_program_finds_the_installed_library(tmp_path):
    build, prefix = os.environ["DEUTERON_TEST_BUILD"], tmp_path / "prefix"
    output_of("cmake", "--install", build, "--component", "library", "--prefix", prefix)
    moved = prefix.rename(tmp_path / "moved prefix")
    source = shutil.copytree(EXAMPLES, tmp_path / "source")
    output_of("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={moved}")
    output_of("cmake", "--build", source / "build")
    printed = output_of(source / "build" / "compile_and_run")
    assert printed.startswith("60 150\n<kernel>:3:") and "must be a matrix" in printed


@pytest.mark.parametrize("device", DEVICES)
def test_a_program_links_only_exports(tmp_path, device):
    common = ["--target", device, "--output", str(tmp_path)]
    assert (
        main(["export", "deuteron.ops:gemm", "--arg=f32[64,32]", "--arg=f32[32,128]", *common]) == 0
    )
    assert main(["export", "deuteron.ops:softmax", "--arg=f32[8,256]", "--dynamic", *common]) == 0
    compiler = ["c++"] if device == "cpu" else ["nvcc", "-x", "cu"]
    source = shutil.copy(EXAMPLES / "run_exported.cpp", tmp_path)
    output_of(*compiler, "-std=c++17", source, "-L.", "-lgemm", "-lsoftmax", cwd=tmp_path)

    folders = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])
    bare = {"LD_LIBRARY_PATH": folders, "PATH": ""}
    printed = output_of(tmp_path / "a.out", env=bare)
    assert printed.startswith("softmax(a @ b) is right\n")
    assert "b must have the shape [32, 128], not [64, 32]" in printed
    needed = output_of(shutil.which("ldd"), tmp_path / "a.out", env=bare).replace(str(tmp_path), "")
    assert not any(name in needed for name in ("python", "torch", "deuteron", "nvrtc"))
