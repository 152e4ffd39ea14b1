"""Facts about devices, for a kernel's host code and for its callers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _core
from ._config import Config
from ._errors import make_error
from ._kernel import Kernel, kernel

if TYPE_CHECKING:
    import torch

__all__ = ["Config", "Kernel", "get_num_sm", "kernel"]


def get_num_sm(device: torch.device | str, *, reserved_sms: int = 0) -> int:
    """The multiprocessors of a GPU, or the threads of the CPU, less `reserved_sms`; at least 1."""
    if str(device) == "cpu":  # Which needs no PyTorch.
        return max(_core.processor_count(-1) - reserved_sms, 1)
    import torch

    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise make_error("device", f"kernels do not run on {device}", "name a cpu or cuda device")
    gpu = -1 if device.type == "cpu" else device.index
    if gpu is None:
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return max(_core.processor_count(gpu) - reserved_sms, 1)
