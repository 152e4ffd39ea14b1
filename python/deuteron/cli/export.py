"""Write a kernel as a C++ header and a library, which need neither Python nor a compiler."""

import argparse
import os

from deuteron import export

from ._arguments import add_examples, add_gradient_flags, read_argument
from ._kernels import find_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_examples(parser)
    add = parser.add_argument
    add("--output", "-o", default=".", metavar="FOLDER", help="default: this one")
    add("--name", help="of the function and the files (default: the kernel's)")
    add("--target", default="cpu", help="cpu (the default), cuda (this machine's GPU) or sm_90a")
    add("--dynamic", action="store_true", help="serve other sizes too, as static_shapes=False does")
    add("--tuning-file", metavar="FILE", help="take configs from what `deuteron tune` wrote")
    add_gradient_flags(parser, "export the derived backward too")


def run(options: argparse.Namespace) -> int:
    kernel = find_kernel(options.kernel)._twin()
    if options.dynamic:
        kernel.settings.static_shapes = False
    if options.tuning_file:
        kernel.settings.tuning_file = os.path.abspath(options.tuning_file)
    examples = [[read_argument(text, "meta") for text in texts] for texts in options.examples]
    paths = export(
        kernel,
        examples,
        options.output,
        name=options.name,
        target=options.target,
        backward=options.backward,
        wrt=options.wrt,
    )
    print("\n".join(paths))
    return 0
