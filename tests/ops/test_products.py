"""The matrix products beyond `gemm`: their options, tails, groups and refusals."""

import pytest
import torch

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection, find_operator
from deuteron.bench.model import Case
from deuteron.ops import _integer_gemm

F16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def zeroed(tensor, index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


def swapped_nibbles(w):
    return w << 4 | w >> 4 & 15


# The arguments with which the reference computes what a mistaken kernel would.
MISTAKES = {
    "addmm": lambda c, a, b: (c[:1], a, b),
    "grouped_gemm": lambda a, b: (a, [b[0]] * len(b)),
    "fp8_gemm": lambda a, b, *scales: (a[:, :-16], b[:-16], *scales),
    "fp8_gemm_rowwise": lambda x, w, sx, sw, bias: (x, w, sx.roll(1), sw, bias),
    "fp8_gemm_blockwise": lambda x, w, sx, sw: (x, w, zeroed(sx, (..., -1)), sw),
    "fp8_gemm_rowwise_grouped": lambda a, b, counts, *scales: (a, b, counts.flip(0), *scales),
    "fp8_fused_quant_gemm_rowwise": lambda x1, x2, *w: (x1, zeroed(x2, (..., slice(32, 48))), *w),
    "int4_gemm": lambda x, w: (x, swapped_nibbles(w)),
    "bf16xint16_gemm": lambda x, w: (x[:, :-1], w[:-1]),
    "mixed_gemm": lambda a, w, *tables: (a, swapped_nibbles(w), *tables),
}


def case_of(name, shape, variant=0):
    operator = find_operator(name)
    return Case(operator, operator.variants[variant], shape)


def check(case, args):
    gate = case.gate(args)
    gate.poison_allocator()
    assert gate.objection(case.kernel(*args)) is None


@pytest.mark.parametrize("case", Selection("cpu", "tiny", ops=list(MISTAKES)).cases(), ids=str)
def test_gate_rejects_a_plausible_mistake(case):
    args = case.inputs("cpu")
    wrong = case.operator.reference(*MISTAKES[case.operator.name](*args))
    dtype = case.variant.dtype
    wrong = [t.to(dtype) for t in wrong] if isinstance(wrong, list) else wrong.to(dtype)
    assert "over the bound" in case.gate(args).objection(wrong)


@pytest.mark.parametrize("variant", [0, 1], ids=["tensorwise", "rowwise"])
def test_fp8_scales_other_than_one(variant, backend):
    case = case_of("fp8_gemm", (72, 80, 144), variant)
    a, b, *scales = case.inputs(backend.device)
    check(case, (a, b, *(2 + torch.rand_like(scale) for scale in scales)))


def test_each_block_has_its_own_scale(backend):
    case = case_of("fp8_gemm_blockwise", (264, 272, 336))
    xq, wq, *scales = case.inputs(backend.device)
    check(case, (xq, wq, *(torch.randn_like(scale) for scale in scales)))


def test_counts_cannot_leave_the_matrix(backend):
    case = case_of("fp8_gemm_rowwise_grouped", (4, 80, 32, 64))
    a, b, counts, *scales = case.inputs(backend.device)
    gate = case.gate((a, b, counts.new_tensor([0, 70, 10, 0]), *scales))
    wild = counts.new_tensor([-5, 70, 2**31 - 1, 2**31 - 1])
    assert gate.objection(case.kernel(a, b, wild, *scales)) is None


def test_rows_of_zeros_are_quantised_to_zeros(backend):
    case = case_of("fp8_fused_quant_gemm_rowwise", (19, 23, 48))
    x1, *rest = case.inputs(backend.device)
    assert case.kernel(zeroed(x1, 3), *rest)[3].tolist() == [0] * 23


def test_int4_keeps_the_leading_axes(backend):
    case = case_of("int4_gemm", (6, 23, 38))
    x, w = case.inputs(backend.device)
    gate = Gate(case.operator.reference(x, w).view(2, 3, 23), BF16)
    assert gate.objection(ops.int4_gemm(x.view(2, 3, 38), w)) is None


@pytest.mark.parametrize("variant", [0, 1, 2], ids=["w2a16", "w4a16", "w4a16_zero"])
def test_few_rows_of_many_weights_are_summed_in_parts(variant, backend, monkeypatch):
    monkeypatch.setattr(_integer_gemm, "MANY_WEIGHTS", 1)
    kernel = deuteron.kernel(ops.mixed_gemm.fn)
    case = case_of("mixed_gemm", (3, 144, 2 * _integer_gemm.PART + 192), variant)
    args = case.inputs(backend.device)
    assert kernel.bind(args).to_code("cuda", "sm_90a").count("__global__") == 2
    assert case.gate(args).objection(kernel(*args)) is None


@pytest.mark.parametrize("many_weights", [1, _integer_gemm.MANY_WEIGHTS])
def test_a_config_of_2_bit_weights_has_three_sizes_on_either_path(
    many_weights, backend, monkeypatch
):
    monkeypatch.setattr(_integer_gemm, "MANY_WEIGHTS", many_weights)
    kernel = deuteron.kernel(ops.mixed_gemm.fn, config=deuteron.Config(block_sizes=[8, 64, 32]))
    case = case_of("mixed_gemm", (3, 144, _integer_gemm.PART + 192), 0)
    args = case.inputs(backend.device)
    assert case.gate(args).objection(kernel(*args)) is None


@pytest.mark.parametrize("variant", [0, 1, 2], ids=["w2a16", "w4a16", "w4a16_zero"])
def test_weights_are_exactly_as_defined(variant, backend):
    case = case_of("mixed_gemm", (192, 80, 192), variant)
    a, *weights = case.inputs(backend.device)
    identity = torch.eye(192, dtype=BF16, device=a.device)
    want = case.operator.reference(identity, *weights)
    assert torch.equal(ops.mixed_gemm(identity, *weights).double(), want)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_int16_weights_for_many_rows(backend):
    case = case_of("bf16xint16_gemm", (8192, 8, 8))
    check(case, case.inputs(backend.device))


def test_groups_take_one_launch():
    args = case_of("grouped_gemm", (136, 0, 264, 152, 200)).inputs("meta")
    assert ops.grouped_gemm.bind(args).to_code("cuda", "sm_90a").count("__global__") == 1


def test_all_groups_may_be_empty(randn):
    outs = ops.grouped_gemm([randn(0, 8)] * 2, [randn(8, 5)] * 2)
    assert [out.shape for out in outs] == [(0, 5)] * 2


def z(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


Q, X, W = z(4, 8, dtype=FP8), z(4, 8, dtype=BF16), z(4, 6, dtype=torch.int8)
COUNTS = z(3, dtype=torch.int32)
REFUSALS = [
    ("addmm", [z(6), z(4, 5), z(5, 6)], "c must have the shape [4, 6]"),
    ("addmm", [z(4, 6), z(4, 5), z(7, 6)], "K is 5 in the left operand, but 7"),
    ("addmm", [z(4, 6), z(4, 5), z(5)], "must be matrices"),
    ("grouped_gemm", [[z(4, 5)], []], "a has 1 matrices, but b has 0"),
    ("grouped_gemm", [[z(4, 5)] * 2, [z(5, 6), z(5, 7)]], "each b must have the shape [5, 6]"),
    ("grouped_gemm", [[z(4, 5), z(4, 5, dtype=F16)], [z(5, 6)] * 2], "a holds both"),
    ("fp8_gemm", [X, Q.T, z(), z()], "must be float8_e4m3fn"),
    ("fp8_gemm", [Q, Q.T, z(4, 1), z()], "scale_b must have the shape [1, 4]"),
    ("fp8_gemm_rowwise", [Q, Q, z(4), z(1)], "w_scale must have the shape [4]"),
    ("fp8_gemm_rowwise", [Q, Q, z(4), z(4), z(4)], "bias must be torch.bfloat16"),
    ("fp8_gemm_blockwise", [Q, Q, z(4, 1), z(1, 1)], "x_scale must have the shape [1, 1]"),
    ("fp8_gemm_rowwise_grouped", [Q, Q, COUNTS, z(4), z(4)], "3 groups cannot share the 4 rows"),
    ("fp8_gemm_rowwise_grouped", [Q, Q, z(2), z(4), z(4)], "m_sizes must be torch.int32"),
    ("fp8_fused_quant_gemm_rowwise", [X, X[:1], Q, z(4)], "x2 must have the shape [4, 8]"),
    ("int4_gemm", [X, W[:3]], "K is 8 in the left operand, but 6"),
    ("int4_gemm", [X, W.to(torch.uint8)], "packed in int8"),
    ("bf16xint16_gemm", [X, X.T], "the other int16"),
    ("mixed_gemm", [X, W], "K is 8 in the left operand, but 24"),
    ("mixed_gemm", [X, W, X], "scales must have the shape [1, 6]"),
    ("mixed_gemm", [X, W, None, X], "zeros need scales"),
]


@pytest.mark.parametrize(("name", "args", "message"), REFUSALS)
def test_arguments_that_do_not_fit_are_refused(name, args, message):
    with pytest.raises(deuteron.Error) as caught:
        getattr(ops, name)(*args)
    assert caught.value.code == "assertion"
    assert message in str(caught.value).splitlines()[0]
