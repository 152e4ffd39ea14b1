"""Deuteron compiles tile kernels, written in Python, for NVIDIA GPUs and CPUs."""

from types import ModuleType

from . import language, runtime
from ._config import Config
from ._core import __version__
from ._errors import Error, KernelWarning
from ._kernel import BoundKernel, CompileTimes, Kernel, jit, kernel
from ._settings import RefMode, Settings
from .language import cdiv, next_power_of_2

__all__ = [
    "BoundKernel",
    "CompileTimes",
    "Config",
    "Error",
    "Kernel",
    "KernelWarning",
    "RefMode",
    "Settings",
    "__version__",
    "cdiv",
    "jit",
    "kernel",
    "language",
    "next_power_of_2",
    "runtime",
]


def __getattr__(name: str) -> ModuleType:
    # The operators import PyTorch, which `import deuteron` must not.
    if name == "ops":
        from importlib import import_module

        return import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
