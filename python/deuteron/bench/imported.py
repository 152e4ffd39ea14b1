"""The Triton rivals once more, with their launches run by `deuteron.from_triton`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import deuteron

from .model import Args, Call, Implementation, Operator, Setup

T = TypeVar("T")

TWINS = {"triton": "imported", "triton_liger": "imported_liger", "pointers": "imported_pointers"}


def routed(call: Callable[[], T]) -> T:
    """Sends each `kernel[grid](...)` that it makes, on any thread, through `from_triton`."""
    from triton.runtime import KernelInterface

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return deuteron.from_triton(kernel)[grid]

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        return call()


def _routed_setup(setup: Setup, args: Args) -> Call:
    return partial(routed, routed(partial(setup, args)))


def _twin(rival: Implementation) -> Implementation:
    def candidates(device: str) -> dict[str, Setup]:
        return {name: partial(_routed_setup, it) for name, it in rival.candidates(device).items()}

    return replace(rival, name=TWINS[rival.name], candidates=candidates, on_request=True, note="")


def _with_twins(implementations: Sequence[Implementation]) -> list[Implementation]:
    return [*implementations, *(_twin(it) for it in implementations if it.name in TWINS)]


def with_imports(operator: Operator) -> Operator:
    return operator.with_implementations(_with_twins)
