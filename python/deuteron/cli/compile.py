"""Print the code that a kernel compiles to. This needs no GPU."""

import argparse
import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from deuteron import BoundKernel, Error, Kernel, from_triton
from deuteron._triton.ttir_file import Port

from ._arguments import read_argument, read_grid

_NO_MULTIPLE = 17  # An integer of which Triton's rules learn nothing.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel",
        metavar="FILE[:KERNEL]",
        help="a Python file, which is run, a module such as deuteron.ops, or a .ttir file",
    )
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        help="one for each argument: a tensor such as 'f32[64,128]', the same with its last two "
        "axes swapped such as 'f32[128,64].T', a dtype such as f16, or a Python literal",
    )
    parser.add_argument("--emit", required=True, choices=["ir", "cuda", "ptx", "cpp", "mlir"])
    parser.add_argument("--grid", type=read_grid, metavar="X[,Y[,Z]]", help="of a .ttir kernel")
    parser.add_argument("--target", help="cpu, cuda (this machine's GPU) or one such as sm_90a")
    parser.add_argument("--backward", action="store_true", help="print the derived backward")
    parser.add_argument(
        "--wrt",
        action="append",
        metavar="PARAMETER",
        help="one for each parameter whose gradient is wanted, if not all tensors of floats; "
        "without --backward, print the forward that goes with that backward",
    )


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


def _example_for(port: Port) -> Any:
    if port.kind == "value":
        return True if port.dtype == "bool" else _NO_MULTIPLE
    return read_argument(f"{port.dtype}{[16] * max(len(port.shape), 1)}", "meta")


def _bind_ttir(path: str, args: tuple[Any, ...], grid: tuple[int, ...] | None) -> BoundKernel:
    """What is not given is left to run time."""
    kernel = from_triton(path, static_shapes=bool(args and grid))
    return kernel.bind(grid or (2, 2, 2), *(args or map(_example_for, kernel.fn.ports)))


def run(options: argparse.Namespace) -> int:
    args = tuple(read_argument(text, "meta") for text in options.arg)
    if options.kernel.endswith(".ttir"):
        bound = _bind_ttir(options.kernel, args, options.grid)
    elif options.grid:
        raise Error("only a .ttir kernel has a grid\nhelp: leave out --grid")
    else:
        bound = _find_kernel(options.kernel).bind(args)
    code = bound.to_code(options.emit, options.target, backward=options.backward, wrt=options.wrt)
    print(code.rstrip("\n"))
    return 0
