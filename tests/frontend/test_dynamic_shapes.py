"""`static_shapes=False`: one compiled kernel for many sizes."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl
from deuteron import ops

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")


def dynamic(function, **settings):
    return deuteron.kernel(function, static_shapes=False, dot_precision="ieee", **settings)


def sizes(seed, count, most):
    """Sizes of 2 and more, half of them aligned."""
    rng = random.Random(seed)
    for _ in range(50):
        step = rng.choice([1, 8])
        yield [step * rng.randint(2, most // step) for _ in range(count)]


def meta(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def cuda_code(kernel, *arguments):
    """Without the prelude."""
    return kernel.bind(arguments).to_code("cuda", "sm_90a").rpartition('extern "C"')[2]


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (ops.softmax, lambda a, b, c: (meta(a, b),)),
        (ops.gemm, lambda a, b, c: (meta(a, b), meta(b, c), meta(c))),
        (ops.gemm, lambda a, b, c: (meta(b, a).T, meta(c, b).T)),
        (
            ops.flash_attention,
            lambda a, b, c: (
                meta(2 + c % 3, 2 + c % 5, a, 64),
                *[meta(2 + c % 3, 2 + c % 5, b, 64)] * 2,
            ),
        ),
    ],
    ids=["softmax", "gemm", "transposed gemm", "attention"],
)
def test_any_sizes_need_four_variants(operator, arguments):
    kernel = dynamic(operator.fn)
    for shape in [(64, 64, 64), *sizes(0, 3, 6000), (4096, 4096, 4096)]:
        kernel.bind(arguments(*shape)).to_code("ir")
    assert 2 <= kernel.variant_count <= 4


@pytest.mark.parametrize("transposed", itertools.product([False, True], repeat=2), ids=str)
def test_aligned_products_use_tma_whatever_came_before(transposed):
    def operands(m, k, n):
        shapes = zip([(m, k), (k, n)], transposed, strict=True)
        return [meta(*shape[::-1]).T if flips else meta(*shape) for shape, flips in shapes]

    gemm = dynamic(ops.gemm.fn)
    assert "tma_load" not in cuda_code(gemm, *operands(2001, 2003, 2005))
    code = cuda_code(gemm, *operands(2000, 2008, 2016))
    assert "tma_load" in code and "tma_store" in code


def test_the_first_call_of_a_class_does_not_decide_its_code():
    for function, small, large in [
        (ops.gemm.fn, (meta(8, 8), meta(8, 16)), (meta(1000, 800), meta(800, 640))),
        (ops.softmax.fn, (meta(3, 8),), (meta(5000, 2048),)),
    ]:
        assert cuda_code(dynamic(function), *small) == cuda_code(dynamic(function), *large)


def test_operators_over_many_sizes(backend, randn):
    softmax, gemm = dynamic(ops.softmax.fn), dynamic(ops.gemm.fn)
    attention = dynamic(ops.flash_attention.fn)
    for m, k, n in [(8, 8, 8), (5, 24, 40), (33, 7, 19), (2, 70, 3)]:
        a, b = randn(m, k), randn(k, n)
        assert_close(softmax(a), a.softmax(1))
        assert_close(gemm(a, b), (a.double() @ b.double()).float())
        q, key, value = randn(2, 3, m, 16), randn(2, 3, k, 16), randn(2, 3, k, 16)
        want = F.scaled_dot_product_attention(q.double(), key.double(), value.double())
        assert_close(attention(q, key, value), want.float())
    assert (softmax.variant_count, gemm.variant_count, attention.variant_count) == (2, 2, 1)


def normalise(x, weight):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        rows = x[t, :]
        centred = rows - rows.sum(1, keepdim=True) / rows.size(1)
        out[t, :] = centred * weight[:] + x.size(1)
    return out


@interpreted
def test_layouts_and_the_sizes_0_and_1(backend, randn):
    kernel = dynamic(normalise)
    for m, n in itertools.product([3, 0, 1, 4, 12], [4, 1, 0, 5, 2100]):
        for x in (
            randn(m, n),
            randn(n, m).T,
            randn(m, n + 4)[:, 1 : n + 1],
            randn(2 * m, 2 * n)[::2, ::2],
            randn(1, n).expand(m, n),
        ):
            weight = randn(n + 1)[1:] if m == 4 else randn(n)
            assert_close(kernel(x, weight), (x - x.mean(1, keepdim=True)) * weight + n)


@interpreted
def test_slices_that_were_equal_by_chance_are_guarded(backend, randn):
    @dynamic
    def totals(x, y):
        out = x.new_empty(x.size(0))
        for t in dl.tile(x.size(0)):
            out[t] = x[t, :].sum(1) - y[t, :].sum(1) + dl.full([t, 8], 1.0).sum(1)
        return out

    for n, k in [(4, 4), (4, 12), (12, 4), (8, 4), (4, 8), (12, 12)]:
        x, y = randn(3, n), randn(3, k)
        assert_close(totals(x, y), x.sum(1) - y.sum(1) + 8)


@interpreted
def test_sizes_are_pinned_where_a_constant_is_needed(backend, randn):
    @dynamic
    def gram(x):
        out = x.new_empty(x.size(0), x.size(0))
        for i, j in dl.tile(out.shape):
            out[i, j] = x[i, :] @ x[j, :].T
        return out

    @dynamic
    def late(x):
        out = x.new_empty(x.size(0))
        for t in dl.tile(x.size(0)):
            out[t] = x[t, :].sum(1)
        width = dl.specialize(x.size(1))
        dl.barrier()
        for t in dl.tile(x.size(0)):
            for column in dl.static_range(width):
                out[t] += x[t, column]
        return out

    for shape in [(4, 4), (8, 4), (12, 4), (4, 8), (8, 8)]:
        x = randn(*shape)
        assert_close(gram(x), x @ x.T)
        assert_close(late(x), 2 * x.sum(1))
    assert (gram.variant_count, late.variant_count) == (2, 2)


@interpreted
def test_an_assertion_unifies_sizes_and_is_still_checked(backend, randn):
    @dynamic
    def add(x, y):
        assert x.shape == y.shape, f"{x.size(1)} is not {y.size(1)}"
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t, :] = x[t, :] + y[t, :]
        return out

    for shape in [(4, 8), (7, 12)]:
        x, y = randn(*shape), randn(*shape)
        assert_close(add(x, y), x + y)
    assert add.variant_count == 1
    with pytest.raises(deuteron.Error, match="8 is not 12"):
        add(randn(4, 8), randn(4, 12))


@interpreted
def test_views_are_guarded_only_as_far_as_they_need(backend, randn):
    @dynamic
    def double(x):
        rows = x.reshape(-1, x.size(-1))
        out = torch.empty_like(rows)
        for i, j in dl.tile(rows.shape):
            out[i, j] = 2 * rows[i, j]
        return out.view(x.shape)

    for shape in [(4, 4, 4), (2, 3, 8), (9, 2, 12)]:
        x = randn(*shape)
        assert_close(double(x), 2 * x)
    assert double.variant_count == 1
    for x in (randn(3, 5, 8)[:, :2], randn(3, 2, 12)[..., :8], randn(5, 3, 4).transpose(0, 1)):
        assert_close(double(x), 2 * x)


@interpreted
def test_a_pinned_block_size_follows_the_config(backend):
    def halves(x):
        block = dl.register_block_size(x.size(0))
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0), block_size=block):
            total = x[t]
            for _ in dl.static_range(block // 2):
                total = total + 1
            out[t] = total
        return out

    for block in (4, 16):
        kernel = dynamic(halves, config=deuteron.Config(block_sizes=[block]))
        assert kernel(torch.zeros(20)).tolist() == [block // 2] * 20


def test_the_index_width_follows_the_largest_offset():
    kernel = dynamic(ops.gemm.fn)

    def is_wide(*arguments):
        return "i64" in kernel.bind(arguments).to_code("ir")

    assert not is_wide(meta(4096, 4096), meta(4096, 4096))
    assert is_wide(meta(2**16, 4096), meta(4096, 2**16))  # The result alone is large.
    assert is_wide(meta(4096, 2**20)[:, :4096], meta(4096, 4096))
    assert not is_wide(meta(2048, 4096), meta(4096, 4096))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_results_follow_the_order_of_each_calls_strides(backend):
    @deuteron.kernel(static_shapes=False)
    def double(x):
        out = torch.empty_like(x)
        for i, j, k in dl.tile(x.shape):
            out[i, j, k] = x[i, j, k] * 2
        return out

    for x in (torch.ones(3, 4, 8).transpose(0, 1), torch.ones(3, 4, 8), torch.ones(5, 2, 4)):
        assert double(x).stride() == x.stride()
    assert double.variant_count == 2
