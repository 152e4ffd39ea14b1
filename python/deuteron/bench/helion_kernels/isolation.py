"""Keeps Helion from changing what torch.compile does in the same process."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def inductor_restored() -> Iterator[None]:
    """Helion 1.4.0 adds to Inductor's table of lowerings, and then puts a clean copy in its place.

    Modules that had imported the table would keep Helion's entries, and the others would miss
    those that are registered later.
    """
    from torch._inductor import lowering

    table = lowering.lowerings
    entries = dict(table)
    try:
        yield
    finally:
        table.clear()
        table.update(entries)
        lowering.lowerings = table
