"""Print the code that a kernel compiles to. This needs no GPU."""

import argparse
import ast
import importlib
import re
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from deuteron import Error, Kernel

_DTYPES = {
    "bool": "bool",
    "u8": "uint8",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<sizes>(\d+(,\d+)*)?)\](?P<transposed>\.T)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel",
        metavar="FILE[:KERNEL]",
        help="a Python file, which is run, or a module such as deuteron.ops",
    )
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        help="one for each argument: a tensor such as 'f32[64,128]', the same with its last two "
        "axes swapped such as 'f32[128,64].T', a dtype such as f16, or a Python literal",
    )
    parser.add_argument("--emit", required=True, choices=["ir", "cuda", "ptx", "cpp"])
    parser.add_argument("--target", help="cpu, cuda (this machine's GPU) or one such as sm_90a")
    parser.add_argument("--backward", action="store_true", help="print the derived backward")
    parser.add_argument(
        "--wrt",
        action="append",
        metavar="PARAMETER",
        help="one for each parameter whose gradient is wanted, if not all tensors of floats; "
        "without --backward, print the forward that goes with that backward",
    )


def _argument(text: str) -> Any:
    import torch

    if text in _DTYPES:
        return getattr(torch, _DTYPES[text])
    try:
        match = _TENSOR.fullmatch(text.replace(" ", ""))
        if not match or match["dtype"] not in _DTYPES:
            return ast.literal_eval(text)
        sizes = [int(size) for size in match["sizes"].split(",") if size]
        tensor = torch.empty(sizes, dtype=_argument(match["dtype"]), device="meta")
        return tensor.transpose(-2, -1) if match["transposed"] else tensor
    except (ValueError, SyntaxError, IndexError, RuntimeError, TypeError):
        raise Error(
            f"cannot read the argument '{text}'\n"
            "help: write a tensor as 'f32[64,128]', or give a Python literal; "
            f"the dtypes are {', '.join(_DTYPES)}"
        ) from None


def _load(location: str) -> dict[str, Any]:
    """The globals of a file or a module."""
    path = Path(location)
    is_module = path.suffix != ".py" and all(part.isidentifier() for part in location.split("."))
    if not is_module and not path.is_file():
        raise Error(f"there is no file {location}")
    try:
        if not path.is_file():
            return vars(importlib.import_module(location))
        sys.path.insert(0, str(path.resolve().parent))  # As `python FILE` does.
        return runpy.run_path(location, run_name=path.stem)
    except Error:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == location]
        place = f"{location}:{frames[-1].lineno}" if frames else location
        raise Error(f"cannot load {place}: {type(error).__name__}: {error}") from None


def _find_kernel(spec: str) -> Kernel:
    location, _, name = spec.rpartition(":")
    if not location or not name.isidentifier():
        location, name = spec, ""
    kernels = {key: value for key, value in _load(location).items() if isinstance(value, Kernel)}
    if not kernels:
        raise Error(f"{location} has no kernel\nhelp: decorate a function with @deuteron.kernel")
    if not name and len(kernels) == 1:
        (name,) = kernels
    if name not in kernels:
        problem = f"has no kernel '{name}'" if name else "has several kernels"
        raise Error(
            f"{location} {problem}\nhelp: write {location}:KERNEL, with one of {', '.join(kernels)}"
        )
    return kernels[name]


def run(options: argparse.Namespace) -> int:
    args = tuple(_argument(text) for text in options.arg)
    bound = _find_kernel(options.kernel).bind(args)
    code = bound.to_code(options.emit, options.target, backward=options.backward, wrt=options.wrt)
    print(code.rstrip("\n"))
    return 0
