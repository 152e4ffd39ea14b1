"""Say what Deuteron finds on this machine, and what to do about what is missing."""

import argparse
import importlib.metadata
import os
import platform
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

from deuteron import Error, __version__, _core

_LABEL_WIDTH = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _package(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise Error("not installed\nhelp: pip install 'deuteron[bench]'") from None


def _compiler() -> str:
    command, version = _core.compiler_info()
    return f"{version}, at {command}"


def _nvrtc() -> str:
    path, major, minor = _core.nvrtc_info()
    return f"{major}.{minor}, at {path}"


def _driver() -> str:
    major, rest = divmod(_core.driver_version(), 1000)
    return f"for CUDA {major}.{rest // 10}"


def _gpus() -> str:
    return "\n".join(f"{name} ({arch}, {sms} multiprocessors)" for name, arch, sms in _core.gpus())


def _cache() -> str:
    folder = _core.cache_directory()
    path = Path(folder).absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    if not folder or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Error(
            f"'{folder}' cannot be written, so each process compiles its kernels anew\n"
            "help: set DEUTERON_CACHE_DIR to a folder of yours"
        )
    return folder


def _settings() -> str:
    names = sorted(name for name in os.environ if name.startswith("DEUTERON_"))
    return "\n".join(f"{name}={os.environ[name]}" for name in names) or "none"


def _show(label: str, probe: Callable[[], str]) -> bool:
    try:
        text, found = probe(), True
    except Error as error:
        text, found = f"missing: {error}", False
    print(f"{label:{_LABEL_WIDTH}}{textwrap.indent(text, ' ' * _LABEL_WIDTH).lstrip()}")
    return found


def run(options: argparse.Namespace) -> int:
    """Fails only if no back end can run."""
    _show("Deuteron", lambda: f"{__version__}, on Python {platform.python_version()}")
    for name in ("torch", "triton", "liger-kernel"):
        _show(name, partial(_package, name))
    cpu = _show("C++ compiler", _compiler)
    nvrtc = _show("NVRTC", _nvrtc)
    gpu = _show("CUDA driver", _driver) and _show("GPUs", _gpus) and nvrtc
    _show("Cache", _cache)
    _show("Environment", _settings)
    print()
    for device, ready in {"the CPU": cpu, "a GPU": gpu}.items():
        print(f"Kernels {'can' if ready else 'cannot'} run on {device}.")
    return 0 if cpu or gpu else 1
