"""How the sums of a backward reach memory: by stores, partial sums or atomics."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import deuteron
import deuteron.language as dl
from deuteron import ops
from deuteron.bench.accuracy import Gate

BF16 = torch.bfloat16
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
like_a_gpu = pytest.mark.cuda_only


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(kernel, *args, wrt=None):
    """The IR of each launch of the backward on an H100."""
    text = kernel.bind(args).to_code("ir", "sm_90a", backward=True, wrt=wrt)
    return re.split(r"(?m)^(?=kernel )", text)[1:]


def check(kernel, reference, *args):
    """With respect to each tensor of floats."""
    is_wanted = [torch.is_tensor(x) and x.is_floating_point() for x in args]
    exact = [x.double().requires_grad_() if w else x for x, w in zip(args, is_wanted, strict=True)]
    out = reference(*exact)
    incoming = torch.randn_like(out).to(args[0].dtype)
    leaves = [x for x, w in zip(exact, is_wanted, strict=True) if w]
    gate = Gate(
        list(torch.autograd.grad(out, leaves, incoming.double())), args[0].dtype, None, True
    )
    gate.poison_allocator()
    found = [x for x in kernel.vjp(args, incoming) if x is not None]
    assert gate.objection(found) is None
    return found


def dynamic(kernel):
    return deuteron.kernel(kernel.fn, static_shapes=False, dot_precision="ieee")


@pytest.mark.parametrize("b", [meta(2048, 2048), meta(2048, 2048).T], ids=["rows", "columns"])
def test_a_product_gives_two_products_that_store_by_tma(b):
    assert [it.count("= dot ") for it in launches(ops.gemm, b, b.clone())] == [1, 1]
    code = ops.gemm.bind((b, b.clone())).to_code("cuda", "sm_90a", backward=True)
    assert len(re.findall(r"tma_store<2>\(d_", code)) == 2


@like_a_gpu
def test_a_long_sum_of_products_is_made_in_parts(randn):
    a, b = randn(5300, 24, dtype=BF16), randn(16, 24, dtype=BF16).T
    assert any("gemm_total" in it for it in launches(ops.gemm, a, b))
    check(ops.gemm, torch.matmul, a, b)


def test_a_few_parts_are_added_without_a_reduction():
    (total,) = (
        it for it in launches(ops.gemm, meta(16384, 1536), meta(1536, 512)) if "_total" in it
    )
    assert total.count("= load ") == 5 and "reduce" not in total


def test_products_without_a_common_tile_get_a_loop_each():
    args = meta(512, 512), meta(1024, 512), meta(1024, 512), meta(512, 1024)
    (of_rows,) = (it for it in launches(ops.swiglu_mlp, *args, wrt=[0]) if "store d_rows" in it)
    assert of_rows.count("= for ") == 2


def test_weights_are_summed_in_the_same_pass_over_the_rows():
    main, total = launches(ops.layer_norm, meta(4096, 1024), meta(1024), meta(1024))
    assert main.count("load x[") == main.count("load d_out[") == 1
    assert "atomic" not in main + total and "load x[" not in total


@like_a_gpu
@pytest.mark.parametrize("kernel", [ops.layer_norm, dynamic(ops.layer_norm)], ids=["", "dynamic"])
def test_chunks_of_rows_with_a_tail(kernel, randn):
    def reference(x, w, b):
        return F.layer_norm(x, w.shape, w, b)

    for rows in (1003, 21)[: 1 if kernel is ops.layer_norm else 2]:
        check(kernel, reference, randn(rows, 52), randn(52), randn(52))


def test_rows_too_long_to_carry_get_a_pass_for_their_weights():
    args = meta(64, 1 << 20), meta(1 << 20)
    assert "atomic" not in "".join(launches(ops.rms_norm, *args))
    assert "local" not in ops.rms_norm.bind(args).to_code("ptx", "sm_90a", backward=True)


def test_a_slice_of_any_length_whose_gradient_a_loop_carries(backend, randn):
    @deuteron.kernel(static_shapes=False)
    def kernel(x, y):
        out = x.new_empty([x.size(0), y.size(0)])
        for i in dl.grid(x.size(0)):
            row = x[i, :].exp()
            for j in range(y.size(0)):
                out[i, j] = torch.sin(row * y[j, :]).sum(0)
        return out

    for width in (5, 131, 7):
        check(
            kernel,
            lambda x, y: (x.exp()[:, None] * y).sin().sum(2),
            randn(3, width),
            randn(5, width),
        )


def segment_sums(values, offsets):
    return torch.stack([values[a:b].sum(0) for a, b in itertools.pairwise(offsets.tolist())])


@pytest.mark.parametrize("offsets", [[0, 3, 3, 20], [2, 3, 9, 17], [0, 15, 4, 20]], ids=str)
def test_jagged_rows_that_are_left_out_or_shared(offsets, backend, randn):
    check(ops.jagged_sum, segment_sums, randn(20, 6), torch.tensor(offsets, device=backend.device))


def masked_attention(q, k, v, kept):
    scores = (q @ k.mT / math.sqrt(q.size(-1))).masked_fill(~kept, -math.inf)
    return torch.where(kept.any(-1, keepdim=True), scores, 0).softmax(-1).mul(kept) @ v


def window(b, h, i, j):
    return (j <= i) & (i - j < 70)


def prefix(b, h, i, j):
    return (j <= i) | (j < 140)


def stripes(b, h, i, j):
    return (i // 128 + j // 128 + h) % 2 == 0


@interpreted
@pytest.mark.parametrize(("mask", "has_table"), [(window, False), (prefix, False), (stripes, True)])
def test_attention_skips_empty_tiles_with_the_keys_outermost(mask, has_table, backend, randn):
    table = ops.create_block_mask(mask, 1, 2, 300, 390, torch.device(backend.device))
    args = randn(1, 2, 300, 4), randn(1, 2, 390, 4), randn(1, 2, 390, 4)
    args += None, mask, table if has_table else None
    (main,) = (it for it in launches(ops.flex_attention, *args) if "= dot " in it)
    assert main.count("= dot ") == 5 and main.count("= atomic ") == 1
    assert not re.search(r"for \S+ = 0 to 300 ", main)
    h, i, j = torch.arange(2)[:, None, None], torch.arange(300)[:, None], torch.arange(390)
    check(ops.flex_attention, lambda *x: masked_attention(*x[:3], mask(0, h, i, j)), *args)


def peak_bytes(call, device):
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as recorded:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())


@pytest.mark.parametrize("backend", ["cpu", *["cuda"] * torch.cuda.is_available()], indirect=True)
def test_attention_takes_memory_linear_in_the_length(backend, randn):
    def needed(length):
        q = randn(1, 1, length, 64 if backend.device == "cuda" else 8, dtype=BF16)
        args = q, q.clone(), q.clone(), True
        return peak_bytes(lambda: ops.flash_attention.vjp(args, q), backend.device) / q.nbytes

    short, long = needed(2048), needed(20480)
    print(f"{short:.2f} and {long:.2f} times the size of q")
    assert 4 <= long <= 1.01 * short <= 8


@deuteron.kernel
def pooled(x, places):
    out = x.new_empty([x.size(0), places.size(0)])
    for planes, i in dl.tile(out.shape, block_size=[3, None]):
        for plane in range(planes.begin, planes.end):
            out[plane, i] = x[plane, places[i]] * x[plane, places[i] // 2]
    return out


def test_a_scatter_into_many_planes_adds_vectors(backend, randn):
    x, places = randn(20, 9), torch.randint(9, [50]).to(backend.device)
    assert "atomic d_x_regrouped[" in "".join(launches(pooled, x, places))
    check(pooled, lambda x, places: x[:, places] * x[:, places // 2], x, places)


@deuteron.kernel
def scaled_by_score(x, w):
    out = torch.empty_like(x)
    for r in dl.tile(x.size(0)):
        score, total = dl.zeros([r]), dl.zeros([r])
        for k in dl.tile(x.size(1)):
            score = score + (x[r, k] * w[k][None, :]).sum(1)
        for k in dl.tile(x.size(1), block_size=16):
            if w[k.begin] > 0:
                total = total + (x[r, k] * score[:, None]).amax(1)
        out[r, :] = total[:, None]
    return out


def test_a_statistic_from_a_loop_that_adds_to_gradients(backend, randn):
    def expected(x, w):
        tops = (x * (x @ w)[:, None]).unflatten(1, [-1, 16]).amax(2)
        return (tops * (w[::16] > 0)).sum(1, keepdim=True).expand_as(x)

    check(scaled_by_score, expected, randn(300, 64), randn(64))


@deuteron.kernel
def gathered(x, places, centred: dl.constexpr):
    out = x.new_empty([x.size(0), places.size(0)])
    for planes, i in dl.tile(out.shape, block_size=[4, None]):
        picked = x[planes, places[i]]
        out[planes, i] = picked - picked.sum(0)[None, :] if centred else picked
    return out


@pytest.mark.parametrize("centred", [False, True])
def test_a_tile_of_planes_is_regrouped_unless_its_size_matters(centred, backend, randn):
    def expected(x, places, centred):
        picked = x[:, places].unflatten(0, [-1, 4])
        return (picked - centred * picked.sum(1, keepdim=True)).flatten(0, 1)

    args = randn(20, 9), torch.randint(9, [50]).to(backend.device), centred
    assert ("atomic d_x_regrouped[" in "".join(launches(gathered, *args))) != centred
    check(gathered, expected, *args)


@pytest.mark.parametrize("extreme", [1e30, math.inf, math.nan])
@interpreted
def test_exact_sums_keep_small_and_infinite_terms(extreme, randn):
    idx, incoming = torch.tensor([0, 1, 0, 2, 1, 2]), randn(6, 2) * 1e-20
    incoming[0, 0], incoming[3], incoming[5, 0] = extreme, extreme, -extreme
    torch.use_deterministic_algorithms(True)
    try:
        _, found = ops.embedding.vjp((idx, randn(4, 2)), incoming)
    finally:
        torch.use_deterministic_algorithms(False)
    expected = torch.zeros(4, 2).index_add(0, idx, incoming)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


@interpreted
def test_jagged_rows_with_padded_columns(backend, randn):
    @deuteron.kernel
    def kernel(x, offsets):
        out = x.new_empty([offsets.size(0) - 1])
        for b in dl.grid(out.size(0)):
            total = dl.zeros([])
            for r in dl.tile(offsets[b], offsets[b + 1]):
                for c in dl.tile(8, block_size=4):
                    total += dl.load(x, [r, c], extra_mask=(c.index < 5)[None, :]).sum()
            out[b] = total
        return out

    check(kernel, lambda *x: segment_sums(*x).sum(1), randn(20, 5), torch.tensor([0, 7, 9, 20]))


@interpreted
def test_products_in_nested_loops_under_one_branch(backend, randn):
    @deuteron.kernel(dot_precision="ieee")
    def kernel(x, w, u, flag):
        out = x.new_zeros([4, 5, 20, 16])
        for t in dl.tile(20):
            if flag[0] > 0:
                for i in dl.grid(4):
                    out[i, 4, t, :] = x[t, :] @ w[i, :, :]
                    for j in dl.grid(4):
                        out[i, j, t, :] = x[t, :] @ u[j, :, :]
        return out

    def expected(x, w, u, _):
        return torch.cat([(x @ u).expand(4, 4, 20, 16), (x @ w)[:, None]], 1)

    check(kernel, expected, randn(20, 16), randn(4, 16, 16), randn(4, 16, 16), torch.tensor([1]))


@interpreted
def test_a_transposed_load_whose_mask_changes_in_a_loop(backend, randn):
    @deuteron.kernel
    def kernel(x, w, kept):
        out = torch.empty_like(x)
        for i in dl.grid(5):
            out[i, :, :] = dl.load(w, [slice(None)] * 2, extra_mask=kept[i, :, :]).T * x[i, :, :]
        return out

    args = randn(5, 3, 4), randn(4, 3), randn(5, 4, 3) > 0
    check(kernel, lambda x, w, kept: (w * kept).mT * x, *args)
