"""Which operators Helion runs, and their `Implementation`s. Importing this does not load Helion."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ..accuracy import tensors_in
from ..model import Args, Call, Case, Implementation, Operator, Setup, Variant, WithPullback
from . import choices

NAME = "helion"
SMALL_SHAPE_TRIES = 3
METHOD = "best of 8 fixed configs on the largest suite shape, of 3 on the others"

SAME = "our source"
INLINED = "adapted: called loops inlined"
PASSES = "adapted: a kernel for each pass"
SPLIT = "adapted: explicit split-K"
BOUNDED = "adapted: explicit loop bounds, exp2"
UNDIFFERENTIATED = "adapted: no straight-through gradient"


@dataclass(frozen=True)
class Rival:
    module: str
    """It has a function of the rival's name, which takes a `Tuned` and the operator's inputs.

    With the suffix `_with_pullback` it has the backward, and with `_prepared` it may have a
    function of the inputs that is not timed.
    """
    choices: Sequence[choices.Choice]
    source: str
    has_backward: bool = False


# By the name of an operator, or by that and the name of a variant that differs.
RIVALS = {
    "addmm": Rival("products", choices.ADDMM, SAME, has_backward=True),
    "bf16xint16_gemm": Rival("split_products", choices.INTEGER_PRODUCTS, SPLIT),
    "blackwell_attentions": Rival("attention", choices.ATTENTION, BOUNDED),
    "cross_entropy": Rival("losses", choices.STREAMS, f"{PASSES}, online softmax"),
    "decoding_attention": Rival("attention", choices.DECODING, "adapted: explicit split of keys"),
    "embedding": Rival("elementwise", choices.FLAT, SAME),
    "flash_attention": Rival("attention", choices.ATTENTION, BOUNDED),
    "flex_attention": Rival("attention", choices.ATTENTION, f"{BOUNDED}; bounds are not timed"),
    "fp8_attention": Rival("attention", choices.ATTENTION, BOUNDED),
    "fp8_fused_quant_gemm_rowwise": Rival("fp8_products", choices.PRODUCTS, PASSES),
    "fp8_gemm": Rival("fp8_products", choices.PRODUCTS, UNDIFFERENTIATED),
    "fp8_gemm_blockwise": Rival("fp8_products", choices.BLOCKWISE_PRODUCTS, SAME),
    "fp8_gemm_rowwise": Rival("fp8_products", choices.PRODUCTS, UNDIFFERENTIATED),
    "fp8_gemm_rowwise_grouped": Rival("fp8_products", choices.PRODUCTS, "adapted: a static grid"),
    "fused_linear_cross_entropy": Rival("losses", choices.PRODUCTS, PASSES),
    "fused_linear_jsd": Rival("losses", choices.PRODUCTS, PASSES),
    "gather_gemv": Rival("rows", choices.GEMV, "adapted: a tuned run of columns"),
    "geglu": Rival("elementwise", choices.FLAT, SAME),
    "geglu mlp": Rival("products", choices.PRODUCTS, PASSES),
    "gemm": Rival("products", choices.PRODUCTS, SAME, has_backward=True),
    "grouped_gemm": Rival("products", choices.PRODUCTS, "adapted: a static range of groups"),
    "int4_gemm": Rival("split_products", choices.INTEGER_PRODUCTS, SPLIT),
    "jagged_layer_norm": Rival("jagged", choices.JAGGED, PASSES),
    "jagged_mean": Rival("jagged", choices.JAGGED, INLINED),
    "jagged_softmax": Rival("jagged", choices.JAGGED, INLINED),
    "jagged_sum": Rival("jagged", choices.JAGGED, INLINED),
    "jsd": Rival("losses", choices.STREAMS, PASSES),
    "kl_div": Rival("losses", choices.STREAMS, PASSES),
    "layer_norm": Rival("norms", choices.ROWS, SAME, has_backward=True),
    "low_mem_dropout": Rival("elementwise", choices.FLAT, "adapted: Triton's rand4x"),
    "mixed_gemm": Rival("split_products", choices.INTEGER_PRODUCTS, SPLIT),
    "ragged_attention": Rival("attention", choices.RAGGED_ATTENTION, "adapted: a static grid"),
    "rms_norm": Rival("norms", choices.ROWS, SAME, has_backward=True),
    "rope": Rival("elementwise", choices.FLAT, "adapted: loops over the heads"),
    "softmax": Rival("rows", choices.ROWS, SAME, has_backward=True),
    "softmax long_fp16": Rival("rows", choices.ROWS, "adapted: online softmax", has_backward=True),
    "sum": Rival("rows", choices.STREAMS, PASSES),
    "swiglu": Rival("elementwise", choices.FLAT, SAME, has_backward=True),
    "swiglu mlp": Rival("products", choices.PRODUCTS, PASSES, has_backward=True),
    "template_attention": Rival("attention", choices.ATTENTION, BOUNDED),
    "vector_add": Rival("elementwise", choices.FLAT, SAME),
    "vector_exp": Rival("elementwise", choices.FLAT, SAME, has_backward=True),
    "welford": Rival("norms", choices.ROWS, SAME),
}


def is_present() -> bool:
    """Whether `helion` means Helion: not Deuteron standing in for it, nor a mere folder."""
    spec = importlib.util.find_spec(NAME)
    return spec is not None and spec.name == NAME and spec.origin is not None


def _sizes(args: Args) -> tuple[object, ...]:
    return tuple(tensor.shape for tensor in tensors_in(args))


class _Candidate:
    """One choice for one case."""

    def __init__(self, name: str, rank: int, largest: Callable[[], set[object]]) -> None:
        self._name, self._rank, self._largest = name, rank, largest
        self._functions: dict[str, Callable[..., Any]] = {}

    def _find(self, suffix: str) -> Any:
        module = importlib.import_module(f"{__package__}.{RIVALS[self._name].module}")
        return getattr(module, self._name.replace(" ", "_") + suffix, None)

    def _function(self, suffix: str, args: Args) -> Callable[..., Any]:
        if suffix not in self._functions:
            if self._rank >= SMALL_SHAPE_TRIES and _sizes(args) not in self._largest():
                raise ValueError("this config is tried only on the largest suite shape")
            from .tuned import Tuned

            run = Tuned(RIVALS[self._name].choices[self._rank])
            self._functions[suffix] = partial(self._find(suffix), run)
        return self._functions[suffix]

    def setup(self, args: Args) -> Call:
        function = self._function("", args)
        prepare = self._find("_prepared")
        return partial(function, *(prepare(*args) if prepare else args))

    def with_pullback(self, *args: Any) -> Any:
        return self._function("_with_pullback", args)(*args)


def _implementation(name: str, operator: Operator, of_backward: bool) -> Implementation:
    rival = RIVALS[name]

    @cache
    def largest() -> set[object]:
        suites = [(variant, variant.shapes.get("suite")) for variant in operator.variants]
        return {_sizes(Case(operator, v, suite[-1]).inputs("meta")) for v, suite in suites if suite}

    def tried(device: str) -> dict[str, _Candidate]:
        runnable = rival.choices if device == "cuda" and is_present() else ()
        return {str(it): _Candidate(name, rank, largest) for rank, it in enumerate(runnable)}

    def candidates(device: str) -> dict[str, Setup]:
        return {tuning: it.setup for tuning, it in tried(device).items()}

    def pullbacks(device: str) -> dict[str, WithPullback]:
        return {tuning: it.with_pullback for tuning, it in tried(device).items()}

    return Implementation(
        NAME,
        candidates,
        compiles_slowly=True,
        needs=NAME,
        note=f"{'backward written in Helion' if of_backward else rival.source}; {METHOD}",
        pullbacks=pullbacks if of_backward else None,
    )


def with_helion(operator: Operator, of_backward: bool = False) -> Operator:
    """The operator with its Helion rival, if any. With `of_backward`, only if that has one."""
    rival = RIVALS.get(operator.name)
    if rival is None or (of_backward and not rival.has_backward):
        return operator

    def extended(others: Sequence[Implementation], name: str) -> Sequence[Implementation]:
        if any(it.name == NAME for it in others):  # A plugin's.
            return others
        return [*others, _implementation(name, operator, of_backward)]

    def of_variant(variant: Variant) -> Variant:
        name = f"{operator.name} {variant.name}"
        if name not in RIVALS and "implementations" not in variant.own:
            return variant
        others = operator.of(variant).implementations
        own = extended(others, name if name in RIVALS else operator.name)
        return replace(variant, own={**variant.own, "implementations": own})

    return replace(
        operator,
        implementations=extended(operator.implementations, operator.name),
        variants=[of_variant(variant) for variant in operator.variants],
    )
