"""The results file, format 1. docs/benchmark.md describes its fields."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deuteron import Error

from .model import CaseKey
from .turns import locked

FORMAT = 1

Row = dict[str, Any]

_NUMBER = (int, float, type(None))
_REQUIRED: dict[str, Any] = {
    "op": str,
    "variant": str,
    "mode": str,
    "shape": list,
    "impl": str,
    "latency_us": _NUMBER,
    "correct": bool,
}
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(["ratio", "speedup", "spread", "tflops", "gbps", "copy_share"], _NUMBER),
    **dict.fromkeys(["read_share", "peak_mb", "roofline_share", "compile_s", "samples"], _NUMBER),
    **dict.fromkeys(["error", "note", "tuning", "check"], (str, type(None))),
}
_FIELDS = _REQUIRED | _OPTIONAL


def case_key(row: Row) -> CaseKey:
    return row["op"], row["variant"], row["mode"], tuple(row["shape"])


def by_case(rows: Iterable[Row]) -> dict[CaseKey, dict[str, Row]]:
    """The rows of each case, by implementation. A later row replaces an earlier one."""
    cases: dict[CaseKey, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(case_key(row), {})[row["impl"]] = row
    return cases


@dataclass
class Results:
    device: str
    commit: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    ceilings: dict[str, float] = field(default_factory=dict)
    """As `roofline.ceilings`."""

    def add(self, rows: Iterable[Row]) -> None:
        self.rows = [row for case in by_case([*self.rows, *rows]).values() for row in case.values()]

    def merge(self, other: "Results", path: Path) -> None:
        """Takes the rows that only `other`, read from `path`, has; it must be of the same run."""
        pairs = {"commit": (other.commit, self.commit), "device": (other.device, self.device)}
        for package in sorted(other.versions.keys() & self.versions.keys()):
            pairs[f"{package} version"] = other.versions[package], self.versions[package]
        for what, (theirs, mine) in pairs.items():
            if theirs != mine:
                advice = ", or --commit if the code is the same" if what == "commit" else ""
                raise Error(
                    f"{path} holds results of the {what} '{theirs}', not '{mine}'\n"
                    f"help: they cannot be mixed; give another file{advice}"
                )
        self.versions = other.versions | self.versions
        self.ceilings = self.ceilings | other.ceilings
        mine_rows, self.rows = self.rows, other.rows
        self.add(mine_rows)


def _is_amount(value: Any) -> bool:
    """0, or a positive number whose quotients with others are numbers too."""
    return type(value) in (int, float) and (value == 0 or 1e-30 < value < 1e30)


def _suits(name: str, value: Any) -> bool:
    if not isinstance(value, _FIELDS[name]):
        return False
    if name == "shape":
        return all(isinstance(size, int) for size in value)
    if _FIELDS[name] is _NUMBER and value is not None:
        return _is_amount(value) and (name != "ratio" or value > 0)
    return True


def _fault_of(row: Any) -> str | None:
    if not isinstance(row, dict):
        return "it is not an object"
    for name in _FIELDS:
        if name in _REQUIRED and name not in row:
            return f"it has no '{name}'"
        if not _suits(name, row.get(name)):
            return f"its '{name}' is {json.dumps(row[name]):.60}"
    return None


class _NewerFormat(ValueError):
    pass


def _parse(text: bytes) -> Results:
    data = json.loads(text)
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError("it has no 'format'")
    if (version := data["format"]) != FORMAT:
        fault = _NewerFormat if type(version) is int and version > FORMAT else ValueError
        raise fault(f"its format is {version!r}, and this version reads {FORMAT}")
    for name, kind in {"device": str, "commit": str, "versions": dict, "rows": list}.items():
        if not isinstance(data.get(name), kind):
            raise ValueError(f"its '{name}' is missing or malformed")
    for index, row in enumerate(data["rows"]):
        if problem := _fault_of(row):
            raise ValueError(f"row {index} is malformed: {problem}")
    ceilings = data.get("ceilings", {})
    if not isinstance(ceilings, dict) or not all(_is_amount(it) and it for it in ceilings.values()):
        raise ValueError("its 'ceilings' is malformed")
    return Results(data["device"], data["commit"], data["versions"], data["rows"], ceilings)


def load(path: Path) -> Results:
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        advice = "upgrade Deuteron" if isinstance(error, _NewerFormat) else "repair it"
        raise Error(
            f"{path} is not a usable results file: {error}\n"
            f"help: it is left as it is; {advice}, or give another file"
        ) from None


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(results: Results, path: Path) -> Results:
    """Adds `results` to the file in one step, and returns all that the file then holds."""
    merged = dataclasses.replace(results)
    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target.parent):
            if target.exists():
                merged.merge(load(path), path)
            fields = {name: it for name, it in vars(merged).items() if name != "rows"}
            header = {"format": FORMAT, **fields, "rows": []}
            lines = ",".join(f"\n{json.dumps(row)}" for row in merged.rows)
            _replace(target, f"{json.dumps(header).removesuffix(']}')}{lines}\n]}}\n")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    return merged
