import math

import pytest
import torch
import torch.nn.functional as F

from deuteron import ops
from deuteron.bench import accuracy
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection, all_operators
from deuteron.bench.operators import sum as sum_benchmark

SELECTIONS = [Selection("cpu", shapes, only=["eager"]) for shapes in ("tiny", "aligned")]
CASES = [case for selection in SELECTIONS for case in selection.cases()]


def without_tail(x, dim):
    return x.narrow(dim, 0, x.size(dim) - 1)


def softmax_without_tail(x):
    weights = x.float().exp()
    return (weights / weights[:, : x.size(1) * 15 // 16].sum(1, keepdim=True)).to(x.dtype)


def padded(x):
    """Padding lanes that count in a row's statistics."""
    return F.pad(x, (0, 8))


def attention_with_the_wrong_mask(q, k, v, causal):
    if causal:
        visible = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril(1)
        return F.scaled_dot_product_attention(q, k, v, visible)
    return F.scaled_dot_product_attention(q, without_tail(k, 2), without_tail(v, 2))


MISTAKES = {
    "vector_add": lambda x, y: x + F.pad(y[:-1], (0, 1)),
    "sum": lambda x, dim: without_tail(x, dim).sum(dim),
    "softmax": softmax_without_tail,
    "rms_norm": lambda x, w, eps: F.rms_norm(padded(x), [len(w) + 8], eps=eps)[:, :-8] * w,
    "layer_norm": lambda x, w, b, eps: (x - x.mean(1, True)) / x.std(1, keepdim=True) * w + b,
    "cross_entropy": lambda logits, target: F.cross_entropy(padded(logits), target),
    "gemm": lambda a, b: without_tail(a, 1) @ without_tail(b, 0),
    "flash_attention": attention_with_the_wrong_mask,
}


def test_every_operator_has_a_benchmark():
    assert sorted(op.name for op in all_operators()) == sorted(ops.__all__)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_accepts_eager_but_not_zeros_or_a_plausible_mistake(case):
    args = case.inputs("cpu")
    gate = Gate(case.operator.reference(*args), case.variant.dtype)
    (eager,) = SELECTIONS[0].implementations(case.operator)
    result = eager.candidates("cpu")[""](args)()
    assert gate.objection(result.contiguous()) is None
    assert "over the bound" in gate.objection(result.new_zeros(result.shape))
    assert "over the bound" in gate.objection(MISTAKES[case.operator.name](*args).contiguous())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cost_counts_each_input_and_output_once(case):
    args = case.inputs("cpu")
    moved = sum(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
    moved += case.operator.reference(*args).numel() * case.variant.dtype.itemsize
    assert case.cost().bytes == pytest.approx(moved, rel=0.1)  # It leaves out a row of weights.


@pytest.mark.parametrize("case", Selection("cpu", "tiny").cases(), ids=str)
def test_reference_does_not_depend_on_its_chunks(case, monkeypatch):
    args = case.inputs("cpu")
    whole = case.operator.reference(*args)
    for module in (accuracy, sum_benchmark):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 100)
    assert whole.dtype == torch.float64
    torch.testing.assert_close(case.operator.reference(*args), whole)


@pytest.mark.parametrize(
    ("result", "objection"),
    [
        (torch.tensor([[1, 1], [1, math.nan]]), "the error is nan"),
        (torch.tensor([[1, 1], [1, math.inf]]), "the error is inf"),
        (torch.ones(2), "the shape is [2]"),
        (torch.ones(2, 2).half(), "the dtype is torch.float16"),
        (torch.ones(1).expand(2, 2), "not contiguous"),
    ],
)
def test_gate_rejects_nan_and_unequal_work(result, objection):
    assert objection in Gate(torch.ones(2, 2).double(), torch.float32).objection(result)
