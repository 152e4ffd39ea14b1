"""Print the code that a kernel compiles to. This needs no GPU."""

import argparse
from typing import Any

from deuteron import BoundKernel, Error, from_triton
from deuteron._triton.ttir_file import Port

from ._arguments import ARGUMENT_HELP, read_argument, read_grid
from ._kernels import find_kernel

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
        help=ARGUMENT_HELP,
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
        bound = find_kernel(options.kernel).bind(args)
    code = bound.to_code(options.emit, options.target, backward=options.backward, wrt=options.wrt)
    print(code.rstrip("\n"))
    return 0
