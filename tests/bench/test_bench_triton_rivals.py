import os
import subprocess
import sys
from pathlib import Path

import pytest

from deuteron.bench import triton_kernels


@pytest.mark.parametrize("interpret", ["1", "0"], ids=["interpreted", "compiled_for_sm_90"])
def test_triton_rivals(interpret, tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_rivals_check.py")]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    modules = Path(triton_kernels.__file__).parent.glob("[!_]*.py")
    # Those in pointer style are no rivals; tests/triton checks them.
    rivals = {module.stem for module in modules if not module.stem.startswith("pointer_")}
    assert set(child.stdout.split()) == rivals
