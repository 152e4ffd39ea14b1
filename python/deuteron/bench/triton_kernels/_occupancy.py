"""How many programs the device runs at once."""

import torch

REGISTERS = 65536
H100_MULTIPROCESSORS = 132


def multiprocessors(device: torch.device, on_cpu: int = 2) -> int:
    """The checks with no GPU pass CPU tensors, or meta tensors in place of an H100's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return H100_MULTIPROCESSORS if device.type == "meta" else on_cpu


def sharing(warps: int, programs: int) -> dict[str, int]:
    """Launch keywords under which that many programs share a multiprocessor's registers."""
    each = REGISTERS // (32 * warps * programs) // 8 * 8  # They are handed out in eights.
    return {"num_warps": warps, "maxnreg": min(each, 255)}
