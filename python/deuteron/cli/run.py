"""Run a .ttir kernel on .npy files. This needs no Triton."""

import argparse
from pathlib import Path
from typing import Any

from deuteron import Error, from_triton

from ._arguments import DTYPES, read_argument, read_grid

_NOT_IN_NUMPY = ("bf16", "e4m3", "e5m2")  # Their files hold float32.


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


def _load(path: str, dtype: str, device: str) -> Any:
    import numpy as np
    import torch

    try:
        array = np.load(path, allow_pickle=False)
        # A kernel knows only an address, and takes the elements to lie row by row.
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (OSError, ValueError, EOFError, TypeError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or "it holds no array of numbers"
        raise Error(f"cannot read {path}: {reason}\nhelp: write it with numpy.save") from None
    if dtype in _NOT_IN_NUMPY and tensor.dtype == torch.float32:
        tensor = tensor.to(getattr(torch, DTYPES[dtype]))
    return tensor.to(device)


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
        _load(text, dtype, options.device)
        if text.endswith(".npy")
        else read_argument(text, options.device)
        for text, dtype in zip(options.arg, dtypes, strict=False)
    ]
    written = kernel.written(options.grid, *args)
    kernel[options.grid](*args)
    for port, tensor in zip(ports, args, strict=True):
        if not any(tensor is it for it in written):
            continue
        array = (tensor.float() if port.dtype in _NOT_IN_NUMPY else tensor).cpu().numpy()
        if options.out:
            _save(array, options.out / f"{port.name}.npy")
        else:
            print(f"{port.name} =\n{array}")
    return 0
