"""The file that `deuteron tune` writes, and finding a call's config in it; see docs/tuning.md."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._config import Config
from ._errors import Error, KernelWarning, make_error
from ._files import publish

if TYPE_CHECKING:
    from ._kernel import Kernel
    from ._tuning import Tuning

Entry = dict[str, Any]

FORMAT = 1
NEARBY = 2  # An entry serves sizes that are within this factor of its own.
_KEY = {"kernel": str, "target": str, "device": str, "arguments": list}
_SIZES = re.compile(r"(?<=\w\[)[0-9]{1,18}(?:,[0-9]{1,18})*(?=\])")


def _describe(value: Any, is_constant: bool) -> str:
    """A tensor reads as `float16[64,128]`, and then the order of its strides if that is unusual."""
    if hasattr(value, "__dlpack__") and hasattr(value, "shape"):
        sizes = list(value.shape)
        strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", None)
        long = [dim for dim, size in enumerate(sizes) if size > 1]
        order = sorted(long, key=lambda dim: -strides[dim]) if strides else long
        suffix = f" in the order {' '.join(map(str, order))}" * (order != long)
        return f"{str(value.dtype).removeprefix('torch.')}[{','.join(map(str, sizes))}]{suffix}"
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return f"({', '.join(_describe(item, is_constant) for item in value)})"
    if isinstance(value, bool | str | None) or (is_constant and isinstance(value, int | float)):
        return repr(value)
    kind = type(value).__name__
    return str(value) if kind == "dtype" else str(getattr(value, "__name__", kind))


def describe(kernel: Kernel, values: Sequence[Any]) -> list[str]:
    return [_describe(*pair) for pair in zip(values, kernel._constexprs, strict=False)]


def _distance(ours: Sequence[str], theirs: Sequence[str]) -> float:
    """In doublings of sizes. Infinite unless all else is equal, and each size is nearby."""
    texts = "\n".join(ours), "\n".join(theirs)
    a, b = ([int(n) for run in _SIZES.findall(text) for n in run.split(",")] for text in texts)
    forms = {_SIZES.sub(lambda run: "," * run[0].count(",") + "n", text) for text in texts}
    if len(forms) > 1 or len(a) != len(b):
        return math.inf
    ratios = [max(x, y, 1) / max(min(x, y), 1) for x, y in zip(a, b, strict=True)]
    return sum(map(math.log2, ratios)) if max(ratios, default=1) <= NEARBY else math.inf


def _checked(entry: Any) -> Entry:
    for field, kind in (_KEY | {"config": dict}).items():
        if not isinstance(entry, dict) or not isinstance(entry.get(field), kind):
            raise ValueError(f'lacks a "{field}" that is a {kind.__name__}')
    if not all(isinstance(text, str) for text in entry["arguments"]):
        raise ValueError('has "arguments" that are not all strings')
    try:
        Config(entry["config"])
    except Error as error:
        raise ValueError(
            f"has a bad config: {str(error).partition(']: ')[2].splitlines()[0]}"
        ) from None
    return dict(entry)


def read(path: str) -> dict[str, Any]:
    """Raises FileNotFoundError if there is no such file, and else an `Error`."""

    def refusal(
        problem: str, advice: str = "mend it, or write it anew with `deuteron tune`"
    ) -> Error:
        return make_error("config", f"the tuning file {path} {problem}", advice)

    try:
        with open(path, "rb") as file:
            whole = json.loads(file.read())
    except FileNotFoundError:
        raise
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}", "name a file that can") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not JSON: {error}") from None
    version = whole.get("format") if isinstance(whole, dict) else None
    if type(version) is int and version > FORMAT:
        raise refusal(f"has format {version}", "upgrade Deuteron")
    if version != FORMAT or not isinstance(whole.get("tunings"), list):
        raise refusal(f'lacks "format": {FORMAT}, or a list of "tunings"')
    for number, entry in enumerate(whole["tunings"], 1):
        try:
            _checked(entry)
        except ValueError as problem:
            raise refusal(f"is malformed: tuning {number} {problem}") from None
    return dict(whole)


@functools.lru_cache(maxsize=16)
def _entries(path: str, stamp: tuple[int, ...]) -> list[Entry]:
    return list(read(path)["tunings"])


def _entries_in(path: str) -> list[Entry]:
    try:
        status = os.stat(path)
        return _entries(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        text = f"the tuning file {path} is ignored: {error.strerror}"
        warnings.warn(text, KernelWarning, stacklevel=4)
        return []


def find(
    paths: Sequence[str], kernel: Kernel, values: Sequence[Any], target: str, device: str
) -> Config | None:
    """The config of the nearest entry; one for this very device beats one for its kind."""
    arguments = describe(kernel, values)
    found = [
        (entry["device"] != device, distance, entry)
        for path in paths
        for entry in _entries_in(path)
        if (entry["kernel"], entry["target"]) == (kernel.name, target)
        if (distance := _distance(arguments, entry["arguments"])) < math.inf
    ]
    return Config(min(found, key=lambda it: it[:2])[2]["config"]) if found else None


def entry_for(kernel: Kernel, values: Sequence[Any], tuning: Tuning) -> Entry:
    entry: Entry = {
        "kernel": kernel.name,
        "target": tuning.target,
        "device": tuning.device,
        "arguments": describe(kernel, values),
        "config": tuning.config.config,
    }
    for prefix, part in {"": tuning, "backward_": tuning.backward}.items():
        if part:
            entry[f"{prefix}latency_us"] = round(part.latency_us, 3)
            entry[f"{prefix}untuned_us"] = round(part.untuned_us, 3)
    return entry


def _text_of(whole: dict[str, Any]) -> str:
    """A line for each field of an entry, so that changes read well."""

    def lines(fields: dict[str, Any], indent: str) -> list[str]:
        return [f"{indent}{json.dumps(name)}: {json.dumps(it)}" for name, it in fields.items()]

    entries = ("    {\n" + ",\n".join(lines(it, " " * 6)) + "\n    }" for it in whole["tunings"])
    head = lines({name: it for name, it in whole.items() if name != "tunings"}, "  ")
    return "{\n" + ",\n".join([*head, '  "tunings": [\n' + ",\n".join(entries)]) + "\n  ]\n}\n"


def add(path: str, entry: Entry) -> None:
    """Replaces any entry for the same call, and keeps all else. The file changes in one step."""
    import fcntl

    def key(it: Entry) -> list[Any]:
        return [it[field] for field in _KEY]

    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        empty: dict[str, Any] = {"format": FORMAT, "tunings": []}
        whole = read(path) if os.path.exists(path) else empty
        others = [it for it in whole["tunings"] if key(it) != key(entry)]
        whole["tunings"] = sorted([*others, entry], key=key)
        publish(path, _text_of(whole).encode())
    finally:
        os.close(folder)
