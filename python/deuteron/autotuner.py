"""The values that a `dl.register_tunable` may take. A config's entry beats their default."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._errors import make_error
from ._kernel import aot_kernel

__all__ = [
    "BooleanFragment",
    "ConfigSpecFragment",
    "EnumFragment",
    "IntegerFragment",
    "PowerOfTwoFragment",
    "aot_kernel",
]


class ConfigSpecFragment:
    """A set of values, one of which is the default."""

    default_val: Any

    def default(self) -> Any:
        return self.default_val

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class _RangeFragment(ConfigSpecFragment):
    def __init__(self, low: int, high: int, default_val: int | None = None) -> None:
        if low > high:
            problem = f"{type(self).__name__} is empty: it runs from {low} to {high}"
            raise make_error("config", problem, "give the lower bound first")
        self.low = low
        self.high = high
        self.default_val = low if default_val is None else min(max(default_val, low), high)


class IntegerFragment(_RangeFragment):
    """The integers from `low` to `high`, both included. The default is `low`, unless given."""


class PowerOfTwoFragment(_RangeFragment):
    """The powers of two from `low` to `high`. The default is `low`, unless given."""

    powers_of_two = True


class EnumFragment(ConfigSpecFragment):
    """One of `choices`, by default the first. The tuner tries `search_choices`, or else all."""

    def __init__(self, choices: Sequence[Any], search_choices: Sequence[Any] | None = None) -> None:
        if not choices:
            raise make_error("config", "EnumFragment has no choices", "give it at least one")
        self.choices = tuple(choices)
        self.search_choices = None if search_choices is None else tuple(search_choices)
        self.default_val = self.choices[0]


class BooleanFragment(ConfigSpecFragment):
    """False, which is the default, or True."""

    default_val = False
    search_choices = (False, True)
