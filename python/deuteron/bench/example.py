"""Checks and times one kernel that is not among the operators."""

import sys
from collections.abc import Sequence

import torch

from deuteron import Kernel

from .accuracy import Gate
from .implementations import ours
from .measure import measure
from .model import Args, Implementation, is_ours
from .report import aligned
from .timing import Budget


def check_and_time(
    kernel: Kernel, args: Args, reference: torch.Tensor, rivals: Sequence[Implementation]
) -> None:
    """Exits if `kernel(*args)` is not the reference. On a GPU, then times it beside the rivals."""
    gate = Gate(reference, args[0].dtype)
    if objection := gate.objection(kernel(*args)):
        sys.exit(f"The result is wrong: {objection}")
    print(f"The result matches the reference on {reference.device.type}.", flush=True)
    if not reference.is_cuda:
        return
    measured = measure([ours(kernel), *rivals], args, gate, Budget(measure_ms=300))
    for name, error in measured.errors.items():
        print(f"{name} failed: {error}", file=sys.stderr)
    if measured.device_lost or any(map(is_ours, measured.errors)):
        sys.exit(1)
    ours_us = measured.timings["deuteron"].median_us
    lines = [[torch.cuda.get_device_name(), "tuning", "us", "ratio"]]
    for name, timing in measured.timings.items():
        us = timing.median_us
        lines.append([name, measured.tunings[name], f"{us:.1f}", f"{us / ours_us:.3f}"])
    print(aligned(lines, left_columns=2))
