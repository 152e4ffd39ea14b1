"""Each operator's large shape through NVRTC, which needs no GPU."""

import re

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron.bench.catalog import Selection

LARGE = Selection("cpu", "suite", first_input=-1).cases()
OTHER_TARGETS = ["sm_80", "sm_89", "sm_100", "sm_120"]


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_no_spill_stack_frame_or_serialised_wgmma(case, ptxas_faults):
    assert ptxas_faults(case.kernel, case.inputs("meta")) == []


def of_backward(case):
    args = case.inputs("meta")[1:]
    wanted = [place for place in case.operator.backward.wanted if args[place] is not None]
    return args, {"backward": True, "wrt": wanted}


def derived_backwards():
    """The last variant of each kernel."""
    cases = Selection("cpu", "suite", "bwd", first_input=-1).cases()
    return list({c.kernel: c for c in cases if not c.kernel.has_custom_backward}.values())


@pytest.mark.parametrize("case", derived_backwards(), ids=str)
def test_a_backward_serialises_no_wgmma_and_spills_next_to_nothing(case, ptxas_faults):
    args, options = of_backward(case)
    for fault in ptxas_faults(case.kernel, args, **options):
        assert re.match(r"\d+ bytes", fault) and int(fault.split()[0]) <= 64


@pytest.mark.parametrize("case", derived_backwards(), ids=str)
def test_a_backward_compiles_for_the_oldest_gpu(case):
    args, options = of_backward(case)
    assert ".target sm_80" in case.kernel.bind(args).to_code("ptx", "sm_80", **options)


def test_a_spill_is_noticed(ptxas_faults):
    @deuteron.kernel(config=deuteron.Config(threads=1024, cluster=1, tiled_slices=0, resident=2))
    def crowded(x):
        out = torch.empty_like(x)
        for rows in dl.tile(x.size(0), block_size=1):
            out[rows, :] = x[rows, :] / x[rows, :].sum(1, keepdim=True)
        return out

    assert any("spill" in fault for fault in ptxas_faults(crowded, (torch.zeros(2, 49152),)))


def each_kernel_on_each_target():
    """The variants of a kernel take turns."""
    by_kernel = {}
    for case in LARGE:
        by_kernel.setdefault(case.kernel.name, []).append(case)
    return [
        (cases[turn % len(cases)], target)
        for cases in by_kernel.values()
        for turn, target in enumerate(OTHER_TARGETS)
    ]


@pytest.mark.parametrize(("case", "target"), each_kernel_on_each_target(), ids=str)
def test_other_gpus_get_code(case, target):
    assert f".target {target}" in case.kernel.bind(case.inputs("meta")).to_code("ptx", target)
