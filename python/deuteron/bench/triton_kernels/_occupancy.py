"""How many programs the device runs at once."""

import torch

REGISTERS = 65536


def multiprocessors(device: torch.device) -> int:
    is_gpu = device.type == "cuda"  # The checks with no GPU pass other tensors.
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 2


def sharing(warps: int, programs: int) -> dict[str, int]:
    """Launch keywords under which that many programs share a multiprocessor's registers."""
    return {"num_warps": warps, "maxnreg": min(REGISTERS // (32 * warps * programs), 255)}
