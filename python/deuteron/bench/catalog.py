"""Finds the operators, and chooses among their cases and implementations."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deuteron import Error

from . import operators
from .backward import derived
from .implementations import is_installed
from .model import Case, Implementation, Operator, Variant, in_family


@functools.cache
def all_operators() -> tuple[Operator, ...]:
    """Every `Operator` that a module of `operators` defines, and those of its backward."""
    modules = [
        importlib.import_module(f"{operators.__name__}.{module.name}")
        for module in pkgutil.iter_modules(operators.__path__)
    ]
    forwards = [v for module in modules for v in vars(module).values() if isinstance(v, Operator)]
    return tuple(op for forward in forwards for op in (forward, *derived(forward)))


def find_operator(name: str, mode: str = "fwd") -> Operator:
    return next(op for op in all_operators() if (op.name, op.mode) == (name, mode))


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

    def operators(self) -> list[Operator]:
        require_known("operator", self.ops, (op.name for op in all_operators()))
        names = dict.fromkeys(self.ops or (op.name for op in all_operators()))
        named = [op for name in names for op in all_operators() if op.name == name]
        require_known("benchmark of the mode", [self.mode], (op.mode for op in named))
        return [op for op in named if op.mode == self.mode]

    def cases(self) -> list[Case]:
        chosen = self.operators()
        variants = [(op.of(variant), variant) for op in chosen for variant in op.variants]
        require_known("variant", self.variants, (variant_label(v) for _, v in variants))
        names = [i.name for op, _ in variants for i in op.implementations]
        require_known("implementation", self.only, ["eager", *names])
        cases = [
            Case(op, variant, shape)
            for op, variant in variants
            if not self.variants or variant_label(variant) in self.variants
            if self.implementations(op)
            for shape in variant.shapes.get(self.shapes, ())[self.first_input :][: self.input_count]
        ]
        if not cases:
            raise Error(
                f"these flags select nothing that runs on the device '{self.device}'\n"
                "help: `deuteron bench --list` shows the shapes and the implementations"
            )
        return cases

    def _named(self, operator: Operator) -> list[Implementation]:
        return [
            implementation
            for implementation in operator.implementations
            if not self.only or any(in_family(implementation.name, name) for name in self.only)
        ]

    def implementations(self, operator: Operator) -> list[Implementation]:
        return [i for i in self._named(operator) if i.candidates(self.device)]

    def absences(self) -> list[str]:
        """A message for each rival that lacks its package."""
        messages = (
            f"{i.name} is absent from {case.operator.name}: it needs the package {i.needs}"
            for case in self.cases()
            for i in self._named(case.operator)
            if i.needs and not is_installed(i.needs)
        )
        return list(dict.fromkeys(messages))
