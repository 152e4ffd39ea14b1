"""The pointwise, gathering and gated operators, welford, and long sums."""

import math

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection, find_operator
from deuteron.bench.operators import roi_align
from deuteron.bench.operators.low_mem_dropout import DropoutJudge
from deuteron.ops import _roi_align

F16, BF16 = torch.float16, torch.bfloat16


def check(name, *args, dtype=torch.float32):
    gate = Gate(find_operator(name).reference(*args), dtype)
    gate.poison_allocator()
    assert gate.objection(getattr(ops, name)(*args)) is None


def interleaved_rope(q, k, cos, sin):
    def turned(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)

    return [x * cos + turned(x) * sin for x in (q, k)]


def swapping_the_gate(case):
    def mistake(*args):
        swapped = args[::-1] if len(args) == 2 else (args[0], args[2], args[1], args[3])
        return case.operator.reference(*swapped).to(BF16)

    return mistake


MISTAKES = {
    "vector_exp": lambda x: F.pad(x[:-1], (0, 1)).exp(),
    "embedding": lambda idx, weight: F.pad(weight[idx, :-1], (0, 1)),
    "low_mem_dropout": lambda x, p, seed: x * (torch.rand_like(x) > p),
    "rope": interleaved_rope,
    "gather_gemv": lambda w, idx, x: w[idx].to(torch.uint8).to(x.dtype) @ x,
    "roi_align": lambda *args: roi_align.as_products(*args[:-1], not args[-1]),
    "welford": lambda w, b, x: F.layer_norm(F.pad(x, (0, 8)), [len(w) + 8])[:, :-8] * w + b,
}


@pytest.mark.parametrize(
    "case", Selection("cpu", "tiny", ops=[*MISTAKES, "swiglu", "geglu"]).cases(), ids=str
)
def test_the_gate_rejects_a_plausible_mistake(case):
    args = case.inputs("cpu")
    mistake = MISTAKES.get(case.operator.name) or swapping_the_gate(case)
    assert "over the bound" in case.gate(args).objection(mistake(*args))


def test_a_long_sum_is_shared_out_and_repeatable(randn):
    x = 1 + randn(200_003)
    check("sum", x, 0)
    assert ops.sum(x) == ops.sum(x)
    assert "__cluster_dims__" not in ops.sum.bind((torch.empty(2**21),)).to_code("cuda", "sm_90a")


def test_embedding_of_an_index_out_of_range_is_nan(randn):
    weight = randn(5, 9, dtype=F16)
    out = ops.embedding(torch.tensor([4, 5, -1, 2**32, 0], device=weight.device), weight)
    assert torch.equal(out[[0, 4]], weight[[4, 0]]) and out[1:4].isnan().all()


def test_embedding_of_wide_rows(randn):
    weight = randn(5, 1100)
    check("embedding", torch.tensor([[4, 0, 4]], dtype=torch.int32, device=weight.device), weight)


class TestDropout:
    def test_the_mask_follows_the_seed_and_not_the_tiling(self, randn):
        x = randn(1003)
        out = ops.low_mem_dropout(x, 0.25, 123)
        retiled = deuteron.kernel(ops.low_mem_dropout.fn, config=deuteron.Config(block_sizes=[8]))
        assert torch.equal(retiled(x, 0.25, 123), out)
        assert torch.equal(ops.low_mem_dropout(x[:501], 0.25, 123), out[:501])
        agreement = ((ops.low_mem_dropout(x, 0.25, 124) == 0) == (out == 0)).float().mean()
        assert agreement.item() == pytest.approx(0.25**2 + 0.75**2, abs=0.07)

    def test_all_or_nothing(self, randn):
        x = randn(1003)
        assert torch.equal(ops.low_mem_dropout(x, 0.0, 1), x)
        assert not ops.low_mem_dropout(x, 1.0, 1).any()

    def test_the_judge_counts_what_is_dropped(self):
        x = torch.randn(1003)
        judge = DropoutJudge(x, 0.25, 0)
        assert "it drops 0 of 1003" in judge.objection(x / 0.75)
        assert "the shape is [1002]" in judge.objection(x[1:])


def test_rope_of_a_batch_with_heads_inside_and_tables_of_its_own(randn):
    q, k = (randn(2, 19, heads, 12, dtype=BF16).transpose(1, 2) for heads in (3, 1))
    for tables in (1, 2):
        args = q, k, randn(tables, 19, 12), randn(tables, 19, 12)
        expected = [tensor.contiguous() for tensor in find_operator("rope").reference(*args)]
        assert Gate(expected, BF16).objection(ops.rope(*args)) is None


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_gates_of_two_halves_in_float32_and_far_from_zero(name, randn):
    a, b = (4 * randn(3, 5, 88)).chunk(2, dim=2)
    check(name, a, b)
    a[0, 0, :4], b[0, 0, :4] = a.new_tensor([-1e30, -100, 100, 1e30]), 1
    assert getattr(ops, name)(a, b)[0, 0, :4].tolist() == pytest.approx([0, 0, 100, 1e30])


def test_gather_gemv_wraps_negative_indices_and_flags_bad_ones(randn):
    w, x = randn(3, 11, 1100, dtype=F16), randn(1100, dtype=F16)
    idx = torch.tensor([-1, 0, -3, 3, -4, 2**32], device=x.device)
    out = ops.gather_gemv(w, idx, x)
    assert Gate(w[idx[:3]].double() @ x.double(), F16).objection(out[:3]) is None
    assert out[3:].isnan().all()


def test_welford_merges_chunks_of_differing_means(randn):
    x = 100 + randn(2, 20_000)
    x[:, 9000:] += 5
    check("welford", randn(20_000), randn(20_000), x)


def roi_align_by_definition(x, rois, size, scale, ratio, aligned):
    def sample(plane, row, column):
        h, w = plane.shape[1:]
        if not (-1 <= row <= h and -1 <= column <= w):
            return 0
        row, column = min(max(row, 0), h - 1), min(max(column, 0), w - 1)
        i, j = int(row), int(column)
        rows = plane[:, i].lerp(plane[:, min(i + 1, h - 1)], row - i)
        return rows[:, j].lerp(rows[:, min(j + 1, w - 1)], column - j)

    def positions(low, high, bins):
        step = (high - low if aligned else max(high - low, 1)) / bins
        n = ratio if ratio > 0 else math.ceil(step)
        return [[low + (p + (i + 0.5) / n) * step for i in range(n)] for p in range(bins)]

    out = torch.zeros(len(rois), x.size(1), *size, dtype=torch.float64)
    for k, (image, *corners) in enumerate(rois.tolist()):
        x1, y1, x2, y2 = (corner * scale - 0.5 * aligned for corner in corners)
        for p, ys in enumerate(positions(y1, y2, size[0])):
            for q, xs in enumerate(positions(x1, x2, size[1])):
                samples = [sample(x[int(image)].double(), i, j) for i in ys for j in xs]
                out[k, :, p, q] = sum(samples) / max(len(samples), 1)
    return out


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (3, False), (-1, True), (0, False)])
def test_roi_align_of_boxes_that_cross_the_border_or_are_empty(ratio, aligned, randn):
    x = randn(2, 3, 11, 13)
    boxes = [
        [0, -7, -5, 9, 8],
        [1, 14.5, 9, 33, 31],
        [1, 5, 5, 5, 5],
        [0, 9, 9, 3, 4],
        [1, 50, 0, 60, 9],
    ]
    options = (2, 3), 0.5, ratio, aligned
    expected = roi_align_by_definition(x.cpu(), torch.tensor(boxes), *options).to(x.device)
    rois = x.new_tensor(boxes)
    torch.testing.assert_close(roi_align.reference(x, rois, *options), expected)
    assert Gate(expected, x.dtype).objection(ops.roi_align(x, rois, *options)) is None


@pytest.mark.parametrize("ratio", [1, 2, -1])
def test_roi_align_of_bins_of_any_size_in_a_last_group_of_channels(ratio, randn, monkeypatch):
    monkeypatch.setattr(_roi_align, "ENOUGH_THREADS", 1)
    x = randn(1, 11, 40, 48)
    corners = 52 * torch.rand(12, 4, generator=torch.Generator().manual_seed(0)) - 4
    rois = F.pad(corners, (1, 0))
    options = (3, 2), 1.0, ratio, True
    expected = roi_align_by_definition(x.cpu(), rois, *options).to(x.device)
    got = deuteron.kernel(ops.roi_align.fn)(x, rois.to(x.device), *options)
    assert Gate(expected, x.dtype).objection(got) is None


def test_roi_align_stays_in_bounds_whatever_the_boxes(randn):
    x = randn(2, 3, 11, 13)
    nan, inf = math.nan, math.inf
    boxes = [
        [2, 0, 0, 4, 4],
        [-1, 0, 0, 4, 4],
        [nan, 0, 0, 4, 4],
        [0, nan, 0, 4, 4],
        [0, 0, 0, inf, 1],
    ]
    out = ops.roi_align(x, x.new_tensor(boxes), 2, 1.0, 2)
    assert out[:3].isnan().all() and not out[3:].any()


def test_roi_align_of_a_vast_reversed_box_is_zero(randn):
    x = randn(1, 2, 5, 5)
    assert not ops.roi_align(x, x.new_tensor([[0, 1.5e9, 1.5e9, 0, 0]]), 1, 1.0, -1, True).any()


def test_the_compiled_rival_of_roi_align_is_right():
    (case,) = Selection("cpu", "aligned", ops=["roi_align"]).cases()
    args = case.inputs("cpu")
    assert case.gate(args).objection(roi_align.as_gathers(*args)) is None


def test_empty_inputs(randn):
    none = randn(0, 2).long()
    assert ops.embedding(none, randn(5, 3)).shape == (0, 2, 3)
    assert ops.low_mem_dropout(randn(0), 0.5, 1).shape == (0,)
    assert ops.roi_align(randn(1, 2, 3, 3), randn(0, 5), 2).shape == (0, 2, 2, 2)
    assert ops.swiglu_mlp(randn(0, 4), randn(6, 4), randn(6, 4), randn(4, 6)).shape == (0, 4)


Z = torch.zeros
IDX, Q, TABLE = Z(2, dtype=torch.int64), Z(1, 2, 5, 8), Z(1, 5, 8)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("vector_exp", [IDX], "not torch.int64"),
        ("embedding", [Z(2), Z(3, 4)], "idx must be int64 or int32"),
        ("embedding", [IDX, Z(3)], "weight must be a matrix"),
        ("low_mem_dropout", [Z(4), 1.5, 0], "p must be from 0 to 1"),
        ("low_mem_dropout", [Z(4), math.nan, 0], "p must be from 0 to 1"),
        ("rope", [Q, Q[:, :, :4], TABLE, TABLE], "may differ in their heads alone"),
        ("rope", [Q[..., :7], Q[..., :7], TABLE[..., :7], TABLE[..., :7]], "an even size"),
        ("rope", [Q, Q, TABLE[0], TABLE[0]], "1, 5, 8], not"),
        ("swiglu", [Z(4), Z(5)], "but b has"),
        ("geglu", [Z(4), Z(4).half()], "but b is torch.float16"),
        ("swiglu_mlp", [Z(2, 4), Z(6, 5), Z(6, 5), Z(4, 6)], "w_gate must be [I, 4]"),
        ("geglu_mlp", [Z(2, 4), Z(6, 4), Z(6, 4), Z(6, 4)], "w_down must be [4, 6]"),
        ("gather_gemv", [Z(3, 4, 5), IDX, Z(4)], "x must be [5]"),
        ("gather_gemv", [Z(3, 4, 5).short(), IDX, Z(5)], "w must be int8"),
        ("roi_align", [Q, Z(3, 4), 2], "rois must be [K, 5]"),
        ("roi_align", [Q, Z(3, 5), (2, 0)], "output_size must be positive"),
        ("welford", [Z(4, 5), Z(5), Z(5)], "x must be a matrix"),
        ("welford", [Z(5), Z(4), Z(4, 5)], "bias must be [5]"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, args, message):
    with pytest.raises(deuteron.Error) as caught:
        getattr(ops, name)(*args)
    assert caught.value.code == "assertion"
    assert message in str(caught.value).splitlines()[0]
