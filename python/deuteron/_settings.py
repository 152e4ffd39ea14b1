"""The settings of a kernel, from its decorator and the environment."""

from __future__ import annotations

import copy
import enum
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _core
from ._config import Config
from ._errors import Error, KernelWarning, make_error


class RefMode(enum.Enum):
    """`EAGER` runs a kernel in the interpreter, as DEUTERON_INTERPRET=1 does."""

    OFF = "off"
    EAGER = "eager"


# A parser raises a ValueError that says what it wants.


def _one_of(meanings: dict[str, Any]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        word = str(value.value if isinstance(value, enum.Enum) else value)
        word = getattr(value, "__name__", word).strip().lower().removeprefix("torch.")
        if word not in meanings:
            raise ValueError(f"one of {', '.join(meanings)}")
        return meanings[word]

    return parse


def _not_negative(kind: type[int] | type[float], limit: float) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        try:
            number = kind(str(value))
        except ValueError:
            number = -1
        if not 0 <= number <= limit:
            raise ValueError(f"{'an int' if kind is int else 'a number'} that is not negative")
        return number

    return parse


def _integer(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise ValueError("an int")
    return int(value)


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError("a function")
    return value


def _warning_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if isinstance(value, type):
        value = [value]
    if not isinstance(value, list | tuple | set | frozenset):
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
_index_dtype = _one_of(
    {"int32": "int32", "int64": "int64", "auto": None, "int": "int32", "long": "int64"}
)
EFFORTS = ("none", "quick", "full")
_effort = _one_of({name: name for name in EFFORTS})
_amount = _not_negative(float, float("inf"))


class _Unasked(str):
    """The effort of a kernel for which none was given. Its calls do not tune."""


def _paths(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("a path, or a list of them")
    return tuple(map(os.fspath, items))


class _Setting(NamedTuple):
    default: Any
    parse: Callable[[Any], Any]
    variables: tuple[str, ...] = ()


def _variables(suffix: str) -> tuple[str, ...]:
    return f"DEUTERON_{suffix}", f"HELION_{suffix}"


_SETTINGS = {
    "autotune_accuracy_check": _Setting(True, _flag),
    "autotune_baseline_atol": _Setting(1e-2, _amount),
    "autotune_baseline_fn": _Setting(None, _function),
    "autotune_baseline_rtol": _Setting(1e-2, _amount),
    "autotune_budget_seconds": _Setting(None, _amount, _variables("AUTOTUNE_BUDGET_SECONDS")),
    "autotune_config_overrides": _Setting(Config(), Config),
    "autotune_effort": _Setting(_Unasked("full"), _effort, _variables("AUTOTUNE_EFFORT")),
    "autotune_progress_bar": _Setting(True, _flag, _variables("AUTOTUNE_PROGRESS_BAR")),
    "autotune_random_seed": _Setting(None, _integer),
    "dot_precision": _Setting("tf32", _precision, ("TRITON_F32_DEFAULT",)),
    "fast_math": _Setting(False, _flag, _variables("FAST_MATH")),
    "force_autotune": _Setting(False, _flag, _variables("FORCE_AUTOTUNE")),
    "ignore_warnings": _Setting((), _warning_names, _variables("IGNORE_WARNINGS")),
    "index_dtype": _Setting(None, _index_dtype, _variables("INDEX_DTYPE")),
    "persistent_reserved_sms": _Setting(
        0, _not_negative(int, 2**31 - 1), _variables("PERSISTENT_RESERVED_SMS")
    ),
    "print_output_code": _Setting(False, _flag, _variables("PRINT_OUTPUT_CODE")),
    "ref_mode": _Setting(None, _one_of({mode.value: mode for mode in RefMode})),
    "static_shapes": _Setting(True, _flag, _variables("STATIC_SHAPES")),
    "tuning_file": _Setting((), _paths),
}

# Helion's settings that change no result, and mean nothing here, with Helion's defaults.
_IGNORED_PREFIXES = ("autotune_", "pallas_")
_IGNORED = {
    "allow_warp_specialize": True,
    "autotuner_fn": None,
    "backend": "triton",
    "debug_dtype_asserts": False,
    "disable_autotuner_heuristics": False,
    "distributed": False,
    "output_origin_lines": True,
    "print_repro": False,
    "torch_compile_fusion": False,
    "triton_do_not_specialize": False,
}


class Settings:
    """Settings for `deuteron.kernel`, which docs/runtime.md lists.

    One that is not given comes from the environment, as it stands now, or else has its default.
    Only a kernel's own copy, `kernel.settings`, can be assigned to.
    """

    autotune_config_overrides: Config
    autotune_effort: str
    dot_precision: str
    fast_math: bool
    force_autotune: bool
    ignore_warnings: tuple[str, ...]
    index_dtype: str | None
    persistent_reserved_sms: int
    print_output_code: bool
    static_shapes: bool
    tuning_file: Any

    def __init__(self, **given: Any) -> None:
        for name in [*_SETTINGS, *given]:
            vars(self)[name] = _resolve(name, given.get(name))

    @property
    def ref_mode(self) -> RefMode:
        """Unless it was given, this follows DEUTERON_INTERPRET from call to call."""
        return vars(self)["ref_mode"] or (RefMode.EAGER if _core.interpreting() else RefMode.OFF)

    def to_dict(self) -> dict[str, Any]:
        """Keywords that give these settings again."""
        return {name: value for name, value in vars(self).items() if name != "_on_change"}

    def __getattr__(self, name: str) -> Any:
        if not _is_ignored(name):
            raise AttributeError(f"there is no setting {name!r}")
        return _IGNORED.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_on_change" not in vars(self):
            advice = f"pass {name}= to deuteron.kernel"
            raise make_error("config", "settings cannot change", advice)
        vars(self)[name] = _resolve(name, value)
        self._on_change()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"deuteron.Settings({settings})"


def changeable_copy(settings: Settings, on_change: Callable[[], None]) -> Settings:
    own = copy.copy(settings)
    vars(own)["_on_change"] = on_change
    return own


def effort_of_calls(settings: Settings) -> str:
    """With which a first call tunes."""
    is_asked = settings.force_autotune or not isinstance(settings.autotune_effort, _Unasked)
    return settings.autotune_effort if is_asked and not autotuning_is_disallowed() else "none"


def tuning_files(settings: Settings, source_path: str) -> list[str]:
    """The kernel's own, which lie relative to its source, and then those of the environment."""
    own = [os.path.join(os.path.dirname(source_path), path) for path in settings.tuning_file]
    shared = filter(None, os.environ.get("DEUTERON_TUNING_FILE", "").split(os.pathsep))
    return [os.path.abspath(it) for it in (*own, *shared)]


def unusual_accuracy(settings: Settings) -> str:
    """The settings by which the tuner checks candidates, as far as they are not the defaults."""
    return "".join(
        f" {name}={getattr(value, '__qualname__', 'given') if callable(value) else value}"
        for name, value in settings.to_dict().items()
        if name.startswith(("autotune_accuracy", "autotune_baseline"))
        if value != _SETTINGS[name].default
    )


def autotuning_is_disallowed() -> bool:
    setting = _Setting(False, _flag, _variables("DISALLOW_AUTOTUNING"))
    return bool(_first_value("", setting, None))


def log_level() -> int:
    """0 is silence, 1 a line for each compilation, and 2 its code too, as in "+all"."""
    names = _first_value("", _Setting("0", str.strip, _variables("LOGS")), None)
    try:
        return int(_flag(names))
    except ValueError:
        return 2 if "+" in names else 1


def _is_ignored(name: str) -> bool:
    return name in _IGNORED or name.startswith(_IGNORED_PREFIXES)


def _resolve(name: str, given: Any) -> Any:
    if name in _SETTINGS:
        try:
            return _first_value(name, _SETTINGS[name], given)
        except Error as error:
            # What only steers tuning cannot change a result, and so stops no program.
            if "autotune" not in name:
                raise
            warnings.warn(str(error), KernelWarning, stacklevel=2)
            return _SETTINGS[name].default
    if _is_ignored(name):
        return given
    names = ", ".join(it for it in _SETTINGS if not it.startswith(_IGNORED_PREFIXES))
    advice = f"the settings are {names}; a schedule's fields go in config=Config(...)"
    raise make_error("config", f"there is no setting '{name}'", advice)


def _first_value(name: str, setting: _Setting, given: Any) -> Any:
    variables = ((it, os.environ.get(it, "").strip() or None) for it in setting.variables)
    for origin, value in [(name, given), *variables]:
        if value is None or isinstance(value, _Unasked):
            continue
        try:
            return setting.parse(value)
        except ValueError as wanted:
            raise make_error("config", f"{origin} is {value!r}", f"make it {wanted}") from None
    return setting.default
