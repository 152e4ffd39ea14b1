"""Gradients where a forward masks, ignores or repeats something, and the backwards by hand."""

import math

import pytest
import torch

from deuteron import ops
from deuteron.bench.accuracy import Gate, tensors_in
from deuteron.bench.catalog import Selection
from deuteron.bench.operators import _fp8
from deuteron.ops import _fused_linear, _fused_linear_backward, _integer_gemm

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

# The other back ends run the same IR, and the gate's test runs them.
pytestmark = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def tiny(name, variant=()):
    case = Selection("cpu", "tiny", "bwd", [name], variant).cases()[0]
    return case, *case.inputs("cpu")


def check(case, incoming, *args, reference_args=None, dtype=None):
    reference = case.operator.reference(incoming, *(reference_args or args))
    assert all(tensor.isfinite().all() for tensor in reference)
    wanted = [i for i in case.operator.backward.wanted if args[i] is not None]
    gradients = tensors_in(case.kernel.vjp(args, incoming, wrt=wanted))
    gate = Gate(reference, dtype or case.variant.dtype, any_order=True)
    assert gate.objection(gradients) is None
    return gradients


def autograd(function, incoming, args, wanted):
    wide = [a.double().requires_grad_() if i in wanted else a for i, a in enumerate(args)]
    function(*wide).backward(incoming.double())
    return [wide[i].grad for i in wanted]


@pytest.mark.parametrize("ignore_index", [-100, 7])
def test_cross_entropy_ignores_rows_whatever_they_hold(ignore_index, backend):
    case, one, logits, target = tiny("cross_entropy")
    target[::3], logits[1, ::2], target[1] = ignore_index, -math.inf, 1
    spoilt = logits.clone()
    spoilt[0], spoilt[3] = math.nan, -math.inf
    clean = logits, target, ignore_index
    (dz,) = check(case, 3 * one, spoilt, target, ignore_index, reference_args=clean)
    assert not dz[::3].any()


@pytest.mark.parametrize("name", ["cross_entropy", "fused_linear_cross_entropy"])
def test_no_counted_row_gives_zeros(name, backend):
    case, one, *args = tiny(name)
    args[-1].fill_(-100)
    assert not any(gradient.any() for gradient in tensors_in(case.kernel.vjp(args, one)))


@pytest.mark.parametrize(
    ("name", "shapes", "others"),
    [
        ("jagged_sum", [(0, 5)], [torch.tensor([0, 0, 0])]),
        ("jsd", [(0, 5), (0, 5)], []),
        ("gemm", [(3, 0), (0, 4)], []),
    ],
)
def test_a_sum_of_nothing_still_has_a_backward(name, shapes, others, backend):
    leaves = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    getattr(ops, name)(*leaves, *others).sum().backward()
    assert [leaf.grad.shape for leaf in leaves] == shapes


def test_kl_div_with_targets_of_zero(backend):
    _, one, x, target = tiny("kl_div")
    target[:, ::3], x[:, ::6] = 0, -math.inf
    dx, _ = ops.kl_div.vjp((x, target), one, wrt=["x"])
    torch.testing.assert_close(dx, -target / len(x))


def test_jsd_with_ignored_rows_and_probabilities_of_zero(backend):
    case, one, log_q, log_p = tiny("jsd")
    labels = torch.arange(len(log_q)) % 3 * -50
    log_q[:, ::3], log_p[:, ::2] = -80, -80
    zero_q, zero_p = (t.where(t > -80, -math.inf) for t in (log_q, log_p))
    zero_q[2] = math.nan
    check(case, one, zero_q, zero_p, labels, 0.3, reference_args=(log_q, log_p, labels, 0.3))


def test_softmax_of_masked_values(backend):
    case, g, x = tiny("softmax")
    x[:, :33:2] = -math.inf
    check(case, g, x)


def test_embedding_sums_repeated_indices_and_skips_bad_ones(backend):
    case, g, idx, weight = tiny("embedding")
    idx %= 3
    bad = idx.clone()
    bad[0, :2] = torch.tensor([-1, len(weight)])
    _, dw = ops.embedding.vjp((bad, weight), g)
    g[0, :2] = 0
    torch.testing.assert_close(dw, *case.operator.reference(g, idx, weight))


def test_welford_of_several_chunks(backend):
    case = tiny("welford")[0]
    x, g = torch.randn(2, 2, 2 * 8192 + 37)
    check(case, g, *torch.randn(2, x.size(1)), 3 + x, dtype=F32)


def test_decoding_attention_beyond_the_lengths_and_without_keys(backend):
    case, g, q, k, v, _ = tiny("decoding_attention")
    lengths = torch.tensor([0, 1, 17], dtype=torch.int32)
    beyond = (torch.arange(k.size(1)) >= lengths[:, None])[:, :, None, None]
    spoilt = [cache.masked_fill(beyond, math.nan) for cache in (k, v)]
    _, dk, dv = check(case, g, q, *spoilt, lengths, reference_args=(q, k, v, lengths))
    assert not (dk * beyond).any() and not (dv * beyond).any()


def test_flex_attention_with_grouped_heads_and_rows_without_keys(backend):
    case, g, q, k, v, *_ = tiny("flex_attention", ["causal"])
    dq, _, _ = check(case, g, q, k[:, :1], v[:, :1], None, lambda b, h, i, j: j < i - 3, None)
    assert not dq[:, :, :4].any()


@pytest.mark.parametrize(("queries", "keys"), [(20, 37), (37, 20)])
def test_causal_attention_of_differing_lengths(queries, keys, backend):
    case, g, q, k, v, _ = tiny("flash_attention")
    check(case, g[:, :, :queries], q[:, :, :queries], k[:, :, :keys], v[:, :, :keys], True)


@pytest.mark.parametrize("variant", ["tensorwise", "rowwise"])
def test_fp8_gemm_is_differentiated_by_the_dequantised_operands(variant, backend):
    case, g, a, b, scale_a, scale_b = tiny("fp8_gemm", [variant])
    scales = [scale * (1 + torch.rand_like(scale)) * 1e-4 for scale in (scale_a, scale_b)]
    check(case, g, *((t.float() * 100).to(_fp8.FP8) for t in (a, b)), *scales)


def test_fp8_rows_of_zeros_have_gradients(backend):
    case, g, xq, wq, x_scale, w_scale, bias = tiny("fp8_gemm_rowwise")
    x_scale[3] = w_scale[5] = 0
    check(case, g, xq, wq, x_scale, w_scale, bias)
    case, g, x1, *others = tiny("fp8_fused_quant_gemm_rowwise", ["silu_mul"])
    x1[3] = 0
    check(case, g, x1, *others)


def test_gather_gemv_of_floats_sums_over_repeated_indices(backend):
    args = torch.randn(4, 70, 37), torch.tensor([1, -1, 3, 1]), torch.randn(37)
    g = torch.randn(4, 70)
    expected = autograd(lambda w, idx, x: w[idx] @ x, g, args, [0, 2])
    assert Gate(expected, F32).objection(ops.gather_gemv.vjp(args, g)) is None


@pytest.mark.parametrize("rows", [1, _integer_gemm.MANY_GRADIENT_ROWS])
@pytest.mark.parametrize(
    ("name", "variant"),
    [("int4_gemm", []), *(("mixed_gemm", [v]) for v in ("w2a16", "w4a16", "w4a16_zero"))],
)
def test_packed_weights_with_few_and_many_rows(name, variant, rows, backend):
    case = tiny(name, variant)[0]
    check(case, *case.operator.inputs((rows, 5, 132), BF16, **case.variant.options))


@pytest.mark.parametrize("name", ["gather_gemv", "int4_gemm", "mixed_gemm", "fused_linear_jsd"])
def test_a_backward_by_hand_gives_each_gradient_alone(name, backend):
    case, g, *args = tiny(name)
    wanted = case.operator.backward.wanted
    together = case.kernel.vjp(args, g, wrt=wanted)
    for position in wanted:
        (alone,) = tensors_in(case.kernel.vjp(args, g, wrt=[position]))
        assert torch.equal(alone, together[position])


class TestFusedLosses:
    @pytest.fixture(autouse=True)
    def small_chunks(self, monkeypatch):
        monkeypatch.setattr(_fused_linear_backward, "CHUNK_LOGITS", 1)
        monkeypatch.setattr(_fused_linear_backward, "LEAST_CLASSES", 40)

    @pytest.mark.parametrize("dtype", [F16, F32], ids=str)
    def test_cross_entropy_in_chunks_with_ignored_rows(self, dtype, backend):
        case, one, x, weight, target = tiny("fused_linear_cross_entropy")
        target[::3] = 7
        check(case, 0.3 * one, x.to(dtype), weight.to(dtype), target, 7, dtype=dtype)

    def test_a_label_that_is_no_class_gives_nan(self, backend):
        case, one, x, weight, target = tiny("fused_linear_cross_entropy")
        target[2] = len(weight)
        assert case.kernel.vjp((x, weight, target), one)[0][2].isnan().all()

    def test_jsd_of_both_sides_with_all_options(self, backend, monkeypatch):
        monkeypatch.setattr(_fused_linear, "CHUNK_ROWS", 8)
        case, one, *layers = tiny("fused_linear_jsd")
        reference = Selection("cpu", "tiny", ops=[case.operator.name]).operators()[0].reference
        args = *(t.float() for t in layers), torch.arange(13) % 3 * -50, 0.3, 2.0
        expected = autograd(reference, 3 * one, args, range(4))
        assert Gate(expected, F32).objection(case.kernel.vjp(args, 3 * one)) is None
