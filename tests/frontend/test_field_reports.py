"""Faults that users of other tile-kernel languages have met, as Deuteron tests.

Plain PyTorch gives the right answer in every case.
"""

import os

import pytest
import torch

import deuteron
import deuteron.language as dl

GAIN = 2.0
SHIFT = None


def randn(backend, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [3, 17, 130])
def test_variance_ignores_padding(backend, width):
    """Partial tiles: padding must not enter a mean or a variance."""

    @deuteron.kernel
    def moments(x):
        rows = x.size(0)
        mean = torch.empty([rows], dtype=x.dtype, device=x.device)
        var = torch.empty([rows], dtype=x.dtype, device=x.device)
        for r in dl.tile(rows):
            v = x[r, :]
            mu = v.mean(dim=1)
            centred = v - mu[:, None]
            mean[r] = mu
            var[r] = (centred * centred).mean(dim=1)
        return mean, var

    x = randn(backend, 13, width) + 10.0
    mean, var = moments(x)
    torch.testing.assert_close(mean, x.mean(dim=1), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(var, x.var(dim=1, correction=0), rtol=1e-4, atol=1e-4)


def test_one_kernel_many_layouts(backend):
    """Memory layout: pitched, transposed, stepped and broadcast views of one shape."""

    @deuteron.kernel(static_shapes=False)
    def double(x):
        m, n = x.size()
        out = torch.empty([m, n], dtype=x.dtype, device=x.device)
        for i, j in dl.tile([m, n]):
            out[i, j] = x[i, j] * 2.0
        return out

    pool = randn(backend, 70, 70)
    for view in (
        pool[:19, :33].contiguous(),
        pool[:19, :33],
        pool[:33, :19].t(),
        pool[:57:3, :66:2],
        pool[:1, :33].expand(19, 33),
        pool[:19, :1].expand(19, 33),
    ):
        assert_same(double(view), view * 2.0)


def test_empty_dimensions(backend):
    """Size-0 and size-1 dimensions: no rows, no columns, then an ordinary call."""

    @deuteron.kernel(static_shapes=False)
    def total_plus_one(x):
        out = torch.full([x.size(0)], -5.0, dtype=x.dtype, device=x.device)
        for r in dl.tile(x.size(0)):
            out[r] = x[r, :].sum(dim=1) + 1.0
        return out

    for shape in [(0, 6), (7, 0), (7, 6)]:
        x = randn(backend, *shape)
        torch.testing.assert_close(total_plus_one(x), x.sum(dim=1) + 1.0)


def test_rebound_globals_are_seen(backend, monkeypatch):
    """Stale cache: a kernel reads the present value of a global, not the first one."""

    @deuteron.kernel
    def affine(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * GAIN + SHIFT[t]
        return out

    x = randn(backend, 45)
    for seed, gain in enumerate([2.0, -0.5, 2.0], start=1):
        shift = randn(backend, 45, seed=seed)
        monkeypatch.setitem(globals(), "GAIN", gain)
        monkeypatch.setitem(globals(), "SHIFT", shift)
        torch.testing.assert_close(affine(x), x * gain + shift)


def test_arguments_may_share_memory(backend):
    """In-place and aliasing: a write through one argument shows through another."""

    @deuteron.kernel
    def write_then_read(src, dst):
        out = torch.empty_like(src)
        for t in dl.tile(src.size(0)):
            dst[t] = src[t] + 100.0
            out[t] = src[t] * 2.0
        return out

    start = randn(backend, 77)

    src, dst = start.clone(), torch.zeros_like(start)
    assert_same(write_then_read(src, dst), start * 2.0)
    assert_same(dst, start + 100.0)

    both = start.clone()
    assert_same(write_then_read(both, both.view(77)), (start + 100.0) * 2.0)
    assert_same(both, start + 100.0)


def test_first_call_updates_once(backend):
    """In-place and aliasing: tuning runs must leave no trace in the caller's tensors."""

    @deuteron.kernel
    def accumulate(total, x):
        for i, j in dl.tile(x.size()):
            total[i, j] = total[i, j] + x[i, j]

    start, x = randn(backend, 21, 50), randn(backend, 21, 50, seed=1)
    total = start.clone()
    accumulate(total, x)
    assert_same(total, start + x)
    accumulate(total, x)
    assert_same(total, start + x + x)


def test_small_view_with_offsets_past_int32(backend):
    """Index overflow: few elements, but row * stride passes 2**31."""

    @deuteron.kernel
    def copy(x):
        m, n = x.size()
        out = torch.empty([m, n], dtype=x.dtype, device=x.device)
        for i, j in dl.tile([m, n]):
            out[i, j] = x[i, j]
        return out

    rows, cols, pitch = 10, 24, 2**31 // 9 + 1001
    pool = torch.empty((rows - 1) * pitch + cols, dtype=torch.int8, device=backend.device)
    view = pool.as_strided((rows, cols), (pitch, 1))
    want = (torch.arange(rows * cols) % 113 + 1).to(backend.device, torch.int8).view(rows, cols)
    view.copy_(want)
    assert_same(copy(view), want)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32], ids=str)
def test_floor_division_and_modulo(backend, dtype):
    """Negative operands: // rounds down and % takes the sign of the divisor."""

    @deuteron.kernel
    def div_mod(a, b):
        quotient = torch.empty_like(a)
        rest = torch.empty_like(a)
        for t in dl.tile(a.size(0)):
            quotient[t] = a[t] // b[t]
            rest[t] = a[t] % b[t]
        return quotient, rest

    a = torch.arange(-11, 12).repeat(4).to(backend.device, dtype)
    b = torch.tensor([4, -4, 7, -1]).repeat_interleave(23).to(backend.device, dtype)
    quotient, rest = div_mod(a, b)
    assert_same(quotient, a // b)
    assert_same(rest, a % b)


def test_negative_subscripts(backend):
    """Negative operands: a negative subscript counts from the end of its dimension."""

    @deuteron.kernel(static_shapes=False)
    def last_step(x):
        out = torch.zeros([x.size(0), 3], dtype=x.dtype, device=x.device)
        for r in dl.tile(x.size(0)):
            out[r, -1] = x[r, -1] - x[r, -2]
        return out

    for width in (5, 12):
        x = randn(backend, 9, width)
        want = torch.zeros(9, 3, device=backend.device)
        want[:, -1] = x[:, -1] - x[:, -2]
        assert_same(last_step(x), want)


def test_bool_sum_and_bool_store(backend):
    """Dtypes and bool: a count of flags must not wrap, and 256 stored as bool is True."""

    @deuteron.kernel
    def count(flags):
        rows = flags.size(0)
        total = torch.empty([rows], dtype=torch.int64, device=flags.device)
        some = torch.empty([rows], dtype=torch.bool, device=flags.device)
        for r in dl.tile(rows):
            n = flags[r, :].sum(dim=1)
            total[r] = n
            some[r] = n
        return total, some

    counts = torch.tensor([0, 1, 2, 128, 256, 512, 600], device=backend.device)
    flags = torch.arange(600, device=backend.device)[None, :] < counts[:, None]
    total, some = count(flags)
    assert_same(total, flags.sum(dim=1))
    assert_same(some, flags.any(dim=1))


def test_max_and_min_keep_nan(backend):
    """NaN and infinity: amax and amin return NaN if a row holds one, and keep infinities."""

    @deuteron.kernel
    def extremes(x):
        top = torch.empty([x.size(0)], dtype=x.dtype, device=x.device)
        bottom = torch.empty([x.size(0)], dtype=x.dtype, device=x.device)
        for r in dl.tile(x.size(0)):
            top[r] = x[r, :].amax(dim=1)
            bottom[r] = x[r, :].amin(dim=1)
        return top, bottom

    x = randn(backend, 6, 37)
    x[0, 0] = x[1, 20] = x[2, 36] = float("nan")
    x[1, 3] = float("inf")
    x[3, :] = float("-inf")
    x[4, :] = float("inf")
    top, bottom = extremes(x)
    assert_same(top, x.amax(dim=1))
    assert_same(bottom, x.amin(dim=1))


def test_atomic_add_with_repeated_targets(backend):
    """Atomics: lanes that name the same cell all count, and padding lanes add nothing."""

    @deuteron.kernel
    def histogram(keys, weights, bins):
        for t in dl.tile(keys.size(0)):
            dl.atomic_add(bins, [keys[t]], weights[t] + 1.0)

    position = torch.arange(203, device=backend.device)
    keys = position // 3 % 5
    weights = (position % 4).float()
    bins = torch.zeros(7, device=backend.device)
    histogram(keys, weights, bins)
    assert_same(bins, torch.zeros_like(bins).index_add_(0, keys, weights + 1.0))


def test_empty_and_backward_ranges(backend):
    """Loops: a data-dependent range whose end is not above its start runs zero times."""

    @deuteron.kernel
    def span_sums(x, starts, ends):
        spans, width = starts.size(0), x.size(1)
        out = torch.empty([spans, width], dtype=x.dtype, device=x.device)
        for s in dl.grid(spans):
            for c in dl.tile(width):
                acc = dl.full([c], 7.0, dtype=torch.float32)
                for k in dl.tile(starts[s], ends[s]):
                    acc = acc + x[k, c].sum(dim=0)
                out[s, c] = acc
        return out

    x = randn(backend, 50, 6).mul(8).round()
    spans = [(0, 50), (9, 9), (30, 28), (3, 4), (49, 2), (11, 46)]
    starts = torch.tensor([s for s, _ in spans], device=backend.device)
    ends = torch.tensor([e for _, e in spans], device=backend.device)
    want = torch.stack([7.0 + x[s:e].sum(dim=0) for s, e in spans])
    assert_same(span_sums(x, starts, ends), want)


def test_tile_without_list_is_explained(backend):
    """Error messages: tile(m, n) written for tile([m, n]) is refused at the user's line."""
    with pytest.raises(deuteron.Error) as caught:

        @deuteron.kernel
        def negate(x):
            m, n = x.size()
            out = torch.empty_like(x)
            for i, j in dl.tile(m, n):
                out[i, j] = -x[i, j]
            return out

        negate(randn(backend, 8, 40))

    assert os.path.basename(__file__) in str(caught.value)
    assert "dl.tile(m, n)" in str(caught.value)
