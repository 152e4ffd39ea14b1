"""The CPU back end at sizes that take several threads and cache blocks, and its toolchains."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops

pytestmark = [
    pytest.mark.parametrize("backend", ["cpu"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(found, exact, atol=1e-5):
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=atol)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(531, 777), (3, 100_003)])
def test_rows(layout, shape):
    x, weight = LAYOUTS[layout](randn(*shape)), randn(shape[1])
    exact, exact_weight = x.double(), weight.double()
    assert_close(ops.softmax(x), exact.softmax(1), atol=0)
    normalized = F.layer_norm(exact, shape[1:], exact_weight, exact_weight)
    assert_close(ops.layer_norm(x, weight, weight), normalized)
    assert_close(ops.sum(x.mT, 0), exact.sum(1), atol=1e-2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gemm(layout):
    a, b = LAYOUTS[layout](randn(301, 1111)), LAYOUTS[layout](randn(1111, 523))
    assert_close(ops.gemm(a, b), a.double() @ b.double(), atol=1e-3)


def test_causal_attention():
    q, k, v = randn(3, 1, 2, 333, 40)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_close(ops.flash_attention(q, k, v, True), exact)


def test_results_do_not_depend_on_threads():
    x, before = randn(531, 777), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        results = [ops.softmax(x)]
        torch.set_num_threads(5)
        results.append(ops.softmax(x))
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(ops.softmax, [x] * 6)
    assert all(torch.equal(result, results[0]) for result in results)


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("DEUTERON_CPU_ISA", "mmx")
    with pytest.raises(deuteron.Error, match="DEUTERON_CPU_ISA is 'mmx'"):
        deuteron.kernel(ops.softmax.fn)(randn(2, 3))


def run_attention_built_by(compiler):
    script = """
import torch
from deuteron import ops
q, k, v = torch.randn(3, 1, 2, 200, 24)
exact = torch.nn.functional.scaled_dot_product_attention(q, k, v)
print(torch.allclose(ops.flash_attention(q, k, v), exact, atol=1e-5))
"""
    environment = {**os.environ, "DEUTERON_CXX": str(compiler)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_a_compiler_without_openmp(tmp_path):
    compiler = tmp_path / "plain-c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    assert run_attention_built_by(compiler) == "True\n"


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang():
    assert run_attention_built_by("clang++") == "True\n"
