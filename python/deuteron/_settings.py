"""The settings of a kernel, from its decorator and the environment."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ._errors import make_error


class RefMode(enum.Enum):
    """`EAGER` runs a kernel in the interpreter, as DEUTERON_INTERPRET=1 does."""

    OFF = "off"
    EAGER = "eager"


def _one_of(meanings: dict[str, Any]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        word = str(value.value if isinstance(value, enum.Enum) else value)
        word = word.lower().removeprefix("torch.")
        if word not in meanings:
            raise ValueError(f"one of {', '.join(meanings)}")
        return meanings[word]

    return parse


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError("an int that is not negative")
    return value


def _warning_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if not isinstance(value, list | tuple | set):
        raise ValueError("a list of the names of warnings")
    return tuple(str(getattr(item, "__name__", item)) for item in value)


_flag = _one_of(
    dict.fromkeys(["true", "1", "yes", "on"], True)
    | dict.fromkeys(["false", "0", "no", "off"], False)
)
_precision = _one_of(
    {"tf32": "tf32", "tf32x3": "tf32x3", "ieee": "ieee"}
    | {"default": "tf32", "high": "tf32x3", "highest": "ieee"}
)


class _Setting(NamedTuple):
    default: Any
    parse: Callable[[Any], Any]
    variables: tuple[str, ...] = ()


def _variables(suffix: str) -> tuple[str, ...]:
    return f"DEUTERON_{suffix}", f"HELION_{suffix}"


_SETTINGS = {
    "dot_precision": _Setting("tf32", _precision, ("TRITON_F32_DEFAULT",)),
    "fast_math": _Setting(False, _flag, _variables("FAST_MATH")),
    "ignore_warnings": _Setting((), _warning_names, _variables("IGNORE_WARNINGS")),
    "index_dtype": _Setting(
        None,
        _one_of({"int32": "int32", "int64": "int64", "auto": None}),
        _variables("INDEX_DTYPE"),
    ),
    "persistent_reserved_sms": _Setting(0, _count),
    "print_output_code": _Setting(False, _flag, _variables("PRINT_OUTPUT_CODE")),
    "ref_mode": _Setting(RefMode.OFF, _one_of({mode.value: mode for mode in RefMode})),
    "static_shapes": _Setting(True, _flag, _variables("STATIC_SHAPES")),
}

# Helion's settings that change no result, and mean nothing here.
_IGNORED_PREFIXES = ("autotune_", "pallas_")
_IGNORED = {
    "allow_warp_specialize",
    "autotuner_fn",
    "backend",
    "debug_dtype_asserts",
    "disable_autotuner_heuristics",
    "distributed",
    "force_autotune",
    "output_origin_lines",
    "print_repro",
    "torch_compile_fusion",
    "triton_do_not_specialize",
}


class Settings:
    """Immutable settings for `deuteron.kernel`, which docs/runtime.md lists.

    One that is not given comes from the environment, as it stands now, or else has its default.
    """

    dot_precision: str
    fast_math: bool
    ignore_warnings: tuple[str, ...]
    index_dtype: str | None
    persistent_reserved_sms: int
    print_output_code: bool
    ref_mode: RefMode
    static_shapes: bool

    def __init__(self, **given: Any) -> None:
        for name in given:
            _check_name(name)
        for name, setting in _SETTINGS.items():
            vars(self)[name] = _resolve(name, setting, given.get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise make_error("config", "settings cannot change", f"pass {name}= to deuteron.kernel")

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"deuteron.Settings({settings})"


def _check_name(name: str) -> None:
    if name in _SETTINGS or name in _IGNORED or name.startswith(_IGNORED_PREFIXES):
        return
    raise make_error(
        "config",
        f"there is no setting '{name}'",
        f"the settings are {', '.join(_SETTINGS)}; a schedule's fields go in config=Config(...)",
    )


def _resolve(name: str, setting: _Setting, given: Any) -> Any:
    candidates = [(name, given), *((it, os.environ.get(it) or None) for it in setting.variables)]
    for origin, value in candidates:
        if value is None:
            continue
        try:
            return setting.parse(value)
        except ValueError as wanted:
            raise make_error("config", f"{origin} is {value!r}", f"make it {wanted}") from None
    return setting.default
