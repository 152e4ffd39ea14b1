"""Deuteron compiles tile kernels, written in Python, for NVIDIA GPUs and CPUs."""

import sys
from types import ModuleType

from . import _helion_modules, autotuner, compat, exc, language, runtime
from ._bound import BoundKernel, CompileTimes
from ._config import Config
from ._core import __version__
from ._errors import Error, KernelWarning
from ._export import export
from ._kernel import Kernel, aot_kernel, jit, kernel
from ._settings import RefMode, Settings
from ._triton.launcher import TritonKernel, from_triton
from ._tuning import Tuning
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
    "TritonKernel",
    "Tuning",
    "__version__",
    "aot_kernel",
    "autotuner",
    "cdiv",
    "compat",
    "exc",
    "export",
    "from_triton",
    "jit",
    "kernel",
    "language",
    "next_power_of_2",
    "runtime",
]

_helion_modules.register(sys.modules[__name__])


def __getattr__(name: str) -> ModuleType:
    # The operators import PyTorch, which `import deuteron` must not.
    if name == "ops":
        from importlib import import_module

        return import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
