"""What the generic tests leave out for the divergences and the fused linear losses."""

import math

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection, find_operator
from deuteron.bench.operators.fused_linear import linear_cross_entropy, linear_jsd
from deuteron.bench.operators.jsd import formula as jsd_formula
from deuteron.ops._fused_linear import CHUNK_ROWS

BF16, F32 = torch.bfloat16, torch.float32
MISTAKES = {
    "kl_div": lambda x, t: F.kl_div(x[:, :-1], t[:, :-1], reduction="batchmean"),
    "jsd": lambda log_q, log_p: jsd_formula(log_q[:, :-1], log_p[:, :-1]),
    # The padding of the last tile counts as logits of 0.
    "fused_linear_cross_entropy": lambda x, weight, target: linear_cross_entropy(
        x, F.pad(weight, [0, 0, 0, -len(weight) % 64]), target
    ),
    "fused_linear_jsd": lambda *args: linear_jsd(*(arg[:, :-8] for arg in args)),
}
CASES = [c for s in ("tiny", "aligned") for c in Selection("cpu", s, ops=list(MISTAKES)).cases()]


def check(name, *args):
    gate = Gate(find_operator(name).reference(*args), F32)
    gate.poison_allocator()
    assert gate.objection(getattr(ops, name)(*args)) is None


def tiny(name, backend):
    return Selection("cpu", "tiny", ops=[name]).cases()[0].inputs(backend.device)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_rejects_a_plausible_mistake(case):
    args = case.inputs("cpu")
    assert "over the bound" in case.gate(args).objection(MISTAKES[case.operator.name](*args))


@pytest.mark.parametrize("case", CASES[len(MISTAKES) :], ids=str)
def test_losses_repeat_bit_for_bit(case, backend):
    args = case.inputs(backend.device)
    assert case.kernel(*args) == case.kernel(*args)
    assert "atomic" not in case.kernel.bind(args).to_code("ir")


def test_kl_div_with_targets_of_zero_and_nearly_zero(backend):
    x, target = tiny("kl_div", backend)
    target[:, ::3], x[:, ::6], target[:, 1] = 0, -math.inf, 1e-42
    check("kl_div", x, target)


def test_jsd_with_probabilities_of_zero_and_nearly_zero(backend):
    log_q, log_p = tiny("jsd", backend)
    log_q[:, ::2], log_p[:, ::3] = -math.inf, -math.inf
    log_q[:, 1], log_p[:, 1] = -87, -100
    check("jsd", log_q, log_p)


def test_divergences_of_half_inputs_are_float32(backend):
    for name in ("kl_div", "jsd"):
        check(name, *(arg.to(BF16) for arg in tiny(name, backend)))


@pytest.mark.parametrize("name", ["jsd", "fused_linear_jsd"])
def test_jsd_drops_ignored_rows(name, backend):
    args = [arg.float() for arg in tiny(name, backend)]
    labels = torch.arange(13, device=backend.device)
    labels[::3] = -100
    args[0][3] = math.nan
    check(name, *args, labels, 0.2)
    assert getattr(ops, name)(*args, labels.fill_(-100), 0.2) == 0


def test_fused_jsd_in_several_chunks_with_a_temperature(randn):
    rows = CHUNK_ROWS + 24
    student = randn(rows, 16, dtype=BF16), randn(40, 16, dtype=BF16)
    teacher = randn(rows, 8, dtype=BF16), randn(40, 8, dtype=BF16)
    student[0][CHUNK_ROWS:] *= 8
    check("fused_linear_jsd", *student, *teacher, None, 0.5, 2.0)


def test_fused_jsd_keeps_the_precision_of_logits_far_from_zero(backend):
    args = tiny("fused_linear_jsd", backend)
    for arg in args:
        arg[:, 0] = 16
    check("fused_linear_jsd", *args)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_no_rows(randn, backend):
    assert ops.jsd(randn(0, 5), randn(0, 5)) == 0
    assert ops.fused_linear_jsd(*[randn(0, 8), randn(5, 8)] * 2) == 0
    assert ops.kl_div(randn(0, 5), randn(0, 5)).isnan()
    assert ops.fused_linear_cross_entropy(randn(0, 8), randn(5, 8), randn(0).long()).isnan()


class TestFusedCrossEntropy:
    @pytest.fixture
    def args(self, backend):
        return tiny("fused_linear_cross_entropy", backend)

    @pytest.mark.parametrize("ignore_index", [-100, 7])
    def test_ignored_rows_leave_the_sum_and_the_count(self, args, ignore_index):
        x, weight, target = args
        target[::3], x[3] = ignore_index, math.nan
        check("fused_linear_cross_entropy", x, weight, target.int(), ignore_index)

    def test_no_counted_row_gives_nan(self, args):
        args[2].fill_(-100)
        assert ops.fused_linear_cross_entropy(*args).isnan()

    @pytest.mark.parametrize("label", [-1, 101, 2**32 + 5])
    def test_a_label_that_is_no_class_gives_nan(self, args, label):
        args[2][12] = label
        assert ops.fused_linear_cross_entropy(*args).isnan()

    def test_huge_float32_logits_with_labels_at_the_ends_of_tiles(self, randn, backend):
        target = torch.tensor([0, 255, 256, 511, 512, 519], device=backend.device)
        check("fused_linear_cross_entropy", 100 * randn(6, 24), randn(520, 24), target)


X, W, LABELS = torch.zeros(4, 8), torch.zeros(5, 8), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("kl_div", [X, W], "x and target must be matrices of one shape"),
        ("kl_div", [X[0], X[0]], "must be matrices"),
        ("kl_div", [X, X.double()], "not torch.float32 and torch.float64"),
        ("jsd", [X, X[:1]], "log_q and log_p must be matrices of one shape"),
        ("jsd", [X, X, LABELS[:3]], "labels must be [4]"),
        ("jsd", [X, X, LABELS.float()], "not torch.float32"),
        ("jsd", [X, X, None, 1.0], "beta must lie strictly between 0 and 1"),
        ("fused_linear_cross_entropy", [X, W.T, LABELS], "must be [R, H] and [V, H]"),
        ("fused_linear_cross_entropy", [X, W.half(), LABELS], "but weight is torch.float16"),
        ("fused_linear_cross_entropy", [X, W[:0], LABELS], "there are no classes"),
        ("fused_linear_cross_entropy", [X, W, LABELS[:1]], "target must be [4]"),
        ("fused_linear_jsd", [X, W, X, W[:3]], "but the teacher's are [4, 3]"),
        ("fused_linear_jsd", [X, W, X.double(), W], "teacher_x must be float16"),
        ("fused_linear_jsd", [X, W, X, W, None, 0.5, 0.0], "temperature must be positive"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, args, message):
    with pytest.raises(deuteron.Error) as caught:
        getattr(ops, name)(*args)
    assert caught.value.code == "assertion"
    assert message in str(caught.value).splitlines()[0]
