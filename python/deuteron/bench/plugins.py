"""Operators and implementations from the user's own files."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deuteron import Error

from .model import Implementation, Operator

VARIABLE = "DEUTERON_BENCH_PLUGINS"  # Paths, as in PATH. Worker processes learn of them so too.


def named_in_environment() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))


def _load(path: str, number: int) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"deuteron_plugin_{number}", path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise Error(f"there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [it for it in traceback.extract_tb(error.__traceback__) if it.filename == path]
        place = f"{path}:{frames[-1].lineno}" if frames else path
        raise Error(f"cannot load {place}: {type(error).__name__}: {error}") from None
    return vars(module)


def _with_more(operator: Operator, more: Sequence[Implementation], path: str) -> Operator:
    taken = [it.name for it in operator.implementations]
    for it in more:
        if not isinstance(it, Implementation) or it.name in taken:
            raise Error(
                f"{path} gives {operator.name} what is no Implementation with a new name\n"
                "help: make it with `rival` or `ours`, of deuteron.bench.implementations"
            )
        taken.append(it.name)
    return replace(operator, implementations=[*operator.implementations, *more])


def extended(operators: Sequence[Operator], paths: Sequence[str]) -> list[Operator]:
    """With each file's `Operator`s, and its `IMPLEMENTATIONS`: lists by the name of an operator."""
    by_name = {operator.name: operator for operator in operators}
    for number, path in enumerate(paths):
        names = _load(path, number)
        new = [it for it in names.values() if isinstance(it, Operator)]
        more = names.get("IMPLEMENTATIONS", {})
        if not isinstance(more, dict) or not (new or more):
            raise Error(f"{path} defines no Operator, and no dict IMPLEMENTATIONS")
        for operator in new:
            if by_name.setdefault(operator.name, operator) is not operator:
                raise Error(f"{path} defines {operator.name} again\nhelp: give it another name")
        for name, implementations in more.items():
            if name not in by_name or not isinstance(implementations, list | tuple):
                raise Error(f"{path}: IMPLEMENTATIONS['{name}'] must be a list, for an operator")
            by_name[name] = _with_more(by_name[name], implementations, path)
    return list(by_name.values())
