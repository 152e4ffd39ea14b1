"""Finding the kernel that the command line names."""

import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from deuteron import Error, Kernel


def _load(location: str) -> dict[str, Any]:
    """The globals of a file or a module."""
    path = Path(location)
    is_module = path.suffix != ".py" and all(part.isidentifier() for part in location.split("."))
    if not is_module and not path.is_file():
        raise Error(f"there is no file {location}")
    try:
        if not path.is_file():
            return vars(importlib.import_module(location))
        sys.path.insert(0, str(path.resolve().parent))  # As `python FILE` does.
        return runpy.run_path(location, run_name=path.stem)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == location]
        place = f"{location}:{frames[-1].lineno}" if frames else location
        raise Error(f"cannot load {place}: {type(error).__name__}: {error}") from None


def find_kernel(spec: str) -> Kernel:
    location, _, name = spec.rpartition(":")
    if not location or not name.isidentifier():
        location, name = spec, ""
    kernels = {key: value for key, value in _load(location).items() if isinstance(value, Kernel)}
    if not kernels:
        raise Error(f"{location} has no kernel\nhelp: decorate a function with @deuteron.kernel")
    if not name and len(kernels) == 1:
        (name,) = kernels
    if name not in kernels:
        problem = f"has no kernel '{name}'" if name else "has several kernels"
        raise Error(
            f"{location} {problem}\nhelp: write {location}:KERNEL, with one of {', '.join(kernels)}"
        )
    return kernels[name]
