"""Helion keeps some public names in modules that Deuteron has no need of. They import here too."""

import sys
from types import ModuleType

from . import _config, _kernel, _settings, autotuner, language

_MODULES = {
    "autotuner.aot_kernel": _kernel,
    "autotuner.config_fragment": autotuner,
    "experimental": autotuner,
    "language.constexpr": language,
    "language.stack_tensor": language,
    "language.tile_proxy": language,
    "runtime.config": _config,
    "runtime.kernel": _kernel,
    "runtime.ref_mode": _settings,
    "runtime.settings": _settings,
}


def register(package: ModuleType) -> None:
    for path, module in _MODULES.items():
        name = f"{package.__name__}.{path}"
        sys.modules[name] = module
        parent, _, attribute = name.rpartition(".")
        # A function or a class of the same name stays, as it does in Helion.
        vars(sys.modules[parent]).setdefault(attribute, module)
