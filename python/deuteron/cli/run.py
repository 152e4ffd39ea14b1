"""Run a .ttir kernel on .npy files. This needs no Triton."""

import argparse
from pathlib import Path
from typing import Any

from deuteron import Error, from_triton

from ._arguments import NOT_IN_NUMPY, read_argument, read_grid, read_npy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE", help="a file of TTIR")
    parser.add_argument("--grid", required=True, type=read_grid, metavar="X[,Y[,Z]]")
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        help="one for each parameter: a .npy file, zeros such as 'f32[64,128]', or a number",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="where each tensor that the kernel writes goes, as PARAMETER.npy; else it is printed",
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])


def _save(array: Any, path: Path) -> None:
    import numpy as np

    unfinished = path.with_name(f".{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(unfinished, array)
        unfinished.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}\nhelp: give another --out") from None
    print(path)


def run(options: argparse.Namespace) -> int:
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch finds no GPU\nhelp: leave out --device")
    kernel = from_triton(options.kernel)
    ports = kernel.fn.ports
    dtypes = [port.dtype for port in ports] + [""] * len(options.arg)
    args = [
        read_npy(text, options.device, dtype)
        if text.endswith(".npy")
        else read_argument(text, options.device)
        for text, dtype in zip(options.arg, dtypes, strict=False)
    ]
    written = kernel.written(options.grid, *args)
    kernel[options.grid](*args)
    for port, tensor in zip(ports, args, strict=True):
        if not any(tensor is it for it in written):
            continue
        array = (tensor.float() if port.dtype in NOT_IN_NUMPY else tensor).cpu().numpy()
        if options.out:
            _save(array, options.out / f"{port.name}.npy")
        else:
            print(f"{port.name} =\n{array}")
    return 0
