"""The attention operators' masks, edge cases and bad arguments."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.attention import attend, causal_mask, library_block_mask, library_flex
from deuteron.bench.catalog import Selection, find_operator

F16, BF16, F32, F8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def check(result, reference):
    assert Gate(reference, result.dtype).objection(result) is None


def integers(values, backend):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def flex_mistake(q, k, v, score_mod, mask_mod, _):
    if score_mod and mask_mod:
        return attend(q, k, v, None, mask_mod)
    if mask_mod:
        return attend(q, k, v, None, lambda b, h, i, j: mask_mod(b, h, i, j - 1))
    return attend(q, k[:, :, :-1], v[:, :, :-1], score_mod)


def reference_of(name):
    return find_operator(name).reference


MISTAKES = {
    "blackwell_attentions": reference_of("flash_attention"),
    "fp8_attention": lambda q, k, v, _: attend(q, k[:, :, :32], v[:, :, :32]),
    "flex_attention": flex_mistake,
    "template_attention": lambda q, k, v, n: reference_of("template_attention")(q, k, v, n - 1),
    "decoding_attention": lambda q, k, v, n: reference_of("decoding_attention")(q, k, v, n - 1),
    "ragged_attention": lambda q, k, v, offsets, targets, longest: reference_of("ragged_attention")(
        q, k, v, offsets, 0 * targets, longest
    ),
}


@pytest.mark.parametrize("case", Selection("cpu", "tiny", ops=list(MISTAKES)).cases(), ids=str)
def test_gate_rejects_a_plausible_mistake(case):
    args = case.inputs("cpu")
    if case.variant.name == "rel":  # Only the first few keys have any weight.
        mistake = attend(*args[:3])
    else:
        mistake = MISTAKES[case.operator.name](*args)
    assert "over the bound" in case.gate(args).objection(mistake.to(case.variant.dtype))


def test_causal_fp8_with_row_major_values(randn):
    q, k, v = (randn(1, 2, 200, 64, dtype=F8) for _ in range(3))
    gate = Gate(attend(q, k, v, mask_mod=causal_mask), BF16, 0.1)
    assert gate.objection(ops.fp8_attention(q, k, v, True)) is None


class TestFlex:
    @staticmethod
    def mods(randn, queries, keys):
        bias, slopes = randn(4, queries, keys), randn(2)
        is_live = torch.arange(queries, device=bias.device) % 7 > 0

        def score_mod(score, b, h, i, j):
            return score * slopes[b] + bias[h, i, j]

        return score_mod, lambda b, h, i, j: is_live[i] & (j + h > i)

    @pytest.mark.filterwarnings("ignore:flex_attention called without")
    @pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
    def test_mods_mean_what_they_mean_to_pytorch(self, randn):
        from torch.nn.attention.flex_attention import create_block_mask

        q, k, v = randn(2, 4, 23, 8), randn(2, 2, 19, 8), randn(2, 2, 19, 12)
        score_mod, mask_mod = self.mods(randn, 23, 19)
        theirs = create_block_mask(mask_mod, 2, 4, 23, 19, "cpu")
        expected = library_flex(q, k, v, score_mod, theirs, scale=0.5, enable_gqa=True)
        check(ops.flex_attention(q, k, v, score_mod, mask_mod, scale=0.5), expected)
        check(expected.contiguous(), attend(q, k, v, score_mod, mask_mod, 0.5))

    @pytest.mark.parametrize("has_block_mask", [False, True])
    def test_captured_tensors_grouped_heads_and_fully_masked_rows(self, has_block_mask, randn):
        q, k, v = (randn(2, *shape, dtype=F16) for shape in [(4, 150, 64), *[(2, 140, 64)] * 2])
        score_mod, mask_mod = self.mods(randn, 150, 140)
        mask = ops.create_block_mask(mask_mod, None, 4, 150, 140, q.device)
        out = ops.flex_attention(q, k, v, score_mod, mask_mod, mask if has_block_mask else None)
        check(out, attend(q, k, v, score_mod, mask_mod))
        assert not out[:, :, ::7].any()
        assert not out[:, :, 143:].any()

    def test_empty_blocks_are_not_read(self, randn, backend):
        blocks = integers([[2, 0, 1, 2, 0], [0, 0, 0, 0, 0], [0, 0, 2, 0, 0]], backend)

        def mask_mod(b, h, i, j):
            kind = blocks[i // 128, j // 128]
            return (kind == 2) | ((kind == 1) & (j % 3 == 0))

        mask = ops.create_block_mask(mask_mod, 1, 1, 300, 600, blocks.device)
        assert mask.runs[0, 0, :, 0].tolist() == [2, 0, 1]
        assert mask.runs[0, 0, 0, 1:5].tolist() == [0, 1, 2, 4]
        assert torch.equal(mask.is_full[0, 0], blocks == 2)

        q, k, v = (randn(1, 2, length, 64, dtype=BF16) for length in (300, 600, 600))
        reference = attend(q, k, v, None, mask_mod)
        v[:, :, 128:256] = v[:, :, 512:] = math.nan
        check(ops.flex_attention(q, k, v, None, mask_mod, mask), reference)

    def test_block_mask_keeps_the_blocks_that_pytorch_keeps(self):
        (case,) = Selection("cpu", "aligned", "fwd", ["flex_attention"], ["document_mask"]).cases()
        q, k, _, _, mask_mod, mask = case.inputs("cpu")
        expected = library_block_mask(mask_mod, 1, q, k).to_dense()[0, 0]
        kept = torch.zeros_like(expected)
        for row, runs in enumerate(mask.runs[0, 0]):
            for begin, end in runs[1 : 1 + 2 * runs[0]].view(-1, 2):
                kept[row, begin:end] = 1
        assert torch.equal(kept, expected)

    @pytest.mark.cuda_only
    def test_a_window_skips_tiles_without_a_block_mask(self, randn):
        def mask_mod(b, h, i, j):
            return (j <= i + 700) & (i + 700 - j <= 20)

        q, k, v = (randn(1, 1, length, 64, dtype=BF16) for length in (64, 1400, 1400))
        reference = attend(q, k, v, None, mask_mod)
        v[:, :, :256] = v[:, :, 1280:] = math.nan
        check(ops.flex_attention(q, k, v, None, mask_mod), reference)


class TestDecoding:
    @pytest.mark.parametrize(("dtype", "d"), [(BF16, 128), (F32, 20)], ids=str)
    def test_nothing_past_the_lengths_counts(self, dtype, d, randn, backend):
        lengths = [0, 2, 129, 300]
        q, k, v = (randn(4, *shape, d, dtype=dtype) for shape in [(3, 6), (300, 2), (300, 2)])
        expected = torch.zeros_like(q, dtype=torch.float64)
        for b, n in enumerate(lengths):
            for i in range(max(3 - n, 0), 3):
                parts = q[b, i : i + 1], k[b, : n - 2 + i], v[b, : n - 2 + i]
                heads = (part.double().transpose(0, 1) for part in parts)
                expected[b, i] = F.scaled_dot_product_attention(*heads, enable_gqa=True)[:, 0]
            k[b, n:] = v[b, n:] = math.nan
        out = ops.decoding_attention(q, k, v, integers(lengths, backend))
        for b in range(4):
            check(out[b], expected[b])

    def test_lengths_stay_within_the_cache(self, randn, backend):
        args = randn(2, 1, 2, 8), randn(2, 9, 1, 8), randn(2, 9, 1, 8)
        out = ops.decoding_attention(*args, torch.tensor([-5, 2**40], device=backend.device))
        check(out, reference_of("decoding_attention")(*args, integers([0, 9], backend)))


def hstu(q, k, v, targets, longest, reach, context):
    """One sequence, by the ids that HSTU gives to its tokens."""
    position = torch.arange(len(q), device=q.device)
    shift = max(context - 1, 0)
    last = len(q) - shift - targets
    ids = (position - shift).clamp(min=0).clamp(max=last)
    distance = ids[:, None] - ids
    kept = (position[:, None] == position) | (distance > 0)
    if reach:
        kept &= distance <= reach
    if context:
        kept |= (ids[:, None] == 0) & (ids < last)
    q, k, v = (tensor.double().transpose(0, 1) for tensor in (q, k, v))
    return ((F.silu(q @ k.mT / q.size(2)) / longest * kept) @ v).transpose(0, 1)


class TestRagged:
    @pytest.mark.parametrize(
        ("dtype", "targets", "reach", "context"),
        [(F32, 0, 0, 0), (F16, 9, 5, 0), (BF16, 9, 0, 3), (BF16, 9, 30, 3)],
        ids=str,
    )
    def test_masks_and_empty_sequences(self, dtype, targets, reach, context, randn, backend):
        lengths = [0, 290, 0, 20, 0]
        q, k, v = (2 * randn(310, 1, 64, dtype=dtype) for _ in range(3))
        offsets = integers([0, 0, 290, 290, 310, 310], backend)
        counts = integers([targets] * 5, backend) if targets else None
        out = ops.ragged_attention(q, k, v, offsets, counts, 300, reach, context)
        parts = zip(*(tensor.split(lengths) for tensor in (q, k, v)), strict=True)
        check(out, torch.cat([hstu(*part, targets, 300, reach, context) for part in parts]))

    def test_a_sequence_does_not_feel_its_neighbours(self, randn, backend):
        q, k, v = (randn(200, 2, 64, dtype=BF16) for _ in range(3))
        for tensor in (q, k, v):
            tensor[:30] = tensor[170:] = math.nan
        offsets, targets = integers([0, 30, 170, 200], backend), integers([0, 500, 0], backend)
        out = ops.ragged_attention(q, k, v, offsets, targets, 140)
        check(out[30:170], hstu(q[30:170], k[30:170], v[30:170], 140, 140, 0, 0))

    def test_no_tokens(self, randn, backend):
        q = randn(0, 2, 8)
        assert ops.ragged_attention(q, q, q, integers([0, 0], backend), None, 4).shape == q.shape


@pytest.mark.parametrize(
    "case", Selection("cpu", "suite", ops=list(MISTAKES), first_input=-1).cases(), ids=str
)
def test_the_softmax_runs_while_a_product_does(case):
    code = case.kernel.bind(case.inputs("meta")).to_code("cuda", "sm_90a").split("__global__")[1]
    assert re.search(r"wgmma_wait<1>.*(power_of_two|tanh).*wgmma_wait<0>", code, re.DOTALL)


Q, ROWS, INTS = torch.zeros(2, 4, 6, 8), torch.zeros(6, 2, 8), torch.zeros(2, dtype=torch.int32)
BAD_ARGUMENTS = [
    ("blackwell_attentions", [Q, Q[:1], Q[:1]], "may differ in length alone"),
    ("template_attention", [Q, Q, Q.half()], "must have one dtype"),
    ("fp8_attention", [Q, Q, Q], "must be float8_e4m3fn"),
    ("flex_attention", [Q[0], Q, Q], "need four axes"),
    ("flex_attention", [Q, Q[:1], Q[:1]], "first and last axes"),
    ("flex_attention", [Q, Q, Q[:, :, :5]], "may differ in their last axis alone"),
    ("flex_attention", [Q, Q[:, :3], Q[:, :3]], "4 heads of q must be a multiple of the 3"),
    ("flex_attention", [Q, Q[:, :, :0], Q[:, :, :0]], "nothing to attend to"),
    ("flex_attention", [Q, Q, Q, None, None, None, -1.0], "scale must be positive"),
    ("flex_attention", [Q, Q, Q, None, causal_mask, INTS], "must come from"),
    ("create_block_mask", [causal_mask, 1, 1, 4, 0, Q.device], "cannot attend to 0 keys"),
    ("create_block_mask", [causal_mask, -1, 1, 4, 4, Q.device], "cannot be negative"),
    ("decoding_attention", [Q, Q, Q, INTS[:1]], "cache_seqlens must be [2]"),
    ("decoding_attention", [Q, Q, Q, INTS.float()], "not torch.float32"),
    ("decoding_attention", [Q, Q[:, :, :4], Q[:, :, :4], INTS], "a multiple of the 4"),
    ("ragged_attention", [Q, Q, Q, INTS, None, 6], "need three axes"),
    ("ragged_attention", [ROWS, ROWS[:5], ROWS, INTS, None, 6], "but k has"),
    ("ragged_attention", [ROWS, ROWS, ROWS[:5], INTS, None, 6], "last axis alone"),
    ("ragged_attention", [ROWS, ROWS, ROWS, INTS.float(), None, 6], "offsets must be"),
    ("ragged_attention", [ROWS, ROWS, ROWS, INTS, INTS, 6], "num_targets must be 1 integers"),
    ("ragged_attention", [ROWS, ROWS, ROWS, INTS, None, 0], "max_length must be positive"),
    ("ragged_attention", [ROWS, ROWS, ROWS, INTS, None, 6, -1], "below 0"),
]


@pytest.mark.parametrize(("name", "args", "message"), BAD_ARGUMENTS)
def test_arguments_that_do_not_fit_are_refused(name, args, message):
    with pytest.raises(deuteron.Error) as caught:
        getattr(ops, name)(*args)
    assert message in str(caught.value).splitlines()[0]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    ("sizes", "mask_mod", "message"),
    [
        ((1, 1, 6, 7), causal_mask, "is for 6 x 7 pairs, not 6 x 6"),
        ((3, 1, 6, 6), causal_mask, "is for a batch of 3"),
        ((1, 1, 6, 6), None, "needs the mask_mod"),
    ],
)
def test_a_block_mask_that_does_not_fit_is_refused(sizes, mask_mod, message, backend):
    mask = ops.create_block_mask(causal_mask, *sizes, Q.device)
    with pytest.raises(deuteron.Error, match=message):
        ops.flex_attention(Q, Q, Q, None, mask_mod, mask)
