import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from deuteron import ops
from deuteron.ops._flex_attention import BlockMask, empty_tables

from ..attention import (
    Mod,
    approximate_tanh,
    attend,
    backward_of,
    biased,
    causal_mask,
    dense_bias,
    forced,
    library_block_mask,
    library_flex,
)
from ..implementations import eager, ours, torch_compile, triton
from ..model import SEED, Args, Cost, Implementation, Operator, Setup, Shape, Variant

CAP = 20
MODS = [
    "noop",
    "causal",
    "rel",
    "head_bias",
    "alibi",
    "sliding_window",
    "document_mask",
    "prefix_lm",
    "softcap",
]
SHAPES: dict[str, list[Shape]] = {
    "tiny": [(2, 3, 37, 24)],
    "aligned": [(1, 2, 328, 128)],
    "suite": [(8, 16, s, 128) for s in (128, 1024, 4096)],
    "sweep": [(8, 16, 2**i, 128) for i in range(7, 15)],
}
# Two documents of several tiles, as one alone would be the causal mask.
DOCUMENT_SHAPES: dict[str, list[Shape]] = {**SHAPES, "aligned": [(2, 1, 264, 128)]}


def _reach(length: int) -> int:
    """The size of the window, and of the prefix."""
    return 128 if length >= 128 else 5


def _document_lengths(batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(SEED)
    joined = torch.randint(batch, [batch * (length - 1)], generator=generator, device="cpu")
    return 1 + joined.bincount(minlength=batch)


def softcap(tanh: Mod) -> Mod:
    return lambda score, b, h, i, j: CAP * tanh(score * (1 / CAP))


def _score_mod(mod: str, heads: int) -> Mod | None:
    return {
        "rel": lambda score, b, h, i, j: score + (i - j),
        "head_bias": lambda score, b, h, i, j: score + 2 * h,
        "alibi": lambda score, b, h, i, j: score + (j - i) * torch.exp2(-8 * (h + 1) / heads),
        "softcap": softcap(torch.tanh),
    }.get(mod)


def _mask_mod(mod: str, reach: int) -> Mod | None:
    return {
        **dict.fromkeys(["causal", "alibi", "softcap"], causal_mask),
        "sliding_window": lambda b, h, i, j: (j <= i) & (i - j <= reach),
        "prefix_lm": lambda b, h, i, j: (j < reach) | (j <= i),
    }.get(mod)


def inputs(shape: Shape, dtype: torch.dtype, mod: str) -> Args:
    q, k, v = (torch.randn(shape, dtype=dtype) for _ in range(3))
    mods = _score_mod(mod, shape[1]), _mask_mod(mod, _reach(shape[2]))
    return (8 * q if mod == "softcap" else q), k, v, *mods, None


def _block_mask(mask_mod: Mod, tokens: int, device: torch.device) -> BlockMask:
    if device.type != "meta":
        return ops.create_block_mask(mask_mod, 1, 1, tokens, tokens, device)
    return BlockMask(*empty_tables(1, 1, tokens, tokens, device), tokens, tokens)  # For compiling.


def document_inputs(shape: Shape, dtype: torch.dtype, mod: str) -> Args:
    batch, heads, length, d = shape
    tokens = batch * length
    q, k, v = (torch.randn(1, heads, tokens, d, dtype=dtype) for _ in range(3))
    document = torch.repeat_interleave(_document_lengths(batch, length)).to(q.device, torch.int32)

    def mask_mod(b: Any, h: Any, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (document[i] == document[j]) & (j <= i)

    return q, k, v, None, mask_mod, _block_mask(mask_mod, tokens, q.device)


def reference(*args: Any) -> torch.Tensor:
    return attend(*args[:5])


def formula(*args: Any) -> torch.Tensor:
    return reference(*args).to(args[0].dtype)


def dense(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *mods: Any) -> torch.Tensor:
    """For no mask, or the causal one."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=mods[1] is not None)


def with_bias(*args: Any) -> Args:
    q, k, v, score_mod, mask_mod, _ = args
    return q, k, v, dense_bias(q, score_mod, mask_mod)


def _starts_document(mask_mod: Mod, i: torch.Tensor) -> torch.Tensor:
    """One starts at each token that does not see the token before."""
    return (i == 0) | ~mask_mod(0, 0, i, (i - 1).clamp(min=0))


def with_bounds(mod: str, *args: Any) -> Args:
    q, k, v, _, mask_mod, _ = args
    i = torch.arange(q.size(2), dtype=torch.int32, device=q.device)
    starts = i[_starts_document(mask_mod, i)] if mod == "document_mask" else i[:1]
    bounds = F.pad(starts, (0, 1), value=len(i))
    reach = _reach(len(i)) if mod == "sliding_window" else -1
    return q, k, v, bounds, int(bounds.diff().max()), reach


def windowed(*args: Any) -> torch.Tensor:
    """FlashAttention on packed sequences. The batch counts as more heads, to spare a copy."""
    from torch.nn.attention.varlen import varlen_attn

    *operands, bounds, longest, reach = args
    q, k, v = (t.flatten(0, 1).transpose(0, 1) for t in operands)
    out: Any = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(reach, 0))
    return out.transpose(0, 1).contiguous().view(operands[0].shape)


def unfused(*args: Any) -> torch.Tensor:
    """A sequence at a time. The scores are in float32, since bf16 ones fail the gate."""
    *operands, score_mod, mask_mod, _ = args
    j = torch.arange(operands[0].size(2), device=operands[0].device)
    indices = 0, 0, j[:, None], j
    dropped = ~mask_mod(*indices)

    def one(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = score_mod((q.float() * q.size(2) ** -0.5) @ k.float().mT, *indices)
        return scores.masked_fill_(dropped, -math.inf).softmax(2).to(v.dtype) @ v

    return torch.stack(list(map(one, *operands)))


def _libraries(mod: str) -> list[Implementation]:
    """What eager PyTorch offers on a GPU."""
    bias = eager(biased, "eager_bias", only_on="cuda", prepare=with_bias)
    varlen = eager(windowed, "eager_varlen", only_on="cuda", prepare=partial(with_bounds, mod))
    return {
        **{name: [forced("cudnn", dense)] for name in ("noop", "causal")},
        "sliding_window": [bias, varlen],
        "document_mask": [varlen],
        "softcap": [eager(unfused, "eager_unfused", only_on="cuda")],
    }.get(mod, [bias])


def for_library(mod: str, *args: Any) -> Args:
    q, k, v, score_mod, mask_mod, _ = args
    if mod == "softcap":
        score_mod = softcap(approximate_tanh(with_gradient=q.requires_grad))
    return q, k, v, score_mod, library_block_mask(mask_mod, 1, q, k)


def for_triton(mod: str, *args: Any) -> Args:
    q, k, v, _, mask_mod, _ = args
    starts = None
    if mod == "document_mask":
        i = torch.arange(q.size(2), dtype=torch.int32, device=q.device)
        starts = torch.where(_starts_document(mask_mod, i), i, 0).cummax(0).values
    return q, k, v, mod, _reach(q.size(2)), starts


def _triton(mod: str) -> Implementation:
    """It cannot call the mods among the inputs, so it is told which they are."""
    note = "the documents' bounds are found outside the timing" if mod == "document_mask" else ""
    rival = triton("flex_attention", note=note)

    def told(setup: Setup) -> Setup:
        return lambda args: setup(for_triton(mod, *args))

    def candidates(device: str) -> dict[str, Setup]:
        return {name: told(setup) for name, setup in rival.candidates(device).items()}

    return replace(rival, candidates=candidates)


def cost(shape: Shape, dtype: torch.dtype, mod: str) -> Cost:
    batch, heads, s, d = shape
    lengths = _document_lengths(batch, s).tolist() if mod == "document_mask" else [s] * batch
    pairs = sum(n * (n + 1) // 2 for n in lengths)
    if mod in ("noop", "rel", "head_bias"):
        pairs = batch * s * s
    elif mod == "sliding_window":
        pairs -= batch * math.comb(max(s - _reach(s), 0), 2)
    elif mod == "prefix_lm":
        pairs += batch * math.comb(min(s, _reach(s)), 2)
    return Cost(4 * heads * pairs * d, 4 * math.prod(shape) * dtype.itemsize)


def _variant(mod: str) -> Variant:
    own: dict[str, Any] = {
        "implementations": [
            ours(ops.flex_attention),
            eager(formula, only_on="cpu"),
            *_libraries(mod),
            torch_compile(library_flex, only_on="cuda", prepare=partial(for_library, mod)),
            _triton(mod),
        ]
    }
    if mod == "document_mask":
        own["inputs"] = document_inputs
    shapes = DOCUMENT_SHAPES if mod == "document_mask" else SHAPES
    return Variant(mod, torch.bfloat16, shapes, {"mod": mod}, own=own)


VARIANTS = [_variant(mod) for mod in MODS]
FORWARD = Operator(
    name="flex_attention",
    axes="B x H x S x D",
    variants=VARIANTS,
    inputs=inputs,
    reference=reference,
    cost=cost,
    implementations=VARIANTS[0].own["implementations"],
    backward=backward_of(cost),
)
