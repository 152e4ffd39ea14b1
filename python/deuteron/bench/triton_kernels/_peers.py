# mypy: allow-untyped-defs
"""How programs that each hold a part of a long row learn its sums, so that it is read only once.

Each adds its own sums to the row's, and waits for its peers to do so. Their ids are consecutive, so
a GPU runs them together. Nothing promises that, so the wait is bounded, and a program that gives up
sums the whole row itself.
"""

import triton
import triton.language as tl

POLLS = tl.constexpr(256)  # Each is a round trip to L2.


@triton.jit
def all_arrive(count, peers):
    """Counts this program in. If the result is true, every peer's earlier writes are visible."""
    tl.debug_barrier()  # One thread counts for all of them.
    arrived = tl.atomic_add(count, 1, sem="acq_rel") + 1
    polls = 0
    while (arrived < peers) & (polls < POLLS):
        arrived = tl.atomic_add(count, 0, sem="acquire")
        polls += 1
    return arrived == peers
