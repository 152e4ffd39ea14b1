import torch
import torch.nn.functional as F

from deuteron import ops

from ..attention import attend, backward_of, causal_mask, forced
from ..implementations import eager, ours, torch_compile, triton
from ..model import Operator, Shape, Variant
from .flash_attention import cost, inputs

SCALE = 1.3
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(2, 3, 37, 24)],
    "aligned": [(1, 2, 328, 128)],
    "suite": [(batch, 16, 16384 // batch, 128) for batch in (32, 8, 1)],
    "sweep": [(batch, 16, 16384 // batch, 128) for batch in (32, 16, 8, 4, 2, 1)],
}


def formula(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=SCALE)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return attend(q, k, v, mask_mod=causal_mask if causal else None, scale=SCALE)


FORWARD = Operator(
    name="blackwell_attentions",
    axes="B x H x S x D",
    variants=[
        Variant("full", torch.bfloat16, SHAPES, {"causal": False}),
        Variant("causal", torch.bfloat16, SHAPES, {"causal": True}),
    ],
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=[
        ours(ops.blackwell_attentions, note="not comparable with results on Blackwell"),
        eager(formula, only_on="cpu"),
        forced("cudnn", formula),
        forced("flash", formula),
        torch_compile(formula, autotune=False),
        triton("blackwell_attentions", backward=True),
    ],
    backward=backward_of(cost),
)
