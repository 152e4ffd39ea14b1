"""Runs a Triton kernel's source as plain Python on PyTorch tensors, with a small part of `tl`."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import torch


@dataclass
class Pointer:
    memory: torch.Tensor
    offset: torch.Tensor | int = 0

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)

    @property
    def dtype(self):
        return SimpleNamespace(element_ty=self.memory.dtype)

    def lanes(self, mask):
        offsets, mask = torch.broadcast_tensors(self.offset, mask)
        assert (offsets[mask] >= 0).all()
        return offsets, mask


def load(pointer, mask, other):
    offsets, mask = pointer.lanes(mask)
    return torch.where(mask, pointer.memory[offsets * mask], other)


def store(pointer, value, mask, accumulate=False):
    offsets, mask = pointer.lanes(mask)
    pointer.memory.index_put_([offsets[mask].long()], value[mask], accumulate)


def launch(function, grid, *arguments):
    arguments = [Pointer(it) if isinstance(it, torch.Tensor) else it for it in arguments]
    for program in itertools.product(*map(range, grid)):
        function.__globals__["tl"] = SimpleNamespace(
            program_id=program.__getitem__,
            num_programs=grid.__getitem__,
            cdiv=lambda a, b: -(-a // b),
            minimum=lambda a, b: torch.as_tensor(a).clamp(max=b),
            dot=lambda a, b, acc=0: a.float() @ b.float() + acc,
            zeros=lambda shape, dtype: torch.zeros(shape, dtype=dtype),
            load=load,
            store=store,
            atomic_add=lambda *args, mask: store(*args, mask, accumulate=True),
            max=torch.amax,
            min=torch.amin,
            **{it: getattr(torch, it) for it in ("arange", "where", "sum", "int64", "float32")},
        )
        function(*arguments)
