"""Tune a kernel on this machine, and add the result to a file that can be committed."""

import argparse
import os
from typing import Any

from deuteron import Error, _tuning_file

from ._arguments import (
    add_examples,
    add_gradient_flags,
    at_least,
    choose_device,
    read_argument,
    read_npy,
)
from ._kernels import find_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_examples(
        parser, "; tensors of floats are random, and others zero, unless they are a FILE.npy"
    )
    add = parser.add_argument
    add("--output", "-o", default="tunings.json", metavar="FILE", help="default: tunings.json")
    add("--effort", choices=["quick", "full"], default="quick", help="default: quick")
    add("--budget", type=at_least(0, float), metavar="SECONDS", help="for each search")
    add("--device", "-d", choices=["cuda", "cpu"], help="default: cuda, if there is a GPU")
    add_gradient_flags(parser, "tune the derived backward too")


def _value_of(text: str, device: str) -> Any:
    import torch

    if text.endswith(".npy"):
        return read_npy(text, device)
    value = read_argument(text, device)
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        value.copy_(torch.randn(value.shape, device=device))
    return value


def run(options: argparse.Namespace) -> int:
    import torch

    if os.path.exists(options.output):
        _tuning_file.read(options.output)  # So that no search is spent on a file that is refused.
    kernel, device = find_kernel(options.kernel), choose_device(options.device)
    torch.manual_seed(0)
    for texts in options.examples:
        args = tuple(_value_of(text, device) for text in texts)
        bound = kernel.bind(args)
        tuning = bound.tune(
            options.effort, options.budget, backward=options.backward, wrt=options.wrt
        )
        try:
            _tuning_file.add(options.output, _tuning_file.entry_for(kernel, bound.values, tuning))
        except OSError as error:
            raise Error(
                f"cannot write {options.output}: {error.strerror}\n"
                f"help: name another file; the config that was found is {tuning.config!r}"
            ) from None
        print(f"{kernel.name}({', '.join(texts)}): {tuning.config!r}")
    advice = "set DEUTERON_TUNING_FILE, or the kernel's tuning_file"
    if kernel.configs:
        advice += f", and remove {kernel.name}'s own config, which beats any file"
    print(f"Wrote {options.output}. To use it, {advice}.")
    return 0
