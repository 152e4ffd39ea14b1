"""A file of TTIR, which stands where a `@triton.jit` function can, and needs no Triton."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .._errors import make_error
from .protocol import Argument, Lowered, Parameter, Refusal, Signature


class Port(NamedTuple):
    """A parameter. A descriptor's sizes and strides are part of it."""

    name: str
    kind: str  # value, pointer or descriptor.
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        kinds = {"value": "a number", "pointer": "a tensor", "descriptor": "a descriptor"}
        block = f" with the block {list(self.shape)}" if self.shape else ""
        return f"{kinds.get(self.kind, f'a {self.kind}')} of {self.dtype}{block}"


def _signless(dtype: str) -> str:
    return re.sub("^u", "i", dtype)


class TtirFile:
    warmup = None  # The binding looks for this on what a kernel calls, as Triton's kernels have it.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        try:
            content = Path(path).read_bytes()
            self.text = content.decode(
                "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
            )
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or "it is not text in UTF-8"
            advice = 'give a file with the text of a kernel\'s asm["ttir"]'
            raise make_error("argument", f"cannot read {self.path}: {reason}", advice) from None
        name, self.line, listed = _core.ttir_entry(self.path, self.text)
        self.ports: list[Port] = []
        while listed:
            port = Port(*listed[0])
            if port.kind == "value" and port.shape:
                problem = f"the parameter {port.name} of {self.path} is a tile"
                raise make_error("argument", problem, "give a kernel, not a device function")
            self.ports.append(port)
            del listed[: 1 + 2 * len(port.shape)]
        parameters = [
            Parameter(it.name, dtype=it.dtype * (it.kind == "value")) for it in self.ports
        ]
        self.signature = Signature("jit", name, parameters, ("num_warps", "num_stages"))

    def lower(self, arguments: tuple[Argument, ...]) -> Lowered:
        for port, argument in zip(self.ports, arguments, strict=True):
            given = Port(port.name, argument.kind, argument.dtype, argument.shape)
            bytes_for_bools = (given.dtype, port.dtype) == ("bool", "i8")
            same_dtype = _signless(given.dtype) == _signless(port.dtype) or bytes_for_bools
            if not same_dtype or given._replace(dtype=port.dtype) != port:
                found = repr(argument.value) if argument.kind == "constant" else given
                problem = f"the argument '{port.name}' must be {port}, not {found}"
                raise Refusal("type", problem, "TTIR is made for one type of each argument")
        return Lowered(self.text, self.path)
