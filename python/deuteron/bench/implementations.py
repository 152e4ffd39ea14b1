"""The kinds of implementation: ours, and the rivals."""

import importlib
import importlib.util
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from deuteron import Kernel

from .model import Args, Autograd, Call, Implementation, Setup
from .turns import autotune_in_turns

Function = Callable[..., Any]
Config = Mapping[str, Any]


def _calling(function: Function, prepare: Function | None = None) -> Setup:
    return lambda args: partial(function, *(prepare(*args) if prepare else args))


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _runs_on(device: str, only_on: str | None, needs: str) -> bool:
    return only_on in (None, device) and (not needs or is_installed(needs))


@cache
def untuned(kernel: Kernel) -> Kernel:
    """A copy that heeds no stored tuning."""
    twin = kernel._twin()
    twin.settings.autotune_effort = "none"
    return twin


def ours(kernel: Kernel, name: str = "deuteron", note: str = "") -> Implementation:
    """A kernel as a user gets it: untuned, with the cost model's choice."""
    kernel = untuned(kernel) if isinstance(kernel, Kernel) else kernel
    return Implementation(name, lambda device: {"": _calling(kernel)}, kernel=kernel, note=note)


def eager(
    function: Function,
    name: str = "eager",
    only_on: str | None = None,
    *,
    prepare: Function | None = None,
    needs: str = "",
    **fields: Any,
) -> Implementation:
    """`function(*prepare(*inputs))`, of which `prepare` is not timed.

    `fields` are further ones of `Implementation`.
    """

    def candidates(device: str) -> dict[str, Setup]:
        return {"": _calling(function, prepare)} if _runs_on(device, only_on, needs) else {}

    return Implementation(name, candidates, needs=needs, **fields)


def rival(name: str, function: Function, **fields: Any) -> Implementation:
    """A plugin's own: `function(*inputs)`. Its name says which family it counts for, if any."""
    return eager(function, name, **fields)


def torch_compile(
    function: Function,
    name: str = "torch_compile",
    only_on: str | None = None,
    *,
    prepare: Function | None = None,
    needs: str = "",
    autotune: bool = True,
    **fields: Any,
) -> Implementation:
    """As `eager`, compiled for static shapes; on a GPU, the faster of default and max-autotune."""

    def setup(mode: str) -> Setup:
        def formula(*args: Any) -> Any:
            return function(*args)

        # Dynamo counts recompilations by code object, and gives up after a few.
        fresh = types.FunctionType(
            formula.__code__.replace(), formula.__globals__, closure=formula.__closure__
        )

        @cache
        def compiled() -> Function:
            autotune_in_turns()
            return torch.compile(fresh, mode=mode, dynamic=False, fullgraph=True)

        return lambda args: _calling(compiled(), prepare)(args)

    def candidates(device: str) -> dict[str, Setup]:
        if not _runs_on(device, only_on, needs):
            return {}
        modes = ["default", *["max-autotune-no-cudagraphs"] * (autotune and device == "cuda")]
        return {mode: setup(mode) for mode in modes}

    return Implementation(name, candidates, compiles_slowly=True, needs=needs, **fields)


def eager_and_compiled(function: Function, **fields: Any) -> list[Implementation]:
    return [eager(function, **fields), torch_compile(function, **fields)]


def _tuning(config: Config) -> str:
    return " ".join(f"{key}={value}" for key, value in config.items())


def triton(
    module_name: str, *, backward: bool = False, options: Config | None = None, **fields: Any
) -> Implementation:
    """A module in `triton_kernels`: its function `run`, under each of its `CONFIGS`.

    With `backward`, also its `with_pullback`, under each of its `BACKWARD_CONFIGS`. `options` are
    keywords for both, where a module serves several operators.
    """

    def configured(function_name: str, list_name: str, device: str) -> dict[str, Function]:
        if not _runs_on(device, "cuda", "triton"):
            return {}
        module = importlib.import_module(f"{__package__}.triton_kernels.{module_name}")
        return {
            _tuning(config): partial(getattr(module, function_name), **(options or {}), **config)
            for config in getattr(module, list_name)
        }

    def candidates(device: str) -> dict[str, Setup]:
        return {name: _calling(it) for name, it in configured("run", "CONFIGS", device).items()}

    pullbacks = partial(configured, "with_pullback", "BACKWARD_CONFIGS") if backward else None
    return Implementation("triton", candidates, compiles_slowly=True, pullbacks=pullbacks, **fields)


def pointers(module_name: str) -> Implementation:
    """A Triton kernel that uses no descriptor. It is no rival, but a test of `from_triton`."""
    return replace(
        triton(module_name), name="pointers", on_request=True, autograd=Autograd(modes=())
    )


def liger(
    module_name: str, call: Function, *, configs: Sequence[Config] = ({},), **fields: Any
) -> Implementation:
    """`call(module, *args, **config)`, with a module of `liger_kernel.ops`."""

    def setup(config: Config, args: Args) -> Call:
        module = importlib.import_module(f"liger_kernel.ops.{module_name}")
        return partial(call, module, *args, **config)

    def candidates(device: str) -> dict[str, Setup]:
        if not _runs_on(device, "cuda", "liger_kernel"):
            return {}
        return {_tuning(config): partial(setup, config) for config in configs}

    return Implementation(
        "triton_liger", candidates, compiles_slowly=True, needs="liger_kernel", **fields
    )
