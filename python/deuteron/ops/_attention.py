"""What the attention kernels share: checks of their arguments, and the online softmax."""

import math
from typing import Any, NamedTuple

import torch

import deuteron.language as dl

from ._dtypes import FLOATS


class Average(NamedTuple):
    """For each query, the softmax-weighted average of the values that it has seen so far."""

    top: torch.Tensor
    total: torch.Tensor
    acc: torch.Tensor

    def add(self, scores: torch.Tensor, values: torch.Tensor) -> "Average":
        top = torch.maximum(self.top, scores.amax(1))
        shift = torch.where(top == -math.inf, 0.0, top)
        rescale = torch.exp(self.top - shift)
        weights = torch.exp(scores - shift[:, None])
        total = self.total * rescale + weights.sum(1)
        acc = dl.dot(weights.to(values.dtype), values, acc=self.acc * rescale[:, None])
        return Average(top, total, acc)

    def result(self) -> torch.Tensor:
        return self.acc / self.total[:, None]

    def result_or_zeros(self) -> torch.Tensor:
        """A query whose keys are all masked gets zeros, not NaN."""
        return self.acc * torch.where(self.total == 0, 0.0, 1 / self.total)[:, None]


def empty_average(rows: Any, width: int) -> Average:
    return Average(dl.full([rows], -math.inf), dl.zeros([rows]), dl.zeros([rows, width]))


def check_dtypes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    assert q.dtype in FLOATS, f"q must be float16, bfloat16 or float32, not {q.dtype}"
    assert k.dtype == q.dtype and v.dtype == q.dtype, (
        f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
    )


def check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """For `q` [B, H, Sq, D] and `k`, `v` [B, H, Sk, D]."""
    assert q.dim() == 4 and k.dim() == 4, f"q and k need four axes, not {q.shape} and {k.shape}"
    assert k.size(0) == q.size(0) and k.size(1) == q.size(1) and k.size(3) == q.size(3), (
        f"q of shape {q.shape} and k of shape {k.shape} may differ in length alone"
    )
    assert v.shape == k.shape, f"k has shape {k.shape}, but v has {v.shape}"
    assert k.size(2) > 0 and k.size(3) > 0, f"k of shape {k.shape} has nothing to attend to"


def group_size(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, head_axis: int) -> int:
    """Checks the shapes of grouped-query attention, and gives the query heads of each key head."""
    assert q.dim() == 4 and k.dim() == 4, f"q and k need four axes, not {q.shape} and {k.shape}"
    assert k.size(0) == q.size(0) and k.size(3) == q.size(3), (
        f"q of shape {q.shape} and k of shape {k.shape} must agree in their first and last axes"
    )
    assert v.shape[:3] == k.shape[:3] and v.dim() == 4, (
        f"k of shape {k.shape} and v of shape {v.shape} may differ in their last axis alone"
    )
    assert k.size(1) > 0 and k.size(2) > 0 and k.size(3) > 0, (
        f"k of shape {k.shape} has nothing to attend to"
    )
    heads, key_heads = q.size(head_axis), k.size(head_axis)
    assert heads > 0 and heads % key_heads == 0, (
        f"the {heads} heads of q must be a multiple of the {key_heads} of k"
    )
    return dl.specialize(heads) // dl.specialize(key_heads)
