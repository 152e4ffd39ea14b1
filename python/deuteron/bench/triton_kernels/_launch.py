"""Choices that several of the kernels make in the same way."""

import torch
import triton

TMA_ALIGNMENT_BYTES = 16
ROW_CONFIGS = [{"per_thread": n} for n in (8, 16, 32, 64)]


def whole_row(length: int, per_thread: int) -> dict[str, int]:
    """Launch keywords for a program that holds one row, `per_thread` elements in each thread."""
    block = triton.next_power_of_2(length)
    return {"BLOCK": block, "num_warps": min(max(block // (32 * per_thread), 1), 32)}


def empty_for_tma(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """A tensor whose rows are padded, if need be, to the alignment that TMA asks for."""
    padding = -shape[-1] % (TMA_ALIGNMENT_BYTES // like.itemsize)
    return like.new_empty(*shape[:-1], shape[-1] + padding)[..., : shape[-1]]


def for_tma(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if TMA can read it, else a copy that it can."""
    offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    if tensor.stride(-1) == 1 and all(offset % TMA_ALIGNMENT_BYTES == 0 for offset in offsets):
        return tensor
    return empty_for_tma(tensor, *tensor.shape).copy_(tensor)
