"""Kernels of realistic shape that combine loops, containers and called functions."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as hl
from deuteron.autotuner import PowerOfTwoFragment


def test_split_k_with_a_tunable_and_an_epilogue(backend, randn):
    @deuteron.kernel(dot_precision="ieee")
    def product(x, y, epilogue=lambda acc, tile: acc):
        (m, k), (_, n) = x.size(), y.size()
        out = torch.zeros([m, n], dtype=torch.promote_types(x.dtype, y.dtype), device=x.device)
        splits = hl.register_tunable("splits", PowerOfTwoFragment(1, 64, 4))
        span = deuteron.next_power_of_2(deuteron.cdiv(k, splits))
        for i, j, outer in hl.tile([m, n, k], block_size=[None, None, span]):
            acc = hl.zeros([i, j], dtype=torch.float32)
            for inner in hl.tile(outer.begin, outer.end):
                acc = torch.addmm(acc, x[i, inner], y[inner, j])
            if outer.begin == 0:
                acc = epilogue(acc, (i, j))
            hl.atomic_add(out, [i, j], acc)
        return out

    x, y, bias = randn(9, 100), randn(100, 20), randn(20)
    out = product(x, y, lambda acc, tile: acc + bias[tile[1]])
    assert_close(out, x @ y + bias, atol=1e-4, rtol=1e-4)


def test_jagged_softmax_over_features(backend, randn):
    @deuteron.kernel
    def normalise(data, offsets):
        width = data.size(1)
        flat, out = data.view(-1), torch.zeros(data.numel(), device=data.device)
        for b in hl.tile(offsets.size(0) - 1):
            starts = offsets[b]
            lengths = offsets[b.index + 1] - starts
            for m in hl.tile(width):
                top, total = hl.full([b, m], float("-inf")), hl.zeros([b, m])
                for k in hl.jagged_tile(lengths):
                    rows = starts[:, None] + k.index[None, :]
                    v = hl.load(flat, [rows[:, :, None] * width + m.index[None, None, :]])
                    new_top = torch.maximum(top, v.amax(dim=1))
                    total = total * torch.exp(top - new_top)
                    total += torch.exp(v - new_top[:, None, :]).sum(dim=1)
                    top = new_top
                for k in hl.jagged_tile(lengths):
                    rows = starts[:, None] + k.index[None, :]
                    at = rows[:, :, None] * width + m.index[None, None, :]
                    hl.store(out, [at], torch.exp(flat[at] - top[:, None, :]) / total[:, None, :])
        return out.reshape(-1, width)

    lengths = [2, 11, 1, 5]
    data = randn(sum(lengths), 6)
    offsets = torch.tensor([0, *lengths], device=backend.device).cumsum(0)
    wanted = torch.cat([part.softmax(0) for part in data.split(lengths)])
    assert_close(normalise(data, offsets), wanted)


@pytest.mark.parametrize("static_shapes", [True, False])
def test_persistent_workers_over_groups(backend, randn, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes, dot_precision="ieee")
    def grouped(a, b, offsets):
        workers = 3
        rows, columns = hl.register_block_size(16, 32), hl.register_block_size(16, 32)
        n = b.size(1)
        out = a.new_zeros([a.size(0), n])
        for worker in hl.grid(workers):
            for g in hl.grid(offsets.size(0) - 1):
                first, last = offsets[g], offsets[g + 1]
                if last - first > 0:
                    down = (last - first + rows - 1) // rows
                    count = down * ((n + columns - 1) // columns)
                    number = torch.full([], worker, dtype=torch.int64, device=a.device)
                    while number < count:
                        r = first + number % down * rows + hl.arange(rows)
                        c = number // down * columns + hl.arange(columns)
                        acc = hl.zeros([rows, columns])
                        for k in hl.tile(a.size(1)):
                            left = hl.load(a, [r, k], extra_mask=(r < last)[:, None])
                            right = hl.load(b, [k, c], extra_mask=(c < n)[None, :])
                            acc = torch.addmm(acc, left, right)
                        inside = (r < last)[:, None] & (c < n)[None, :]
                        hl.store(out, [r, c], acc + g, extra_mask=inside)
                        number = number + workers
        return out

    a, b = randn(50, 24), randn(24, 40)
    offsets = torch.tensor([0, 37, 37, 50], device=backend.device)
    groups = 2 * (torch.arange(50, device=backend.device) >= 37)
    assert_close(grouped(a, b, offsets), a @ b + groups[:, None], atol=1e-4, rtol=1e-4)


def butterfly(v):
    rows, width = v.shape
    half = 1
    while half < width:
        pairs = v.reshape(rows, width // (2 * half), 2, half).permute(0, 1, 3, 2)
        low, high = hl.split(pairs)
        v = hl.join(low + high, low - high).permute(0, 1, 3, 2).reshape(rows, width)
        half *= 2
    return v


def test_a_called_loop_may_change_shapes(backend, randn):
    @deuteron.kernel
    def transform(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t, :] = butterfly(x[t, :])
        return out

    x, matrix = randn(5, 8), torch.ones(1, 1)
    for _ in range(3):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    assert_close(transform(x).cpu(), x.cpu() @ matrix)
