"""What the files of Helion's examples import from `helion._testing`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._kernel import Kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF_DTYPE = torch.float16
LONG_INT_TYPE = torch.int64

_Functions = Callable[..., Any] | Mapping[str, Callable[..., Any]]
_TIMED_CALLS = 10


def code_and_output(kernel: Kernel, args: Sequence[Any], **fields: Any) -> tuple[str, Any]:
    """A kernel's generated code and its result, with a config of `fields` if there are any."""
    compiled = kernel.bind(args).compile_config(fields or None)
    return compiled.bind(args).to_code(), compiled(*args)


def run_example(
    kernel_fn: _Functions,
    baseline_fn: _Functions,
    args: Sequence[Any],
    kernel_name: str = "deuteron",
    baseline_name: str = "torch",
    rtol: float = 1e-2,
    atol: float = 1e-1,
    max_mismatch_pct: float | None = None,
    max_mismatched_abs_diff: float | None = None,
    bwd: bool = False,
    **timing_options: Any,
) -> dict[str, float]:
    """Checks each function against the first baseline, and with `bwd` its gradients too.

    Up to the fraction `max_mismatch_pct` of the elements may differ, each by at most
    `max_mismatched_abs_diff`. Prints and gives rough milliseconds a call; `deuteron bench` is the
    careful way to time.
    """
    functions = {**_by_name(baseline_fn, baseline_name), **_by_name(kernel_fn, kernel_name)}
    expected, *others = (_outcome(function, args, bwd) for function in functions.values())
    for outcome in others:
        for actual, wanted in zip(outcome, expected, strict=True):
            if max_mismatch_pct is not None:
                actual = _excuse(
                    actual, wanted, rtol, atol, max_mismatch_pct, max_mismatched_abs_diff
                )
            torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol)
    times = {name: _milliseconds(function, _copies(args)) for name, function in functions.items()}
    for name, milliseconds in times.items():
        print(f"{name:<24}{milliseconds:10.4f} ms", file=sys.stderr)
    return times


def _by_name(functions: _Functions, name: str) -> Mapping[str, Callable[..., Any]]:
    return functions if isinstance(functions, Mapping) else {name: functions}


def _copies(args: Sequence[Any]) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, tuple(args))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _outcome(function: Callable[..., Any], args: Sequence[Any], bwd: bool) -> list[torch.Tensor]:
    args = _copies(args)
    results = _tensors(function(*args))
    if bwd:
        generator = torch.Generator().manual_seed(0)
        upstream = torch.randn(results[0].shape, generator=generator).to(results[0])
        sources = [tensor for tensor in _tensors(args) if tensor.requires_grad]
        results += torch.autograd.grad(results[0], sources, upstream, materialize_grads=True)
    return [result.detach().float() for result in results]


def _excuse(
    actual: torch.Tensor,
    wanted: torch.Tensor,
    rtol: float,
    atol: float,
    fraction: float,
    limit: float | None,
) -> torch.Tensor:
    """`actual`, with its mismatches mended if they are few and small enough."""
    wrong = ~torch.isclose(actual, wanted, rtol=rtol, atol=atol)
    if wrong.sum() > fraction * wrong.numel():
        return actual
    if limit is not None:
        wrong &= (actual - wanted).abs() <= limit
    return torch.where(wrong, wanted, actual)


def _milliseconds(function: Callable[..., Any], args: Sequence[Any]) -> float:
    def now() -> float:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(_TIMED_CALLS):
        function(*args)
    return (now() - start) * 1e3 / _TIMED_CALLS
