"""Which entries have a Triton rival. tests/triton checks their values."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from deuteron.bench.catalog import Selection

pytest.importorskip("liger_kernel")

BACKWARDS = {
    *("softmax", "rms_norm", "layer_norm", "welford", "swiglu", "geglu", "gemm", "addmm"),
    *("cross_entropy", "kl_div", "jsd", "fused_linear_jsd"),
    *("flash_attention", "blackwell_attentions"),
}


def test_every_forward_case_has_one():
    assert len(Selection("cuda", "suite", only=["triton"]).cases()) == len(
        Selection("cuda", "suite").cases()
    )


def test_imports_run_only_on_request():
    def names(**flags):
        selection = Selection("cuda", "suite", ops=["gemm"], **flags)
        return {it.name for it in selection.implementations(selection.operators()[0])}

    assert not names() & {"imported", "pointers", "imported_pointers"}
    assert names(only=["triton", "imported"]) == {"triton", "imported", "imported_pointers"}


def test_ours_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_rivals_check.py")]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    entries = [line.split(":") for line in child.stdout.split()]
    assert {name for name, mode in entries if mode == "bwd"} == BACKWARDS
    forwards = {operator.name for operator in Selection("cuda", "suite").operators()}
    only_ligers = {"embedding", "fused_linear_cross_entropy"}
    assert {name for name, mode in entries if mode == "fwd"} == forwards - only_ligers
