"""Runs a kernel's source as plain Python, with slices for tiles, so that autograd can follow it."""

from types import SimpleNamespace

import torch


def tile(*bounds, block_size=None):
    begin, end = map(int, bounds if len(bounds) == 2 else (0, *bounds))
    step = block_size or max(end - begin, 1)
    return [slice(start, min(start + step, end)) for start in range(begin, end, step)]


def full(sizes, value):
    sizes = [it.stop - it.start if isinstance(it, slice) else it for it in sizes]
    return torch.full(sizes, value, dtype=torch.float64)


def in_torch(function):
    function.__globals__["dl"] = SimpleNamespace(
        tile=tile,
        grid=range,
        full=full,
        zeros=lambda sizes: full(sizes, 0),
        dot=lambda a, b, acc=0, out_dtype=None: a @ b + acc,
        tile_index=lambda it: torch.arange(it.start, it.stop),
    )
    return function
