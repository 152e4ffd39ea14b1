"""The benchmark's Helion rival. Running its kernels takes a GPU and `pip install helion`."""

import subprocess
import sys

import pytest
import torch

from deuteron.bench.catalog import Selection, all_operators
from deuteron.bench.helion_kernels import registry
from deuteron.bench.helion_kernels.isolation import inductor_restored

BACKWARDS = {"vector_exp", "swiglu", "softmax", "rms_norm", "layer_norm", "gemm", "addmm"}
needs_helion = pytest.mark.skipif(not registry.is_present(), reason="Helion is not installed")


def rival_of(operator):
    return next((it for it in operator.implementations if it.name == "helion"), None)


def covered(mode):
    """The operators of which every variant has the rival."""
    operators = [op for op in all_operators() if op.mode == mode]
    return {op.name for op in operators if all(rival_of(op.of(v)) for v in op.variants)}


def test_it_covers_32_forwards():
    assert len(covered("fwd")) >= 32


@pytest.mark.parametrize("mode", ["bwd", "fwd_bwd"])
def test_only_written_backwards_have_it(mode):
    assert covered(mode) == BACKWARDS
    assert {op.name for op in all_operators() if op.mode == mode and rival_of(op)} == BACKWARDS


def test_each_kernel_has_eight_configs_with_names_of_their_own():
    for rival in registry.RIVALS.values():
        assert len({str(choice) for choice in rival.choices}) == len(rival.choices) == 8


def test_small_shapes_try_three_configs(monkeypatch):
    monkeypatch.setattr(registry, "is_present", lambda: True)
    case = Selection("cuda", "suite", ops=["gemm"]).cases()[0]
    for setup in list(rival_of(case.operator).candidates("cuda").values())[3:]:
        with pytest.raises(ValueError, match="only on the largest"):
            setup(case.inputs("meta"))


@pytest.mark.parametrize("hiding", ["sys.modules['helion'] = None", "deuteron.compat.install()"])
def test_it_is_absent_without_the_real_helion(hiding):
    program = f"""
import sys, deuteron.compat
from deuteron.bench.catalog import Selection
selection = Selection("cuda", "tiny", ops=["gemm"])
selection.cases()
assert "helion" not in sys.modules
{hiding}
assert "helion" not in [it.name for it in selection.implementations(selection.operators()[0])]
print(*selection.absences())
"""
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "helion is absent from gemm: it needs the package helion" in out


def test_inductor_gets_its_own_lowerings_back():
    from torch._inductor import lowering

    table, entries = lowering.lowerings, dict(lowering.lowerings)
    with inductor_restored():
        table.update({torch.ops.aten.rsqrt.default: None, "new": None})
        lowering.lowerings = dict(entries)
    assert lowering.lowerings is table and table == entries


def small_cases():
    cases = [case for mode in ("fwd", "bwd") for case in Selection("cpu", "aligned", mode).cases()]
    return [case for case in cases if rival_of(case.operator)]


@pytest.mark.gpu
@needs_helion
@pytest.mark.parametrize("case", small_cases(), ids=str)
def test_it_passes_the_gate(case):
    args = case.inputs("cuda")
    setup = next(iter(rival_of(case.operator).candidates("cuda").values()))
    assert case.gate(args).objection(setup(args)()) is None
