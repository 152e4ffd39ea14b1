"""The library calls that stand for eager in `flex_attention` on a GPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from deuteron.bench.catalog import Selection

RIVALS = ["eager_bias", "eager_varlen", "eager_unfused"]


def varlen_by_its_manual(q, k, v, bounds, _, longest, __, window_size):
    left, right = window_size
    parts = []
    for start, end in itertools.pairwise(bounds.tolist()):
        assert end - start <= longest
        kept = torch.ones(end - start, end - start, dtype=torch.bool).tril(right)
        kept = kept if left == -1 else kept.triu(-left)
        operands = (t[start:end].transpose(0, 1) for t in (q, k, v))
        parts.append(F.scaled_dot_product_attention(*operands, kept))
    return torch.cat(parts, 1).transpose(0, 1)


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_every_case_of_the_suite_has_one(mode):
    assert len(Selection("cuda", "suite", mode, ["flex_attention"], only=["eager"]).cases()) == 27


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "case",
    [
        case
        for mode in ("fwd", "bwd")
        for case in Selection("cuda", "aligned", mode, ["flex_attention"], only=RIVALS).cases()
    ],
    ids=str,
)
def test_they_pass_the_gate(case, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(varlen, "varlen_attn", varlen_by_its_manual)
    args = case.inputs(device)
    gate = case.gate(args)
    for rival in Selection("cuda", "aligned", only=RIVALS).implementations(case.operator):
        (setup,) = rival.candidates("cuda").values()
        assert gate.objection(setup(args)()) is None, rival.name
