"""The benchmarks that are derived from the forward ones: references, rivals and costs."""

import pytest
import torch

from deuteron.bench import accuracy
from deuteron.bench.accuracy import Gate, by_rows, mapped, tensors_in
from deuteron.bench.catalog import Selection
from deuteron.bench.measure import measure
from deuteron.bench.timing import Budget

CASES = Selection("cpu", "tiny", "bwd").cases()
ONCE = Budget(0, 0, min_rounds=1)


def rounded(case, gradients):
    return [tensor.to(case.variant.dtype).contiguous() for tensor in gradients]


def rivals(case):
    return Selection("cpu", "tiny", only=["eager"]).implementations(case.operator)


@pytest.mark.parametrize("case", CASES + Selection("cpu", "tiny", "fwd_bwd").cases(), ids=str)
def test_gate_accepts_eager(case):
    inputs = case.inputs("cpu")
    measured = measure(rivals(case), inputs, case.gate(inputs), ONCE)
    assert measured.errors == {} and measured.timings


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_rejects_zeros_in_any_gradient(case):
    gate = case.gate(case.inputs("cpu"))
    right = rounded(case, gate.reference)
    assert gate.objection(right) is None
    for index, gradient in enumerate(right):
        if gradient.any():  # Those of an empty group are zeros.
            assert gate.objection([*right[:index], 0 * gradient, *right[index + 1 :]])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_rejects_a_dropped_tail_or_a_wrong_count(case):
    def spoilt(incoming):
        if incoming.dim() == 0:  # A mean over one row too many.
            return incoming * case.shape[0] / (case.shape[0] + 1)
        return incoming.index_fill(-1, torch.tensor(incoming.size(-1) - 1), 0)

    incoming, *args = inputs = case.inputs("cpu")
    mistake = rounded(case, case.operator.reference(mapped(spoilt, incoming), *args))
    assert "over the bound" in case.gate(inputs).objection(mistake)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cost_and_reference_in_chunks(case, monkeypatch):
    inputs = case.inputs("cpu")
    whole = case.operator.reference(*inputs)
    written = sum(tensor.numel() for tensor in whole) * case.variant.dtype.itemsize
    saved = sum(tensor.nbytes for tensor in tensors_in(inputs[0]))  # At most the result.
    assert (
        written <= case.cost().bytes <= written + saved + sum(t.nbytes for t in tensors_in(inputs))
    )
    monkeypatch.setattr(accuracy, "CHUNK_ELEMENTS", 100)
    torch.testing.assert_close(case.operator.reference(*inputs), whole)


def test_a_reference_saves_no_temporaries(monkeypatch):
    monkeypatch.setattr(accuracy, "CHUNK_ELEMENTS", 100)
    x, saved = torch.randn(50, 2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        by_rows(lambda rows: rows.repeat(1, 50).exp().sum(1), x, row_elements=100)
    assert sum(tensor.numel() for tensor in saved) == x.numel()


@pytest.mark.parametrize("name", ["vector_add", "sum", "addmm"])
def test_eager_writes_each_gradient_in_full(name):
    case = Selection("cpu", "tiny", "bwd", [name]).cases()[0]
    inputs = case.inputs("cpu")
    gradients = rivals(case)[0].candidates("cpu")[""](inputs)()
    assert len({t.data_ptr() for t in [inputs[0], *gradients]}) == 1 + len(gradients)
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_a_gradient_may_be_transposed_but_not_broadcast():
    gate = Gate(torch.ones(2, 3).double(), torch.float32, any_order=True)
    assert gate.objection(torch.ones(3, 2).T) is None
    assert gate.objection(torch.ones(3).expand(2, 3)) == "the result is not contiguous"
