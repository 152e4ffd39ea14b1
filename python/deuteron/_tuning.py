"""The Python side of a search: its options, its progress bar and its result."""

from __future__ import annotations

import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._config import Config
from ._errors import Error, KernelWarning
from ._settings import EFFORTS, log_level

if TYPE_CHECKING:
    from ._kernel import Kernel

_BAR_WIDTH = 24
# It loads the extension alone, so a worker starts in milliseconds and runs none of the user's code.
_WORKER = """
import sys, _frozen_importlib as plain, _frozen_importlib_external as external
loader = external.ExtensionFileLoader("_core", sys.argv[1])
module = loader.create_module(plain.ModuleSpec("_core", loader, origin=sys.argv[1]))
loader.exec_module(module)
module.serve_tuner()
"""


class Measurement(NamedTuple):
    """One candidate of a search."""

    config: Config
    latency_us: float
    estimate_us: float
    """The cost model's, for one launch of each kernel."""
    failure: str
    """Why it was skipped; empty if it was timed."""


class Tuning(NamedTuple):
    """The result of a search."""

    config: Config
    latency_us: float
    untuned_us: float
    seconds: float
    measurements: tuple[Measurement, ...]
    target: str
    device: str
    backward: Tuning | None = None


class Tuner:
    """What python/binding/python_tuner.cpp reads, and calls."""

    def __init__(
        self,
        kernel: Kernel,
        values: tuple[Any, ...] | None,
        effort: str,
        budget_seconds: float | None = None,
        *,
        warns: bool = True,
    ) -> None:
        """`values` are the arguments of the call, or None for a backward."""
        settings = kernel.settings
        self._kernel, self._values, self._warns = kernel, values, warns
        self._title = kernel.name if values is not None else f"the backward of {kernel.name}"
        self._speaks = settings.autotune_progress_bar
        self._is_drawn = False
        checks = settings.autotune_accuracy_check
        self._baseline = settings.autotune_baseline_fn if checks and values is not None else None
        self._tolerance = settings.autotune_baseline_atol, settings.autotune_baseline_rtol
        self._wanted: list[Any] | None = None

        self.level = EFFORTS.index(effort)
        self.budget_seconds = (
            settings.autotune_budget_seconds if budget_seconds is None else budget_seconds
        )
        self.tolerance = self._tolerance if checks and not self._baseline else None
        command = [sys.executable or "", "-I", "-S", "-c", _WORKER, _core.__file__]
        self.worker_command = [os.fsencode(word) for word in command]
        self.result: Tuning | None = None
        self.failure = ""

    def approves(self, config: Config) -> bool:
        if self._baseline is None or self._values is None:
            return True
        from ._baseline import agree, outputs_of

        if self._wanted is None:
            self._wanted = outputs_of(self._baseline, self._kernel, self._values)
        try:
            found = outputs_of(self._kernel._with_config(config), self._kernel, self._values)
        except Error:
            return False
        return agree(found, self._wanted, *self._tolerance)

    def show(self, share: float, timed: int, best_us: float) -> None:
        if not self._speaks or sys.stderr is None or not sys.stderr.isatty():
            return
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        best = f", best {best_us:.1f} us" if best_us else ""
        sys.stderr.write(f"\r\x1b[Ktuning {self._title} [{bar}] {timed} timed{best}")
        sys.stderr.flush()
        self._is_drawn = True

    def hide(self) -> None:
        if self._is_drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
        self._is_drawn = False

    def finish(
        self,
        best: Config | None,
        latency_us: float,
        untuned_us: float,
        seconds: float,
        rows: list[tuple[Any, ...]],
        target: str,
        device: str,
    ) -> None:
        self.hide()
        measurements = tuple(Measurement(*row) for row in rows)
        for it in measurements * (log_level() > 0):
            outcome = _headline(it.failure) or f"{it.latency_us:.1f} us"
            print(f"deuteron: {it.config!r}: {outcome}", file=sys.stderr)
        if best is None:
            reason = next((it.failure for it in measurements if it.failure), "nothing ran")
            self.failure = f"{self._title} cannot be tuned: {_headline(reason)}"
            if self._warns:
                warnings.warn(f"{self.failure}; it runs untuned", KernelWarning, stacklevel=2)
            return
        self.result = Tuning(best, latency_us, untuned_us, seconds, measurements, target, device)
        if self._speaks:
            skipped = sum(bool(it.failure) for it in measurements)
            print(
                f"deuteron: tuned {self._title} in {seconds:.1f} s, from {untuned_us:.1f} to "
                f"{latency_us:.1f} us ({len(measurements) - skipped} timed, {skipped} skipped)",
                file=sys.stderr,
            )


def _headline(failure: str) -> str:
    return failure.partition("\n")[0].rpartition("]: ")[2]
