"""Cutting up, putting together and reshaping device tensors, against PyTorch."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


@deuteron.kernel(config=deuteron.Config(block_sizes=[4]))
def each_row(functions, x, index, outs):
    for t in dl.tile(x.size(0)):
        v, i = x[t, :, :], index[t, :, :]
        for function, out in zip(functions, outs, strict=True):
            out[t] = function(v, i)


def check(backend, randn, *functions):
    """Each function keeps the first dimension, and so means the same on a tile as on the whole."""
    x = randn(6, 3, 8)
    index = (torch.arange(90, device=backend.device) * 5 % 8).view(6, 3, 5)
    want = [function(x, index) for function in functions]
    got = [torch.empty(w.shape, dtype=w.dtype, device=w.device) for w in want]
    each_row(functions, x, index, got)
    assert_close(got, want, rtol=0, atol=0)


def test_subscripts(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: v[:, 1],
        lambda v, i: v[..., -1, None],
        lambda v, i: v[:, 1:, -7:99:3],
        lambda v, i: v[:, None, 0, :4] - v[:, 2:, 4:],
        lambda v, i: v.mT[:, 2:5, 1],
        lambda v, i: v[:, :, 5:2].sum(2),
        lambda v, i: v[:, :1].expand(-1, 4, -1)[:, 1:3],
        lambda v, i: v[:, :, torch.arange(3, device=v.device) * 3 - 2],
    )


def test_splitting(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: v.chunk(3, dim=-1)[2],
        lambda v, i: torch.split(v, 3, 2)[1] * v.split([1, 3, 4], dim=2)[1],
        lambda v, i: v.unbind(1)[2] - torch.select(v, 1, -3),
        lambda v, i: v.narrow(2, -5, 2),
    )


def test_putting_together(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: torch.cat([v, i, v[..., :1], v[..., :0]], dim=-1),
        lambda v, i: torch.concat((v[:, 2:].half(), torch.ones_like(v)), 1),
        lambda v, i: torch.stack([v, -v, v * 2], dim=1),
        lambda v, i: torch.stack((i > 3, i < 2), -1).flatten(2),
        lambda v, i: torch.stack([i], 1),
        lambda v, i: F.pad(v, (2, -3, 0, 1), value=1.5),
        lambda v, i: F.pad(i[:, :1], [0, 0, 2, 1]),
    )


def test_moving_lanes(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: v.flip(1, -1) - torch.flip(v, dims=[2]),
        lambda v, i: torch.roll(v, (-1, 11), (1, 2)),
        lambda v, i: v.repeat(1, 2, 3),
        lambda v, i: torch.tile(i, (2,)),
        lambda v, i: v.repeat(1, 0, 2).sum(1),
        lambda v, i: v.repeat_interleave(2, dim=1),
        lambda v, i: v.tril(1) + torch.triu(v, diagonal=4),
        lambda v, i: v[:, None].movedim((1, 2), (-1, 1)).swapaxes(1, 2),
        lambda v, i: F.one_hot(i, 8),
    )


def test_gathers(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: torch.gather(v, 2, i),
        lambda v, i: v.gather(1, i % 3),
        lambda v, i: v.gather(-1, i[:, 1:2]),
        lambda v, i: torch.take_along_dim(v, i[:, 1:2], dim=2),
        lambda v, i: v.index_select(1, torch.arange(4, device=v.device) % 3),
    )


def test_views_as_other_dtypes(backend, randn):
    check(
        backend,
        randn,
        lambda v, i: (v.view(torch.int32) & 0x7FFF0000).view(dtype=torch.float32),
        lambda v, i: v.view(torch.uint8),
        lambda v, i: v.view(torch.int64),
        lambda v, i: v.bfloat16().view(torch.int32),
        lambda v, i: (-i).view(torch.int16),
        lambda v, i: (i > 3).view(torch.int8).view(torch.bool),
    )


def test_run_time_subscripts(backend, randn):
    @deuteron.kernel
    def walk(x, shift):
        m, n = x.shape
        sums, copy, rolled = x.new_empty([m, 3]), torch.empty_like(x), torch.empty_like(x)
        first = x.new_zeros([m])
        for i in dl.tile(m, block_size=4):
            rows = x[i, :]
            acc = dl.zeros([i, 3])
            for k in range(n - 2):
                acc += rows[:, k : k + 3] * rows[:, k, None]
            sums[i, :] = acc
            for j in dl.tile(n, block_size=4):
                copy[i, j] = rows[:, j]
            rolled[i, :] = rows.roll(shift, 1)
            first[i.begin] = dl.subscript(rows, [0, 1])
        return sums, copy, rolled, first

    x = randn(6, 7)
    sums = sum(x[:, k : k + 3] * x[:, k, None] for k in range(5))
    first = x[:, 1] * (torch.arange(6, device=x.device) % 4 == 0)
    assert_close(walk(x, -2), (sums, x, x.roll(-2, 1), first))


def test_a_full_tile_of_fixed_size_has_pieces(backend, randn):
    @deuteron.kernel
    def blocks(x):
        out, last, rolled = torch.empty_like(x), x.new_empty([3, 2]), x.new_empty([3, 8, 2])
        for t in dl.tile(x.size(0), block_size=8):
            v = x[t, :]
            out[t, :] = torch.cat([v[4:], v[:4]]).flip(0) + v
            last[t.id, :] = v[-1]
            rolled[t.id, :, :] = v + v.roll(3)
        return out, last, rolled

    x = randn(24, 2)
    v = x.view(3, 8, 2)
    rolled = v + v.flatten(1).roll(3, 1).view_as(v)
    assert_close(blocks(x), (v.roll(4, 1).flip(1).view_as(x) + x, v[:, -1], rolled))


@pytest.mark.parametrize("n", [32, 44, 37])
def test_a_tile_split_into_groups_keeps_its_mask(backend, randn, n):
    @deuteron.kernel
    def group_scales(x):
        m, n = x.shape
        scales, out = x.new_empty([m, dl.cdiv(n, 4)]), torch.empty_like(x)
        counts = x.new_zeros([m, 4])
        for i, j in dl.tile([m, n], block_size=[None, 16]):
            groups = (x[i, j] - 9).view(i, j.block_size // 4, 4)
            top = groups.amax(-1)
            scales[i, j.begin // 4 + dl.arange(j.block_size // 4)] = top
            out[i, j] = (groups / top[:, :, None]).reshape(i, j) + top.repeat_interleave(4, 1)
            dl.atomic_add(counts, [i], torch.ones_like(groups).sum(1))
        return scales, out, counts

    x = randn(3, n)
    top = torch.stack([group.amax(1) for group in (x - 9).split(4, 1)], 1)
    wide = top.repeat_interleave(4, 1)[:, :n]
    counts = x.new_tensor([len(range(k, n, 4)) for k in range(4)]).expand(3, 4)
    assert_close(group_scales(x), (top, (x - 9) / wide + wide, counts))


@pytest.mark.parametrize("config", [None, deuteron.Config(block_sizes=[8])], ids=["free", "8"])
def test_splitting_a_tuned_tile_fixes_its_size(backend, randn, config):
    @deuteron.kernel(config=config)
    def swap_pairs(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            even, odd = dl.split(x[t].reshape(-1, 2))
            out[t] = dl.join(odd, even).reshape(t)
        return out

    x = randn(22)
    assert torch.equal(swap_pairs(x), x.view(-1, 2).flip(1).flatten())


@pytest.mark.parametrize("static_shapes", [True, False])
def test_rotary_embeddings(backend, randn, static_shapes):
    @deuteron.kernel(static_shapes=static_shapes)
    def rope(x, cos, sin):
        tokens, heads, width = x.shape
        half = width // 2
        paired, halved, stored = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
        for t, h in dl.tile([tokens, heads]):
            v, c, s = x[t, h, :], cos[t, None, :], sin[t, None, :]
            a, b = dl.split(v.reshape([t, h, half, 2]))
            paired[t, h, :] = dl.join(a * c - b * s, a * s + b * c).reshape([t, h, width])
            a, b = v.chunk(2, dim=-1)
            halved[t, h, :] = torch.cat((a * c - b * s, a * s + b * c), dim=-1)
            a, b = x[t, h, :half], x[t, h, half:]
            stored[t, h, :half], stored[t, h, half:] = a * c - b * s, a * s + b * c
        return paired, halved, stored

    x, cos, sin = randn(5, 3, 12), randn(5, 6), randn(5, 6)
    turn = torch.complex(cos, sin)[:, None]
    paired = torch.view_as_real(torch.view_as_complex(x.view(5, 3, 6, 2)) * turn).flatten(2)
    halved = torch.complex(*x.chunk(2, -1)) * turn
    halved = torch.cat([halved.real, halved.imag], -1)
    assert_close(rope(x, cos, sin), (paired, halved, halved))


@pytest.mark.parametrize("block", [None, 8])
def test_int4_weights_interleave_on_partial_tiles(backend, randn, block):
    @deuteron.kernel(dot_precision="ieee")
    def int4_matmul(a, packed, block: dl.constexpr):
        m, n = a.size(0), packed.size(1)
        out = a.new_empty([2, m, n])
        depth = dl.register_block_size(packed.size(0)) if block is None else block
        for i, j in dl.tile([m, n]):
            acc, sums = dl.zeros([i, j]), dl.zeros([i, j])
            for k in dl.tile(packed.size(0), block_size=depth):
                left = a[i, k.begin * 2 : k.begin * 2 + k.block_size * 2] + 1
                byte = packed[k, j]
                low, high = ((byte << 4) >> 4).to(torch.int8), (byte >> 4).to(torch.int8)
                right = torch.stack([low, high], dim=1).reshape(k.block_size * 2, j.block_size) + 1
                acc = dl.dot(left, right.float(), acc=acc)
                sums += (a[i, 2 * k.begin : 2 * k.end].unsqueeze(2) * right.unsqueeze(0)).sum(1)
            out[0, i, j], out[1, i, j] = acc, sums
        return out

    a, weights = (randn(5, 22) * 3).round(), (randn(22, 7) * 4).clamp(-8, 7).to(torch.int8)
    packed = (weights[::2] & 15) | (weights[1::2] << 4)
    right = weights.float() + 1
    assert_close(int4_matmul(a, packed, block), torch.stack([(a + 1) @ right, a @ right]))


def test_host_code_leaves_these_operators_to_python(randn, backend):
    @deuteron.kernel(ignore_warnings=[deuteron.exc.TensorOperationInWrapper])
    def doubled(x):
        both = torch.cat([x, x.flip(0)])
        for t in dl.tile(both.size(0)):
            both[t] *= 2
        return both

    x = randn(5)
    assert torch.equal(doubled(x), torch.cat([x, x.flip(0)]) * 2)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("seed", range(24))
def test_any_reshape_counts_each_valid_lane_once(backend, seed):
    @deuteron.kernel
    def total(x, first: dl.constexpr, order: dl.constexpr, second: dl.constexpr):
        out = x.new_zeros([2])
        for i, j in dl.tile(x.shape[:2], block_size=[4, 8]):
            v = (x[i, j, :] + 1).reshape(first).permute(order).reshape(second)
            dl.atomic_add(out, [0], v.sum())
            dl.atomic_add(out, [1], v.flatten().sum())
        return out

    choose = random.Random(seed)

    def sizes():
        cuts = [0, *sorted(choose.sample(range(1, 6), choose.randint(0, 3))), 6]
        return tuple(2 ** (b - a) for a, b in itertools.pairwise(cuts))

    first = sizes()
    order = tuple(choose.sample(range(len(first)), len(first)))
    x = torch.zeros(choose.randint(1, 9), choose.randint(1, 17), 2, dtype=torch.int64)
    assert total(x, first, order, sizes()).tolist() == [x.numel()] * 2
