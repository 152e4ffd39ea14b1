"""What the cost model and the emitter give for large shapes, which need no GPU to inspect."""

import re

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import ops
from deuteron.bench.catalog import Selection

LARGE = Selection("cpu", "suite", first_input=-1).cases()
# roi_align gathers single pixels, and decoding loads by TMA.
STREAMING = [
    case
    for case in LARGE
    if case.operator.memory_bound and case.operator.name not in ("roi_align", "decoding_attention")
]


def attention(d):
    q = torch.empty(4, 48, 4096, d, dtype=torch.bfloat16, device="meta")
    return ops.flash_attention.bind((q, q, q, True))


def body(bound):
    return bound.to_code("cuda", "sm_90a").split("__global__")[1]


@pytest.mark.parametrize(("d", "threads"), [(64, 512), (128, 384)])
def test_consumers_follow_the_shape(d, threads):
    code = body(attention(d))
    assert f"__launch_bounds__({threads}, 1)" in code
    assert "wgmma_shared<Operands::bf16, 128, 0, 0>" in code


def test_each_thread_of_a_gather_works_out_indices_of_its_own():
    (case,) = (case for case in LARGE if case.operator.name == "roi_align")
    code = body(case.kernel.bind(case.inputs("meta")))
    assert set(re.findall(r"f32 position_\d+\[(\d+)\];", code)) == {"1"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("softmax 4096x256", "__launch_bounds__(128, "),
        ("rope 32x8x2048x256", "__launch_bounds__(512, "),
        ("fp8_fused_quant_gemm_rowwise rms_norm 16384x8192x13312", "__launch_bounds__(512, "),
        ("ragged_attention ragged 128x4x128x128x20x256", "wgmma_shared<Operands::bf16, 64, "),
    ],
)
def test_the_cost_model_picks_what_was_measured_to_win(name, text):
    (case,) = (case for case in Selection("cpu", "suite").cases() if str(case) == name)
    assert text in body(case.kernel.bind(case.inputs("meta")))


def test_full_tiles_skip_the_causal_mask():
    assert re.search(r"else \{[^}]*\? \w+\[i\] : f32\(-infinity\(\)\)", body(attention(128)))


def test_code_is_repeatable_and_keeps_the_users_words():
    code = body(attention(128))
    ops.flash_attention.reset()
    assert body(attention(128)) == code
    assert "out[b.begin, h.begin, i, :] = _attend(query, k, v" in code
    assert "f32 weights_0[" in code


@pytest.mark.parametrize("case", STREAMING, ids=str)
def test_large_rows_move_16_bytes_at_a_time_and_stay_in_registers(case):
    ptx = case.kernel.bind(case.inputs("meta")).to_code("ptx", "sm_90a")
    assert re.search(r"ld\.global\S*\.(v4\.\w32|v2\.\w64)|cp\.async\.c\w\.\S+ .*, 16,", ptx)
    assert ".local" not in ptx


def test_a_long_chain_needs_no_deep_stack():
    @deuteron.kernel
    def iterate(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            value = x[t]
            for i in dl.static_range(2000):
                value = torch.sigmoid(value * 1.5 + i)
            out[t] = value
        return out

    assert "1999.0f" in iterate.bind((torch.zeros(99),)).to_code("cuda", target="sm_90a")


def test_tiles_stay_out_of_local_memory_whatever_the_hints():
    @deuteron.kernel(config=deuteron.Config(threads=32, tiled_slices=0))
    def sort_rows(x):
        out = torch.empty_like(x)
        for r in dl.tile(x.size(0)):
            out[r, :] = x[r, :].sort(1).values
        return out

    code = sort_rows.bind((torch.zeros(2, 16384),)).to_code("cuda", target="sm_90a")
    assert "__launch_bounds__(32," not in code


@pytest.mark.parametrize(("rows", "resident"), [(4096, 4), (65536, 2)])
def test_registers_are_capped_if_that_gives_one_wave(rows, resident):
    x, vector = torch.empty(rows, 1024, device="meta"), torch.empty(1024, device="meta")
    bound = ops.layer_norm.bind((x, vector, vector, 1e-5))
    config = {"block_sizes": [8], "threads": 256}
    assert f"__launch_bounds__(256, {resident})" in bound.to_code("cuda", "sm_90a", config=config)


@pytest.mark.parametrize(("count", "allowed"), [(2, [4, 6]), (128, range(256))])
def test_tensor_maps_fit_in_the_parameters(count, allowed):
    @deuteron.kernel
    def products(a, b):
        out = a.new_empty([a.size(0), 64, 64])
        for i in dl.tile(64, block_size=64):
            for g in dl.static_range(a.size(0)):
                acc = dl.zeros([i, 64])
                for k in dl.tile(a.size(2), block_size=64):
                    acc = dl.dot(a[g, i, k], b[g, k, :], acc=acc)
                out[g, i, :] = acc
        return out

    a = torch.empty(count, 64, 128, dtype=torch.float16, device="meta")
    code = products.bind((a, a.mT)).to_code("cuda", "sm_90a").split("__global__")[1]
    assert code.count("__grid_constant__") in allowed
