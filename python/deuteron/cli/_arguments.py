"""A kernel's arguments and its grid, as the command line spells them."""

import argparse
import ast
import re
from typing import Any

from deuteron import Error

DTYPES = {
    "bool": "bool",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<sizes>(\d+(,\d+)*)?)\](?P<transposed>\.T)?")


def read_argument(text: str, device: str) -> Any:
    """A tensor holds zeros."""
    import torch

    if text in DTYPES:
        return getattr(torch, DTYPES[text])
    try:
        match = _TENSOR.fullmatch(text.replace(" ", ""))
        if not match or match["dtype"] not in DTYPES:
            return ast.literal_eval(text)
        sizes = [int(size) for size in match["sizes"].split(",") if size]
        tensor = torch.zeros(sizes, dtype=read_argument(match["dtype"], device), device=device)
        return tensor.transpose(-2, -1) if match["transposed"] else tensor
    except (ValueError, SyntaxError, IndexError, RuntimeError, TypeError):
        raise Error(
            f"cannot read the argument '{text}'\n"
            "help: write a tensor as 'f32[64,128]', or give a Python literal; "
            f"the dtypes are {', '.join(DTYPES)}"
        ) from None


def read_grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(,[0-9]+){0,2}", text):
        raise argparse.ArgumentTypeError("write one to three sizes, such as 4 or 4,2")
    return tuple(map(int, text.split(",")))
