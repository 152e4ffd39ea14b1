"""`@triton.autotune`, with its configs timed on Deuteron's back ends."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import _core
from .._errors import Error
from .._kernel import Kernel
from . import adapter

_TIMED_RUNS = 5
_HEAD_START_CYCLES = 1_000_000  # For the host, so that its delay does not count on a GPU.

Prepare = Callable[[Any], tuple[Kernel, tuple[Any, ...]]]


def key_of(autotuner: Any, arguments: dict[str, Any]) -> Hashable:
    tensors = [value for value in arguments.values() if hasattr(value, "device")]
    chosen = [arguments[name] for name in autotuner.keys if name in arguments]
    return (*chosen, *((tensor.dtype, tensor.device) for tensor in tensors))


def candidates(autotuner: Any, positional: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
    """Configs that differ only in warps or stages are one here, since Deuteron picks those."""
    configs = autotuner.configs
    if autotuner.early_config_prune:
        configs = autotuner.early_config_prune(configs, positional, **kwargs)
    distinct: dict[Hashable, Any] = {}
    for config in configs:
        distinct.setdefault((repr(config.kwargs), config.pre_hook), config)
    return list(distinct.values())


def tune(
    autotuner: Any, configs: Sequence[Any], arguments: dict[str, Any], prepare: Prepare
) -> Any:
    """The fastest config. The tensors are left as they were, but for what the autotuner resets."""
    best = _fastest(autotuner, configs, arguments, prepare)
    if len(autotuner.configs) > 1:
        _reset(autotuner, arguments | best.all_kwargs(), reset_only=True)
    return best


def _reset(autotuner: Any, arguments: dict[str, Any], **options: bool) -> None:
    if pre_hook := adapter.own_hooks(autotuner)[0]:
        pre_hook(arguments, **options)
    else:
        for tensor in _tensors_named(autotuner.reset_to_zero, arguments):
            tensor[...] = 0


def _tensors_named(names: Sequence[str], arguments: dict[str, Any]) -> list[Any]:
    given = [arguments[name] for name in names if arguments.get(name) is not None]
    given = [x if hasattr(x, "ndim") else x.base for x in given]  # Such as a descriptor's.
    return [x.data if hasattr(x, "requires_grad") else x for x in given]


def _fastest(
    autotuner: Any, configs: Sequence[Any], arguments: dict[str, Any], prepare: Prepare
) -> Any:
    """One that does not compile is skipped."""
    if len(configs) == 1:
        return configs[0]
    is_simulated = _core.interpreting() or os.environ.get("DEUTERON_EMULATE", "0") not in ("", "0")
    timings: dict[int, float] = {}
    failures: list[Error] = []
    for number, config in enumerate(configs):
        try:
            kernel, values = prepare(config)
            kernel.bind(values).compile()
            if is_simulated:
                return config
            timings[number] = _seconds(autotuner, arguments | config.all_kwargs(), kernel, values)
        except Error as error:
            failures.append(error)
    if not timings:
        raise failures[0]
    return configs[min(timings, key=timings.__getitem__)]


def _seconds(
    autotuner: Any, arguments: dict[str, Any], kernel: Kernel, values: tuple[Any, ...]
) -> float:
    post_hook = adapter.own_hooks(autotuner)[1]
    tensors, written = kernel._footprint(values, {})
    written = (*written, *_arrays_in(values), *_tensors_named(autotuner.restore_value, arguments))
    saved = [x.clone() if hasattr(x, "clone") else x.copy() for x in written]
    is_on_gpu = any(tensor.is_cuda for tensor in tensors)
    best = math.inf
    for _ in range(_TIMED_RUNS):
        _reset(autotuner, arguments)
        try:
            seconds = _on_gpu(kernel, values) if is_on_gpu else _on_host(kernel, values)
            best = min(best, seconds)
        finally:
            if post_hook:
                post_hook(arguments, exception=sys.exc_info()[1])
            for tensor, copy in zip(written, saved, strict=True):
                tensor[...] = copy
    return best


def _arrays_in(values: Any) -> list[Any]:
    """Those of NumPy that can be written, of which a footprint says nothing."""
    if isinstance(values, tuple):
        return [array for value in values for array in _arrays_in(value)]
    return [values] if getattr(getattr(values, "flags", None), "writeable", False) else []


def _on_host(kernel: Kernel, values: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    kernel(*values)
    return time.perf_counter() - start


def _on_gpu(kernel: Kernel, values: tuple[Any, ...]) -> float:
    cuda = sys.modules["torch"].cuda
    start, stop = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    kernel(*values)
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000
