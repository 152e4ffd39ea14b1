"""Which loads tell the L2 cache that nothing will read their data again."""

import re

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import ops


def streamed(kernel, *args, target="sm_90a", **config):
    """The tensors that have such a load."""
    code = kernel.bind(args).to_code("cuda", target, config=config).split("__global__")[1]
    lines = [line for line in code.splitlines() if "_once<" in line]
    return {re.search(r"(\w+?)_(?:at|map)_", line.split(",", 1)[1])[1] for line in lines}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_rows_are_and_their_shared_weight_is_not():
    args = empty(4096, 4096), empty(4096), 1e-6
    assert streamed(ops.rms_norm, *args) == {"x"}
    assert streamed(ops.rms_norm, *args, evict_first=0) == set()


def test_rows_between_loaded_bounds_are():
    assert streamed(ops.jagged_sum, empty(65536, 64), empty(129, dtype=torch.int64)) == {"values"}


def test_gathered_rows_are_not():
    assert "weight" not in streamed(ops.embedding, empty(8, 512, dtype=torch.int64), empty(64, 768))


@pytest.mark.parametrize(("length", "expected"), [(128, {"q", "k", "v"}), (1024, {"q"})])
def test_keys_are_if_one_tile_of_queries_reads_them(length, expected):
    q = empty(4, 48, length, 64, dtype=torch.bfloat16)
    assert streamed(ops.flash_attention, q, q, q) == expected


def test_a_tensor_that_is_written_is_not():
    @deuteron.kernel
    def add_to(x, y):
        for i in dl.tile(x.size(0)):
            x[i] = x[i] + y[i]

    assert streamed(add_to, empty(2**20), empty(2**20)) == {"y"}


def test_the_first_of_two_passes_is_not():
    @deuteron.kernel
    def centred(x):
        out = torch.empty_like(x)
        for i in dl.tile(x.size(0), block_size=1):
            total = dl.zeros([i])
            for j in dl.tile(x.size(1), block_size=1024):
                total = total + x[i, j].sum(1)
            for j in dl.tile(x.size(1), block_size=1024):
                out[i, j] = x[i, j] - total[:, None]
        return out

    code = centred.bind((empty(512, 8192),)).to_code("cuda", "sm_90a", config={"prefetch": 0})
    assert re.findall(r"global_load\w*", code.split("__global__")[1]) == [
        "global_load",
        "global_load_once",
    ]
