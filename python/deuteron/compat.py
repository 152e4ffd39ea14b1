"""Lets code that imports Helion run on Deuteron as it stands."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._errors import make_error

__all__ = ["install"]

_OURS = "deuteron"
_THEIRS = "helion"


def install() -> None:
    """Makes `helion`, and the modules in it, mean Deuteron's for the rest of this process."""
    ours = sys.modules[_OURS]
    present = sys.modules.get(_THEIRS)
    if present is ours:
        return
    if present is not None:
        advice = "call deuteron.compat.install() before anything imports helion"
        raise make_error("config", "Helion itself has been imported already", advice)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == _OURS:
            sys.modules[_THEIRS + name.removeprefix(_OURS)] = module
    sys.meta_path.insert(0, _Importer())


class _Importer:
    """Serves the modules that were not loaded yet. Python would load each a second time."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _THEIRS:
            return None
        ours = _OURS + name.removeprefix(_THEIRS)
        try:
            module = import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            problem = f"No module named {name!r}: Deuteron stands in for Helion, and has no {ours}"
            raise ModuleNotFoundError(problem, name=name) from None
        return ModuleSpec(name, self, loader_state=module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state
