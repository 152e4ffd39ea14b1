"""A hint of any value is followed or ignored, whatever the kernel is like."""

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import ops

HINTS = [
    *["threads", "prefetch", "cluster", "resident", "tiled_slices", "slice_block", "max_stages"],
    *["tensor_cores", "wgmma", "transposed", "flattened", "tma", "overlap", "ping_pong"],
    *["multicast", "persistent", "early_start", "evict_first", "producers", "single_trip"],
    "l2_group",
]


@deuteron.kernel
def without_tiles(x):
    for i in dl.grid(x.size(0)):
        x[i] = x[i] + 1
    return x


def meta(*sizes, dtype=torch.float16):
    return torch.empty(sizes, dtype=dtype, device="meta")


CALLS = {
    "scalars": (without_tiles, meta(5)),
    "long rows": (ops.softmax, meta(4, 200_000)),
    "jagged": (ops.jagged_softmax, meta(900, 64), meta(9, dtype=torch.int64)),
    "dots": (ops.gemm, meta(256, 128), meta(128, 256)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("hint", HINTS)
def test_no_value_stops_the_compiler(hint, call):
    kernel, *args = CALLS[call]
    bound = kernel.bind(args)
    for value in (-1, 0, 3, 32, 2**40):
        assert "__global__" in bound.to_code("cuda", "sm_90a", config={hint: value})
