"""Finds the operators, and chooses among their cases and implementations."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deuteron import Error

from . import configured, operators, plugins
from .backward import derived
from .conditions import PRECISIONS, in_precision
from .helion_kernels import registry
from .implementations import is_installed
from .imported import with_imports
from .model import FAMILIES, Case, CaseKey, Implementation, Operator, Shape, Variant, in_family

# TritonBench's collection of that name.
LIGER = [
    "cross_entropy",
    "embedding",
    "fused_linear_cross_entropy",
    "fused_linear_jsd",
    "geglu",
    "jsd",
    "kl_div",
    "layer_norm",
    "rms_norm",
    "rope",
    "swiglu",
]


def all_operators() -> tuple[Operator, ...]:
    """Every `Operator` that a module of `operators` or a plugin defines, with its backward."""
    return _operators_with(plugins.named_in_environment(), configured.text_in_environment())


@functools.cache
def _operators_with(paths: tuple[str, ...], configs: str) -> tuple[Operator, ...]:
    modules = [
        importlib.import_module(f"{operators.__name__}.{module.name}")
        for module in pkgutil.iter_modules(operators.__path__)
    ]
    forwards = [v for module in modules for v in vars(module).values() if isinstance(v, Operator)]
    forwards = [configured.with_configs(it, configs) for it in plugins.extended(forwards, paths)]
    return tuple(with_imports(op) for forward in forwards for op in _in_all_modes(forward))


def _in_all_modes(forward: Operator) -> list[Operator]:
    backwards = derived(registry.with_helion(forward, of_backward=True))
    return [registry.with_helion(forward), *backwards]


def _is_missing(package: str, device: str) -> bool:
    if package == registry.NAME:  # It runs on no CPU, so none misses it.
        return device == "cuda" and not registry.is_present()
    return not is_installed(package)


def find_operator(name: str, mode: str = "fwd") -> Operator:
    return next(op for op in all_operators() if (op.name, op.mode) == (name, mode))


def find_case(key: CaseKey) -> Case:
    name, variant_name, mode, shape = key
    operator = find_operator(name, mode)
    plain, _, precision = variant_name.partition("+")
    found = next(it for it in operator.variants if it.name == plain)
    variant = in_precision(operator.of(found), found, precision or "bypass")
    assert variant is not None
    return Case(operator, variant, shape)


def variant_label(variant: Variant) -> str:
    return variant.name or "default"


def require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    choices = list(dict.fromkeys(known))
    for name in names:
        if name not in choices:
            raise Error(f"there is no {kind} '{name}'\nhelp: choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Selection:
    """An empty list of names selects all."""

    device: str
    shapes: str
    mode: str = "fwd"
    ops: Sequence[str] = ()
    variants: Sequence[str] = ()
    only: Sequence[str] = ()
    first_input: int = 0
    input_count: int | None = None
    skip: Sequence[str] = ()
    by_prefix: bool = False
    """Whether `only` holds prefixes, and not names and families."""
    precision: str = "bypass"
    spreads_inputs: bool = False
    """Whether the `input_count` shapes are evenly spaced, and not the first."""
    shard: tuple[int, int] = (1, 1)
    """Which part of each variant's shapes, from 1, and of how many."""

    def operators(self) -> list[Operator]:
        require_known("operator", self.ops, (op.name for op in all_operators()))
        names = dict.fromkeys(self.ops or (op.name for op in all_operators()))
        named = [op for name in names for op in all_operators() if op.name == name]
        require_known("benchmark of the mode", [self.mode], (op.mode for op in named))
        return [op for op in named if op.mode == self.mode]

    def require_implementations(self, names: Sequence[str]) -> None:
        known = [
            i.name for op in self.operators() for v in op.variants for i in op.of(v).implementations
        ]
        if self.by_prefix:
            names = [name for name in names if not any(it.startswith(name) for it in known)]
        require_known("implementation", names, ["eager", *known, *FAMILIES])

    def _shapes(self, variant: Variant) -> Sequence[Shape]:
        shapes = variant.shapes.get(self.shapes, ())[self.first_input :]
        count = min(self.input_count or len(shapes), len(shapes))
        step = (len(shapes) - 1) / (count - 1) if self.spreads_inputs and count > 1 else 1
        shapes = [shapes[round(i * step)] for i in range(count)]
        part, parts = self.shard
        return shapes[-(-count * (part - 1) // parts) : -(-count * part // parts)]

    def cases(self) -> list[Case]:
        variants = [(op.of(variant), variant) for op in self.operators() for variant in op.variants]
        require_known("variant", self.variants, (variant_label(v) for _, v in variants))
        require_known("precision", [self.precision], PRECISIONS)
        self.require_implementations([*self.only, *self.skip])
        cases = [
            Case(op, cast, shape)
            for op, variant in variants
            if not self.variants or variant_label(variant) in self.variants
            if self.implementations(op) and (cast := in_precision(op, variant, self.precision))
            for shape in self._shapes(variant)
        ]
        if not cases:
            raise Error(
                f"these flags select nothing that runs on the device '{self.device}'\n"
                "help: `deuteron bench --list` shows the shapes and the implementations"
            )
        return cases

    def _is_named(self, name: str) -> bool:
        matches = name.startswith if self.by_prefix else functools.partial(in_family, name)
        is_skipped = any(in_family(name, it) for it in self.skip)
        return not is_skipped and (not self.only or any(map(matches, self.only)))

    def _named(self, operator: Operator) -> list[Implementation]:
        offered = [it for it in operator.implementations if self.only or not it.on_request]
        return [it for it in offered if self._is_named(it.name)]

    def implementations(self, operator: Operator) -> list[Implementation]:
        return [i for i in self._named(operator) if i.candidates(self.device)]

    def absences(self) -> list[str]:
        """A message for each rival that lacks its package, and on what the precision leaves out."""
        messages = (
            f"{i.name} is absent from {case.operator.name}: it needs the package {i.needs}"
            for case in self.cases()
            for i in self._named(case.operator)
            if i.needs and _is_missing(i.needs, self.device)
        )
        present = {case.operator.name for case in self.cases()}
        absent = [op.name for op in self.operators() if op.name not in present]
        note = f"{self.precision} does not apply to {', '.join(absent)}"
        return [*dict.fromkeys(messages), *[note] * bool(absent and self.precision != "bypass")]
