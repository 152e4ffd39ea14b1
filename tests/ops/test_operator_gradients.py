"""Each operator's backward against the benchmark's reference and gate, on each back end."""

import dataclasses
import itertools
import os

import pytest
import torch

from deuteron import ops
from deuteron.bench.accuracy import mapped, tensors_in
from deuteron.bench.catalog import Selection, all_operators

TINY = Selection("cpu", "tiny", "bwd").cases()
ALIGNED = Selection("cpu", "aligned", "bwd").cases()
ON_GPU = os.environ.get("DEUTERON_TEST_DEVICE") == "cuda"
WITHOUT_ENTRY = {
    *["rope", "low_mem_dropout", "fused_linear_cross_entropy", "jagged_layer_norm"],
    *["bf16xint16_gemm", "fp8_gemm_blockwise", "fp8_gemm_rowwise_grouped"],
}


def by_kernel(cases):
    groups = {}
    for case in cases:
        groups.setdefault(case.kernel, []).append(case)
    return list(groups.values())


def runs():
    """Compiling is slow, so on the CPU and in emulation the variants of a kernel take turns."""
    found = [(case, "interpreter") for case in TINY]
    places = itertools.product([ALIGNED, TINY], ["emulator", "cpu"])
    for turn, (cases, backend) in enumerate(places):
        found += [(group[-1 - turn % len(group)], backend) for group in by_kernel(cases)]
    return found + [(case, "cuda") for case in TINY + ALIGNED if ON_GPU]


def repeated_runs():
    found = [(group[-1], "cpu") for group in by_kernel(ALIGNED) if group[-1].operator.name in SUMS]
    middle = Selection("cpu", "suite", "bwd", first_input=-2, input_count=1).cases()
    decoding = next(case for case in middle if case.operator.name == "decoding_attention")
    found.append((dataclasses.replace(decoding, shape=(2, 4, 5, 1, 128, 2048, 1022)), "emulator"))
    return found + [(group[-1], "cuda") for group in by_kernel(middle) if ON_GPU]


# Each sums gradients across iterations in another way.
SUMS = ["embedding", "layer_norm", "roi_align", "flash_attention", "gather_gemv"]


def our_backward(case, inputs):
    return case.operator.implementations[0].candidates("cpu")[""](inputs)


def test_34_operators_have_an_entry_of_which_30_are_derived():
    entries = [op for op in all_operators() if op.mode == "bwd" and op.backward.in_means]
    forwards = {op.name for op in all_operators() if op.mode == "fwd"}
    assert {op.name for op in entries} == forwards - WITHOUT_ENTRY and len(entries) == 34
    by_hand = {name for name in ops.__all__ if getattr(ops, name).has_custom_backward}
    assert by_hand - WITHOUT_ENTRY == {"gather_gemv", "int4_gemm", "mixed_gemm", "fused_linear_jsd"}


@pytest.mark.parametrize(("case", "backend"), runs(), ids=str, indirect=["backend"])
def test_gradients_pass_the_gate(case, backend):
    inputs = case.inputs(backend.device)
    gate, backward = case.gate(inputs), our_backward(case, inputs)
    gate.poison_allocator()
    assert gate.objection(backward()) is None


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("case", [group[-1] for group in by_kernel(TINY)], ids=str)
def test_autograd_gives_what_vjp_gives(case, backend):
    incoming, *args = case.inputs(backend.device)
    wanted = [
        position
        for position in case.operator.backward.wanted
        if any(tensor.element_size() > 1 for tensor in tensors_in(args[position]))
    ]
    expected = tensors_in(case.kernel.vjp(args, incoming, wrt=wanted)) if wanted else []
    leaves = tensors_in([mapped(torch.Tensor.requires_grad_, args[i]) for i in wanted])
    results = tensors_in(case.kernel(*args))
    assert all(result.requires_grad == bool(wanted) for result in results)
    if wanted:
        torch.autograd.backward(results, incoming)
        torch.testing.assert_close([leaf.grad for leaf in leaves], expected)


@pytest.mark.parametrize(("case", "backend"), repeated_runs(), ids=str, indirect=["backend"])
def test_gradients_repeat_under_deterministic_algorithms(case, backend):
    inputs = case.inputs(backend.device)
    gate = case.gate(inputs)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (tensors_in(our_backward(case, inputs)()) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert gate.objection(first) is None
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))
