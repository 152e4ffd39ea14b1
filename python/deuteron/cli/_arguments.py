"""A kernel's arguments and its grid, as the command line spells them."""

import argparse
import ast
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from deuteron import Error
from deuteron._files import publish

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
NOT_IN_NUMPY = ("bf16", "e4m3", "e5m2")  # Their files hold float32.
_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<sizes>(\d+(,\d+)*)?)\](?P<transposed>\.T)?")
ARGUMENT_HELP = (
    "one for each argument: a tensor such as 'f32[64,128]', the same with its last two axes "
    "swapped such as 'f32[128,64].T', a dtype such as f16, or a Python literal"
)


class _Examples(argparse.Action):
    """--arg adds to the last set of arguments, and --and starts another."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        *earlier, last = options.examples
        options.examples = [*earlier, last, []] if flag == "--and" else [*earlier, [*last, value]]


def add_examples(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    """A kernel, and one or more sets of arguments for it."""
    add = parser.add_argument
    add("kernel", metavar="FILE[:KERNEL]", help="a Python file, which is run, or a module")
    add(
        "--arg",
        action=_Examples,
        dest="examples",
        metavar="ARG",
        default=[[]],
        help=ARGUMENT_HELP + more_help,
    )
    add("--and", action=_Examples, dest="examples", nargs=0, help="start another set of --arg")


def add_gradient_flags(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--backward", action="store_true", help=help)
    parser.add_argument(
        "--wrt",
        action="append",
        metavar="PARAMETER",
        help="one for each parameter whose gradient is wanted, if not all tensors of floats",
    )


def at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number from {least} up, not {text}")
        return kind(text)

    return number


def choose_device(requested: str | None) -> str:
    import torch

    if requested != "cpu" and torch.cuda.is_available():
        return "cuda"
    if requested == "cuda":
        raise Error(
            "PyTorch finds no CUDA device\n"
            "help: `deuteron doctor` says what is missing; --device cpu needs no GPU"
        )
    return "cpu"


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


def read_npy(path: str, device: str, dtype: str = "") -> Any:
    import numpy as np
    import torch

    try:
        array = np.load(path, allow_pickle=False)
        # A TTIR kernel knows only an address, and takes the elements to lie row by row.
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (OSError, ValueError, EOFError, TypeError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or "it holds no array of numbers"
        raise Error(f"cannot read {path}: {reason}\nhelp: write it with numpy.save") from None
    if dtype in NOT_IN_NUMPY and tensor.dtype == torch.float32:
        tensor = tensor.to(getattr(torch, DTYPES[dtype]))
    return tensor.to(device)


def _holds_results(path: Path) -> bool:
    try:
        return {"format", "rows"} <= json.loads(path.read_bytes()).keys()
    except (OSError, ValueError, RecursionError, AttributeError):
        return False


def _is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def write_text(path: Path, text: str, spared: Iterable[Path] = ()) -> None:
    """In one step. It refuses to replace a results file, or any of `spared`."""
    try:
        target = path.resolve()
        if any(target == it.resolve() for it in spared) or (
            path.is_file() and _holds_results(path)
        ):
            raise Error(f"{path} is a results file, which would be lost\nhelp: give another name")
        data = f"{text}\n".encode(errors="backslashreplace")
        if _is_standard_output(path):
            sys.stdout.flush()
            sys.stdout.buffer.write(data)
        elif path.exists() and not path.is_file():
            path.write_bytes(data)  # Such as a pipe.
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            publish(str(target), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def read_grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(,[0-9]+){0,2}", text):
        raise argparse.ArgumentTypeError("write one to three sizes, such as 4 or 4,2")
    return tuple(map(int, text.split(",")))
