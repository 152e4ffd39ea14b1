"""`deuteron.export`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._errors import make_error
from ._kernel import Kernel

if TYPE_CHECKING:
    from ._kernel import Names


def export(
    kernel: Kernel,
    examples: Sequence[Sequence[Any]],
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    target: str = "cpu",
    backward: bool = False,
    wrt: Names | None = None,
) -> tuple[str, str]:
    """Writes NAME.h and libNAME.so, which need neither Python nor a compiler. Gives their paths.

    The library takes arguments like any of `examples`, each a tuple whose tensors may be on the
    meta device. `target`, `backward` and `wrt` are as in `BoundKernel.to_code`.
    """
    from ._files import publish

    if not isinstance(kernel, Kernel):
        problem = f"export takes a kernel, not a {type(kernel).__name__}"
        raise make_error("argument", problem, "decorate the function with @deuteron.kernel")
    if not examples or not all(isinstance(it, tuple | list) for it in examples):
        problem = "export takes a list of tuples of arguments"
        raise make_error("argument", problem, "write deuteron.export(kernel, [(x, y)], folder)")
    if name is None:
        name = re.sub(r"\W|^(?=\d)", "_", kernel.name, flags=re.ASCII)
    selected = [kernel.bind(it)._select(backward, wrt) for it in examples]
    header, library = kernel._export(name, selected, target)
    paths = os.path.join(folder, f"{name}.h"), os.path.join(folder, f"lib{name}.so")
    try:
        os.makedirs(folder, exist_ok=True)
        publish(paths[1], library)
        publish(paths[0], header.encode())
    except OSError as error:
        problem = f"cannot write to {os.fspath(folder)}: {error.strerror}"
        raise make_error("argument", problem, "name a folder that can be written") from None
    return paths
