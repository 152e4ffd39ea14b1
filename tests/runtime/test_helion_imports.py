"""Programs that were written for Helion."""

import sys

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron._testing import code_and_output, run_example

IMPORTS = """
import helion
import helion.language as hl
import helion.runtime.settings
from helion import Config, exc
from helion.autotuner import PowerOfTwoFragment
from helion.autotuner.config_fragment import EnumFragment
from helion.exc import BaseError, TritonError
from helion.experimental import aot_kernel
from helion.language.constexpr import ConstExpr
from helion.runtime.config import Config
from helion.runtime.kernel import BoundKernel, Kernel
from helion.runtime.ref_mode import RefMode
from helion.runtime.settings import Settings
assert helion.runtime.settings.Settings is Settings and hl.constexpr is ConstExpr
assert helion.runtime.kernel is helion.kernel and issubclass(TritonError, BaseError)
"""


def test_helions_modules_import_under_our_name(run_script):
    assert run_script(IMPORTS.replace("helion", "deuteron") + "print(Kernel)").count("deuteron")


def test_install_stands_in_even_for_an_installed_helion(run_script, tmp_path):
    (tmp_path / "helion").mkdir()
    (tmp_path / "helion" / "__init__.py").write_text("raise SystemExit('the real one')")
    program = f"""
import sys
import deuteron.compat
deuteron.compat.install()
deuteron.compat.install()
{IMPORTS}
assert helion is deuteron and not {{"torch", "triton"}} & set(sys.modules)

import torch
from helion._testing import DEVICE
assert sys.modules["helion._testing"] is sys.modules["deuteron._testing"] is deuteron._testing

@helion.kernel(config=helion.Config(block_sizes=[2]), autotune_effort="none")
def starts(x):
    for t in hl.tile(x.size(0)):
        x[t] = t.begin
    return x

print(starts(torch.zeros(5, device=DEVICE)).tolist())
try:
    import helion._compiler
except ImportError as error:
    print(error)
"""
    values, error = run_script(program).splitlines()
    assert values == "[0.0, 0.0, 2.0, 2.0, 4.0]" and "Deuteron stands in for Helion" in error


def test_install_comes_too_late_after_helion(monkeypatch):
    monkeypatch.setitem(sys.modules, "helion", pytest)
    with pytest.raises(deuteron.Error, match="before anything imports helion"):
        deuteron.compat.install()


@deuteron.kernel
def double(x):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t] = x[t] * 2
    return out


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_the_helpers_of_example_files(backend):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x))
        backward = staticmethod(lambda ctx, gradient: double(gradient))

    x = torch.arange(10.0, requires_grad=True)
    assert list(run_example(Double.apply, lambda x: x * 2, (x,), bwd=True)) == ["torch", "deuteron"]
    with pytest.raises(AssertionError, match="not close"):
        run_example(Double.apply, lambda x: x + x.detach(), (x,), bwd=True)
    run_example(double, lambda x: (x * 2).clamp(max=17), (x,), max_mismatch_pct=0.1)
    for limits in ({}, {"max_mismatch_pct": 0.1, "max_mismatched_abs_diff": 0.5}):
        with pytest.raises(AssertionError, match="not close"):
            run_example(double, lambda x: (x * 2).clamp(max=17), (x,), **limits)
    code, out = code_and_output(double, (x.detach(),), block_size=4)
    assert "block=4" in code and torch.equal(out, x * 2)
