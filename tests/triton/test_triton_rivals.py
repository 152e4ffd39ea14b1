"""The benchmark's Triton kernels pass its gate on our back ends, and on a GPU match Triton."""

import os
from dataclasses import replace

import pytest
import torch

from deuteron.bench.accuracy import Gate, mapped
from deuteron.bench.catalog import Selection

# Building for the host takes seconds, so these stand for the rest.
EMULATED = ["addmm", "decoding_attention", "flash_attention", "fp8_gemm", "gemm", "mixed_gemm"]
ON_CPU = ["cross_entropy", "flash_attention", "gemm", "jagged_layer_norm", "layer_norm", "sum"]
# The configs of these choose among kernels.
SEVERAL_KERNELS = [
    *("jagged_layer_norm:fwd", "roi_align:fwd"),
    *("layer_norm:bwd", "rms_norm:bwd", "softmax:bwd"),
]


def implementation(case, name):
    return next((it for it in case.operator.implementations if it.name == name), None)


def cases(shapes):
    selections = [Selection("cuda", shapes, mode, only=["triton"]) for mode in ("fwd", "bwd")]
    return [case for it in selections for case in it.cases() if implementation(case, "triton")]


def run(case, name, args):
    return list(implementation(case, name).candidates("cuda").values())[-1](args)()


def last_of_each(names):
    chosen = [case for case in cases("aligned") if case.operator.name in names]
    return list({(case.operator.name, case.operator.mode): case for case in chosen}.values())


RUNS = [
    *((case, "interpreter") for case in cases("tiny")),
    *((case, "emulator") for case in last_of_each([*EMULATED, "softmax"])),
    *((case, "cpu") for case in last_of_each(ON_CPU)),
    *(
        (case, "cuda")
        for case in cases("aligned")
        if os.environ.get("DEUTERON_TEST_DEVICE") == "cuda"
    ),
]


@pytest.mark.parametrize(("case", "backend"), RUNS, ids=str, indirect=["backend"])
def test_rival(case, backend):
    args = case.inputs(backend.device)
    gate = case.gate(args)
    if tolerance := implementation(case, "triton").tolerance:
        gate = replace(gate, tolerance=tolerance)
    ours = run(case, "imported", args)
    assert gate.objection(ours) is None
    if backend.name != "cuda":
        return
    theirs = run(case, "triton", args)
    if isinstance(gate, Gate):
        assert replace(gate, reference=mapped(torch.Tensor.double, theirs)).objection(ours) is None
    else:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("entry", SEVERAL_KERNELS)
def test_every_config(entry, backend):
    """Programs run in turn here, so of those that share a row all but the last give up waiting."""
    name, mode = entry.split(":")
    case = next(case for case in last_of_each([name]) if case.operator.mode == mode)
    args = case.inputs(backend.device)
    gate = case.gate(args)
    for config, setup in implementation(case, "imported").candidates("cuda").items():
        assert gate.objection(setup(args)()) is None, config
