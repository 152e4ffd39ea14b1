"""Each operator against the benchmark's reference and gate, on each back end."""

import math
import re

import pytest
import torch

from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection, find_operator
from deuteron.bench.model import Case

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def one_for_each_kernel(shapes, ops=()):
    return list(
        {case.kernel: case for case in Selection("cpu", shapes, ops=ops).cases()[::-1]}.values()
    )


TINY = Selection("cpu", "tiny").cases()
ALIGNED = Selection("cpu", "aligned").cases()
# Operators whose floating-point arguments may have any one dtype, and all of whose sizes are free.
PLAIN = [
    "vector_add",
    "sum",
    "softmax",
    "rms_norm",
    "layer_norm",
    "cross_entropy",
    "gemm",
    "flash_attention",
]


def check(name, *args, dtype=None):
    gate = Gate(find_operator(name).reference(*args), dtype or args[0].dtype)
    gate.poison_allocator()
    assert gate.objection(getattr(ops, name)(*args)) is None


def placed(tensor, strides, offset):
    """The same values in other memory, with values between them that spoil any result."""
    size = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, strides, strict=True))
    filler = math.nan if tensor.is_floating_point() else min(2**30, torch.iinfo(tensor.dtype).max)
    return (
        tensor.new_full([size + 16], filler).as_strided(tensor.shape, strides, offset).copy_(tensor)
    )


def strided(tensor):
    """The first axis is the densest, no stride is 1, and the address is not aligned."""
    strides = [2 * math.prod(n + 1 for n in tensor.shape[:axis]) for axis in range(tensor.dim())]
    return placed(tensor, strides, offset=1)


def misaligned(tensor):
    return placed(tensor, tensor.stride(), offset=1)


def changed(value, change):
    if isinstance(value, list | tuple):
        return type(value)(changed(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def check_case(case, backend, change=lambda tensor: tensor):
    args = case.inputs(backend.device)
    gate = case.gate(args)
    gate.poison_allocator()
    assert gate.objection(case.kernel(*changed(args, change))) is None


@pytest.mark.parametrize("case", TINY, ids=str)
def test_sizes_that_are_multiples_of_no_tile(case, backend):
    check_case(case, backend)


@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_aligned_shapes_of_several_tiles_with_a_tail(case, backend):
    check_case(case, backend)


@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_aligned_dots_use_tma_and_wgmma(case):
    bound = case.kernel.bind(case.inputs("cpu"))
    if re.search(r"= dot\b", bound.to_code("ir")):
        # The prelude of each launch defines both in any case.
        launches = bound.to_code("cuda", "sm_90a").split("__global__")[1:]
        bodies = [code.split("#pragma nv_diag_suppress")[0] for code in launches]
        assert any("tma_load" in body and "wgmma_" in body for body in bodies)
    else:
        assert case.operator.memory_bound


@pytest.mark.parametrize("case", one_for_each_kernel("tiny"), ids=str)
def test_strided_inputs(case, backend):
    check_case(case, backend, strided)


@pytest.mark.parametrize("case", one_for_each_kernel("aligned"), ids=str)
def test_aligned_shapes_at_misaligned_addresses(case, backend):
    check_case(case, backend, misaligned)


@pytest.mark.parametrize("case", one_for_each_kernel("tiny", PLAIN), ids=str)
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_strided_inputs_of_each_dtype(case, dtype, backend):
    def change(tensor):
        return strided(tensor.to(dtype) if tensor.is_floating_point() else tensor)

    name, args = case.operator.name, changed(case.inputs(backend.device), change)
    check(name, *args, dtype=F32 if name == "cross_entropy" else None)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("case", one_for_each_kernel("tiny", PLAIN), ids=str)
def test_every_size_may_be_one(case, backend):
    check_case(Case(case.operator, case.variant, (1,) * len(case.shape)), backend)


def test_vector_add_of_integers(backend):
    x = torch.arange(1003, device=backend.device) + 2**40
    assert torch.equal(ops.vector_add(x, x), 2 * x)


def test_empty_inputs(randn):
    assert ops.softmax(randn(0, 37)).shape == (0, 37)
    assert ops.softmax(randn(4, 0)).shape == (4, 0)
    assert ops.sum(randn(0)).item() == 0
    assert ops.gemm(randn(3, 0), randn(0, 5)).tolist() == [[0] * 5] * 3


def test_sum_over_the_middle_of_three_axes(randn):
    check("sum", randn(5, 37, 11), 1)


def test_sum_accumulates_in_float32(backend):
    assert ops.sum(torch.ones(4096, dtype=BF16, device=backend.device)).item() == 4096


def test_softmax_of_huge_and_masked_values(randn):
    x = 1e4 * randn(13, 37) - 1e5
    x[:, :33:2] = -math.inf
    check("softmax", x)


def test_norms_take_float32_weights_with_half_rows(randn):
    x, weight, bias = randn(13, 37, dtype=BF16), randn(37), randn(37)
    check("layer_norm", x, weight, bias, 0.25)
    normalized = torch.nn.functional.rms_norm(x.float(), [37], eps=0.25).to(BF16)
    result = ops.rms_norm(x, weight, 0.25)
    assert result.dtype == F32
    assert Gate((normalized * weight).double(), BF16).objection(result.to(BF16)) is None


def test_layer_norm_of_rows_far_from_zero(randn):
    check("layer_norm", 100 + randn(13, 37), randn(37), randn(37), 1e-5)


class TestCrossEntropy:
    @pytest.fixture
    def args(self, randn, backend):
        return randn(13, 101), torch.randint(101, [13], device=backend.device)

    @pytest.mark.parametrize("ignore_index", [-100, 7])
    def test_ignored_rows_leave_the_sum_and_the_count(self, args, ignore_index):
        logits, target = args
        target[::3] = ignore_index
        check("cross_entropy", logits, target, ignore_index)

    def test_an_ignored_row_may_hold_anything(self, args):
        logits, target = args
        target[4] = -100
        expected = ops.cross_entropy(logits, target)
        logits[4] = math.nan
        assert ops.cross_entropy(logits, target) == expected

    def test_no_counted_row_gives_nan(self, args):
        logits, target = args
        assert ops.cross_entropy(logits, target.fill_(-100)).isnan()

    @pytest.mark.parametrize("label", [-1, 101, 2**32 + 5, -(2**62)])
    def test_a_label_that_is_no_class_gives_nan(self, args, label):
        logits, target = args
        target[12] = label
        assert ops.cross_entropy(logits, target).isnan()

    def test_int32_labels(self, args):
        logits, target = args
        check("cross_entropy", logits, target.int())


@pytest.mark.parametrize(("m", "n", "k"), [(19, 23, 37), (264, 280, 200)])
def test_gemm_with_a_bias(m, n, k, randn):
    check("gemm", randn(m, k, dtype=BF16), randn(k, n, dtype=BF16), 8 * randn(n, dtype=BF16))


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(70, 200, False), (70, 200, True), (200, 70, True)]
)
def test_attention_of_differing_lengths_with_heads_inside(queries, keys, causal, randn):
    q, k, v = (randn(2, s, 2, 64, dtype=F16).transpose(1, 2) for s in (queries, keys, keys))
    check("flash_attention", q, k, v, causal)


def test_attention_whose_maximum_keeps_rising(randn):
    q, k, v = (randn(1, 2, 328, 64, dtype=BF16) for _ in range(3))
    growth = torch.linspace(1, 40, 328, device=k.device, dtype=BF16)[:, None]
    check("flash_attention", q, k * growth, v, False)
