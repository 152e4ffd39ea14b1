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


def weighted_sums(x, weight):
    out = x.new_empty([x.size(0)], dtype=torch.float32)
    for rows in dl.tile(x.size(0)):
        out[rows] = (x[rows, :].float() * weight[None, :].float()).sum(1)
    return out


def test_rows_of_a_reduction_are_and_their_shared_weight_is_not():
    kernel, args = deuteron.kernel(weighted_sums), (empty(4096, 4096), empty(4096))
    assert streamed(kernel, *args) == {"x"}
    assert streamed(kernel, *args, evict_first=0) == set()


@pytest.mark.parametrize("rows", [256, 65536], ids=["fits the cache", "dwarfs it"])
def test_other_sizes_are_not(rows):
    assert streamed(deuteron.kernel(weighted_sums), empty(rows, 4096), empty(4096)) == set()


def test_rows_that_are_written_out_again_are_not():
    assert streamed(ops.rms_norm, empty(4096, 4096), empty(4096), 1e-6) == set()


def test_a_streamed_tile_has_one_address():
    """Where each vector scales the offset anew, ptxas may compute that from a stale register."""
    kernel = deuteron.kernel(weighted_sums, config=deuteron.Config(block_sizes=[1], threads=128))
    ptx = kernel.bind((empty(20000, 724), empty(724))).to_code("ptx", "sm_90a")
    scaled = re.findall(r"shl\.b64\s+%rd\d+, (%rd\d+), 2;", ptx)
    assert ptx.count("L2::cache_hint") == 2
    assert len(scaled) == len(set(scaled))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [724, 1000, 4096])
def test_values_on_cuda(columns, dtype):
    shape = 2**26 // (columns * dtype.itemsize), columns
    x, weight = (torch.randint(-8, 8, it, device="cuda").to(dtype) for it in (shape, shape[1:]))
    got = deuteron.kernel(weighted_sums)(x, weight)
    assert torch.equal(got, (x.float() * weight.float()).sum(1))


def test_rows_between_loaded_bounds_are():
    assert streamed(ops.jagged_sum, empty(2**19, 64), empty(1025, dtype=torch.int64)) == {"values"}


def test_what_counts_is_the_part_that_is_read():
    w, x = empty(8, 8192, 8192, dtype=torch.int8), empty(8192, dtype=torch.bfloat16)
    assert streamed(ops.gather_gemv, w, empty(2, dtype=torch.int64), x) == {"w"}


def test_gathered_rows_are_not():
    assert "weight" not in streamed(
        ops.embedding, empty(8, 8, dtype=torch.int64), empty(16384, 1024)
    )


@pytest.mark.parametrize(("length", "expected"), [(128, {"q", "k", "v"}), (1024, {"q"})])
def test_keys_are_if_one_tile_of_queries_reads_them(length, expected):
    q = empty(4, 48, length, 64, dtype=torch.bfloat16)
    assert streamed(ops.flash_attention, q, q, q, block_sizes=[128, 128]) == expected


def test_the_first_of_two_passes_is_not():
    @deuteron.kernel
    def spreads(x):
        out = x.new_empty([x.size(0)])
        for i in dl.tile(x.size(0), block_size=1):
            total = dl.zeros([i])
            for j in dl.tile(x.size(1), block_size=1024):
                total = total + x[i, j].sum(1)
            spread = dl.zeros([i])
            for j in dl.tile(x.size(1), block_size=1024):
                spread = spread + (x[i, j] - total[:, None]).abs().sum(1)
            out[i] = spread
        return out

    code = spreads.bind((empty(2048, 8192),)).to_code("cuda", "sm_90a", config={"prefetch": 0})
    assert re.findall(r"global_load\w*", code.split("__global__")[1]) == [
        "global_load",
        "global_load_once",
    ]


@pytest.mark.parametrize(("reach", "expected"), [(0, {"w"}), (64, set())])
def test_the_parts_of_a_split_sum_are_unless_they_overlap(reach, expected):
    @deuteron.kernel
    def in_parts(x, w):
        sums = x.new_empty([7, x.size(0), w.size(1)], dtype=torch.float32)
        for part, j in dl.tile([7 * 512, w.size(1)], block_size=[512, 128]):
            acc = dl.zeros([x.size(0), j])
            for k in dl.tile(part.begin, part.end + reach):
                acc = dl.dot(x[:, k], w[k, j], acc=acc)
            sums[part.id, :, j] = acc
        return sums

    x, w = empty(64, 4096, dtype=torch.bfloat16), empty(4096, 8192, dtype=torch.bfloat16)
    assert streamed(in_parts, x, w) == expected


@deuteron.kernel
def shares(x):
    out = torch.empty_like(x)
    for i in dl.grid(x.size(0)):
        total = dl.zeros([])
        for j in dl.tile(x.size(1), block_size=2048):
            total = total + x[i, j].float().sum(0)
        for j in dl.tile(x.size(1), block_size=2048):
            out[i, j] = x[i, j].float() - total
    return out


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (4096, ["global_load", "global_load_once", "global_store_once"]),
        (64, ["global_load", "global_load", "global_store"]),
    ],
    ids=["large", "fits the cache"],
)
def test_a_last_pass_and_its_stores_are(rows, expected):
    code = shares.bind((empty(rows, 8192),)).to_code("cuda", "sm_90a", config={"prefetch": 0})
    assert re.findall(r"global_(?:load|store)\w*", code.split("__global__")[1]) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_values_of_a_last_pass_on_cuda(prefetch, dtype):
    x = torch.randint(-8, 8, [4096, 5000], device="cuda").to(dtype)
    kernel = deuteron.kernel(shares.fn, config=deuteron.Config(prefetch=prefetch))
    assert "global_store_once" in kernel.bind((x,)).to_code("cuda", "sm_90a").split("__global__")[1]
    assert torch.equal(kernel(x), (x.float() - x.float().sum(1, keepdim=True)).to(dtype))


def test_weights_for_one_row_pass_through_a_shallow_ring():
    a, w = empty(1, 16384, dtype=torch.bfloat16), empty(13312, 4096, dtype=torch.int8)
    assert streamed(ops.mixed_gemm, a, w) == {"w"}
    assert "RingCursor<3> a_" in ops.mixed_gemm.bind((a, w)).to_code("cuda", "sm_90a")
