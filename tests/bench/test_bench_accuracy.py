import math

import pytest
import torch
import torch.nn.functional as F

from deuteron import ops
from deuteron.bench import accuracy
from deuteron.bench.accuracy import Gate, tensors_in
from deuteron.bench.catalog import Selection, all_operators
from deuteron.bench.measure import measure
from deuteron.bench.operators import sum as sum_benchmark
from deuteron.bench.timing import Budget

OPERATORS = set(ops.__all__) - {"create_block_mask"}
CASES = [case for shapes in ("tiny", "aligned") for case in Selection("cpu", shapes).cases()]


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
    kernels = [
        i.kernel for op in all_operators() for v in op.variants for i in op.of(v).implementations
    ]
    assert {kernel.name for kernel in kernels if kernel is not None} == OPERATORS


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_accepts_eager_but_not_zeros(case):
    args = case.inputs("cpu")
    gate = case.gate(args)
    rivals = Selection("cpu", "tiny", only=["eager"]).implementations(case.operator)
    assert measure(rivals, args, gate, Budget(0, 0, min_rounds=1)).errors == {}
    right = [
        t.to(case.variant.dtype).contiguous() for t in tensors_in(case.operator.reference(*args))
    ]
    assert gate.objection(right) is None
    assert gate.objection([torch.zeros_like(tensor) for tensor in right])


@pytest.mark.parametrize("case", [c for c in CASES if c.operator.name in MISTAKES], ids=str)
def test_gate_rejects_a_plausible_mistake(case):
    args = case.inputs("cpu")
    mistake = MISTAKES[case.operator.name](*args).contiguous()
    assert "over the bound" in case.gate(args).objection(mistake)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cost_counts_no_input_or_output_twice(case):
    args = case.inputs("cpu")
    results = tensors_in(case.operator.reference(*args))
    written = sum(tensor.numel() for tensor in results) * case.variant.dtype.itemsize
    moved = written + sum(tensor.nbytes for tensor in tensors_in(args))
    assert written <= case.cost().bytes <= moved
    if case.operator.name in MISTAKES:  # These read all their inputs.
        assert case.cost().bytes > 0.9 * moved


@pytest.mark.parametrize("case", Selection("cpu", "tiny").cases(), ids=str)
def test_reference_does_not_depend_on_its_chunks(case, monkeypatch):
    args = case.inputs("cpu")
    whole = case.operator.reference(*args)
    for module in (accuracy, sum_benchmark):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 100)
    assert {tensor.dtype for tensor in tensors_in(whole)} <= {torch.float64, torch.float32}
    torch.testing.assert_close(case.operator.reference(*args), whole)


def test_gate_judges_each_tensor_on_its_own_scale():
    large, small = torch.full([4], 1e6), torch.ones(4)
    gate = Gate((large.double(), small.double()), torch.float32)
    assert gate.objection([large, small]) is None
    assert gate.objection([large, 1.01 * small]).startswith("in tensor 1, the error is 0.01")
    assert gate.objection(large) == "the result has 1 tensors, not 2"
    assert Gate(gate.reference, torch.float32, 0.02).objection([large, 1.01 * small]) is None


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


@pytest.mark.parametrize(
    ("right", "wrong", "tolerance"),
    [
        ([-math.inf, math.nan, 1.0], [-math.inf, math.nan, 2.0], None),
        ([-math.inf, 1.0], [0.0, 1.0], None),
        ([10**9, 1], [10**9, 2], None),
        ([1.0], [1.00001], 0),
    ],
)
def test_gate_of_what_must_be_exact(right, wrong, tolerance):
    right, wrong = torch.tensor(right), torch.tensor(wrong)
    gate = Gate(right, right.dtype, tolerance)
    gate.poison_allocator()
    assert gate.objection(right) is None and gate.objection(wrong)
