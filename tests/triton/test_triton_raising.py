"""Pointer arithmetic becomes vector accesses, TMA and `wgmma`, or else stays a correct gather."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import deuteron
from deuteron.bench.triton_kernels import pointer_attention, pointer_gemm


def cuda_of(kernel, grid, *args, **kwargs):
    bound = deuteron.from_triton(kernel).bind(grid, *args, **kwargs)
    return bound.to_code("cuda", "sm_90a").split("__global__")[1]


@pytest.fixture
def launches(monkeypatch):
    """Routes launches through `from_triton`, and lists the CUDA of each."""
    codes = []

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            codes.append(cuda_of(kernel, grid, *args, **kwargs))
            deuteron.from_triton(kernel)[grid](*args, **kwargs)

        return launch

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)
    return codes


def uses_only_tma(code):
    return (
        "wgmma" in code
        and "tma_load" in code
        and not any(plain in code for plain in ("global_load", "global_get", "copy_async"))
    )


@triton.jit
def add_rows(x, y, out, n, stride):
    rows = 4 * tl.program_id(0) + tl.arange(0, 4)[:, None]
    for start in range(0, n, 256):
        columns = start + tl.arange(0, 256)[None, :]
        place = rows * stride + columns
        tl.store(
            out + place,
            tl.load(x + place, columns < n) + tl.load(y + columns, columns < n),
            columns < n,
        )


@pytest.mark.parametrize(
    ("n", "stride", "is_wide"), [(272, 288, True), (271, 288, False), (272, 273, False)]
)
def test_masked_rows_move_in_vectors(randn, n, stride, is_wide):
    x, y, out = randn(8, stride), randn(n), randn(8, stride)
    expected = torch.cat([x[:, :n] + y, out[:, n:]], 1)
    deuteron.from_triton(add_rows)[(2,)](x, y, out, n, stride)
    assert_close(out, expected)
    assert ("global_store<4>" in cuda_of(add_rows, (2,), x, y, out, n, stride)) == is_wide


@pytest.mark.parametrize("shape", [(128, 128, 128), (200, 72, 136), (70, 200, 40)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_pointer_gemm_uses_tma(randn, launches, shape, transposed):
    m, n, k = shape
    a = randn(m, k, dtype=torch.float16)
    b = randn(n, k, dtype=torch.float16).T if transposed else randn(k, n, dtype=torch.float16)
    out = pointer_gemm.run(a, b, rows=64, columns=64, stages=3, warps=4)
    assert_close(out, (a.float() @ b.float()).half(), atol=1e-2, rtol=2e-3)
    assert uses_only_tma(launches[0]) and "tma_store" in launches[0]


def test_an_unaligned_gemm_stays_a_gather(randn, launches):
    a, b = randn(37, 45, dtype=torch.float16), randn(45, 51, dtype=torch.float16)
    out = pointer_gemm.run(a, b, rows=64, columns=64, stages=3, warps=4)
    assert_close(out, (a.float() @ b.float()).half(), atol=1e-2, rtol=2e-3)
    assert "wgmma" in launches[0] and "tma_load" not in launches[0]


@pytest.mark.parametrize(("length", "causal"), [(128, False), (200, True)])
def test_a_pointer_attention_uses_tma(randn, launches, length, causal):
    q, k, v = (randn(1, 2, length, 64, dtype=torch.float16) for _ in range(3))
    out = pointer_attention.run(q, k, v, causal, rows=64, keys=64, stages=2, warps=4)
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_close(
        out, attend(q.float(), k.float(), v.float(), is_causal=causal).half(), atol=2e-3, rtol=2e-3
    )
    assert uses_only_tma(launches[0])


@triton.jit
def product(a, b, out, m, shift, STYLE: tl.constexpr):
    first = 64 * tl.program_id(0)
    rows, inner = first + tl.arange(0, 64), tl.arange(0, 64)
    right = tl.load(b + inner[:, None] * 64 + inner[None, :])
    if STYLE == "descriptor":
        left = tl.make_tensor_descriptor(a, [m, 64], [64, 1], [64, 64]).load([first + shift, 0])
    elif STYLE == "block pointer":
        block = tl.make_block_ptr(a, [m, 64], [64, 1], [first, 0], [64, 64], [1, 0])
        left = tl.load(block.advance([shift, 0]), boundary_check=[0], padding_option="zero")
    elif STYLE == "wrapped":
        left = tl.load(a + ((rows + shift) % m)[:, None] * 64 + inner[None, :])
    else:
        source = (rows + shift)[:, None]
        left = tl.load(a + source * 64 + inner[None, :], (source >= 0) & (source < m), 0.0)
    tl.store(out + rows[:, None] * 64 + inner[None, :], tl.dot(left, right), rows[:, None] < m)


@pytest.mark.parametrize("style", ["descriptor", "block pointer", "masked", "wrapped"])
@pytest.mark.parametrize(("m", "shift"), [(100, 3), (100, -3), (128, 64)])
def test_shifted_rows(randn, style, m, shift):
    if style == "block pointer" and "have been removed" in tl.make_block_ptr.__doc__:
        style = "masked"
    a, b, out = randn(m, 64, dtype=torch.float16), randn(64, 64, dtype=torch.float16), randn(m, 64)
    if style == "wrapped":
        shift %= m
    rows = torch.arange(m, device=a.device) + shift
    left = a[rows % m] * (((rows >= 0) & (rows < m)) | (style == "wrapped"))[:, None]
    args = (a, b, out, m, shift, style)
    deuteron.from_triton(product)[(2,)](*args)
    assert_close(out, left.float() @ b.float(), atol=1e-3, rtol=1e-3)
    # Rows that wrap within a tile, and are stored, are no matrix.
    assert uses_only_tma(cuda_of(product, (2,), *args)) == (style != "wrapped" or m == 128)


@triton.jit
def later_rows(a, b, out, first, ADDS: tl.constexpr):
    rows, inner = 64 * tl.program_id(0) + tl.arange(0, 64)[:, None], tl.arange(0, 64)
    left = tl.load(a + rows * 64 + inner[None, :])
    result = tl.dot(left, tl.load(b + inner[:, None] * 64 + inner[None, :]))
    if ADDS:
        tl.atomic_add(out + rows * 64 + inner[None, :], result, rows >= first, sem="relaxed")
    else:
        tl.store(out + rows * 64 + inner[None, :], result, rows >= first)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("first", [0, 8])
def test_a_store_without_its_first_rows(randn, first, adds):
    a, b = (randn(rows, 64).round().half() for rows in (128, 64))
    out = a.new_zeros(128, 64, dtype=torch.float32 if adds else torch.float16)
    deuteron.from_triton(later_rows)[(2,)](a, b, out, first, adds)
    assert_close(out[first:], (a @ b)[first:].to(out))
    assert not out[:first].any()
    assert "tma_store_commit" in cuda_of(later_rows, (2,), a, b, out, first, adds)


@triton.jit
def store_halves(a, out, stride):
    i, half = tl.arange(0, 32), tl.arange(0, 16)
    tile = tl.load(a + i[:, None] * 32 + i[None, :])
    left, right = tl.dot(tile, tile).reshape(32, 2, 16).permute(0, 2, 1).split()
    tl.store(out + i[:, None] * stride + half[None, :], left)
    tl.debug_barrier()
    tl.store(out + i[:, None] * stride + half[None, :] + 16, right)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_halves_that_overlap_are_stored_in_order(randn):
    a, out = randn(32, 32).round(), randn(33, 16)
    deuteron.from_triton(store_halves)[(1,)](a, out, 16)
    assert_close(out, torch.cat([(a @ a)[:1, :16], (a @ a)[:, 16:]]))


def test_without_static_shapes_one_compilation_serves_all(randn):
    launch = deuteron.from_triton(product, static_shapes=False)
    b = randn(64, 64, dtype=torch.float16)
    codes = set()
    for m in (70, 101):
        a, out = randn(m, 64, dtype=torch.float16), randn(m, 64)
        launch[(2,)](a, b, out, m, 0, "masked")
        assert_close(out, a.float() @ b.float(), atol=1e-3, rtol=1e-3)
        codes.add(launch.bind((2,), a, b, out, m, 0, "masked").to_code("cuda", "sm_90a"))
    assert len(codes) == 1


@triton.jit
def fp8_product(a, b, out, BOUND: tl.constexpr):
    i = tl.arange(0, 128)
    acc = tl.zeros([128, 128], tl.float32)
    for k in range(0, 512, 128):
        at = i[:, None] * 512 + k + i[None, :]
        acc = tl.dot(tl.load(a + at), tl.load(b + at).T, acc, max_num_imprecise_acc=BOUND)
    tl.store(out + i[:, None] * 128 + i[None, :], acc)


@pytest.mark.parametrize(("bound", "stays_in_tensor_cores"), [(None, True), (128, False)])
def test_fp8_sums_are_as_exact_as_triton_makes_them(bound, stays_in_tensor_cores):
    a = torch.empty(128, 512, dtype=torch.float8_e4m3fn)
    code = cuda_of(fp8_product, (1,), a, a, torch.empty(128, 128), bound)
    assert ("wgmma_wait<1>" in code) == stays_in_tensor_cores
