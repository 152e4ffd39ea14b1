"""Atomics, and loads and stores through stacks of tensors, against PyTorch."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl


def randint(backend, high, *shape, dtype=torch.int64):
    generator = torch.Generator().manual_seed(high)
    return torch.randint(high, shape, generator=generator).to(backend.device, dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.int8], ids=str)
def test_each_update_gives_the_old_values(backend, dtype):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[8]))
    def update(x, y):
        old = torch.empty_like(x)
        for t in dl.tile(y.size(0)):
            v = y[t]
            old[0, t] = dl.atomic_add(x, [0, t], v)
            old[1, t] = dl.atomic_and(x, [1, t], v, sem="acquire")
            old[2, t] = dl.atomic_or(x, [2, t], v, "release")
            old[3, t] = dl.atomic_xor(x, (3, t), v, sem="acq_rel")
            old[4, t] = dl.atomic_max(target=x, index=[4, t], value=v)
            old[5, t] = dl.atomic_min(x, [5, t], v)
            old[6, t] = dl.atomic_xchg(x, [6, t], 7)
            old[-1, t] = dl.atomic_cas(x, [-1, t], 0, v)
        return old

    x, y = randint(backend, 5, 8, 19, dtype=dtype) - 2, randint(backend, 9, 13, dtype=dtype) - 4
    before = x.clone()
    old = update(x, y)
    b = before[:, :13]
    want = [b[0] + y, b[1] & y, b[2] | y, b[3] ^ y, b[4].maximum(y), b[5].minimum(y), y * 0 + 7]
    assert torch.equal(x[:, :13], torch.stack([*want, torch.where(b[7] == 0, y, b[7])]))
    assert torch.equal(x[:, 13:], before[:, 13:])
    assert torch.equal(old[:, :13], b)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
def test_floats_are_converted_to_the_target(backend, dtype):
    @deuteron.kernel
    def update(x, y):
        for t in dl.tile(y.size(0)):
            dl.atomic_add(x, [0, t], y[t])
            dl.atomic_max(x, [1, t], y[t])
            dl.atomic_min(x, [2, t], -0.5)
            dl.atomic_cas(x, [3, t], 1, dl.atomic_xchg(x, [4, t], y[t]))

    x, y = randint(backend, 5, 5, 21, dtype=dtype) - 2, randint(backend, 9, 21) - 4
    b, v = x.clone(), y.to(dtype)
    update(x, y)
    want = [b[0] + v, b[1].maximum(v), b[2].clamp(max=-0.5), torch.where(b[3] == 1, b[4], b[3]), v]
    assert torch.equal(x, torch.stack(want))


def test_every_form_of_index(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[4]))
    def spread(x, rows, columns, bias):
        m, n = x.shape
        total, count, single = x.new_zeros([]), x.new_zeros([2]), x.new_zeros([1])
        scattered, outer, paired = x.new_zeros([3, n]), x.new_zeros([3, 4]), x.new_zeros([3, 4])
        strided, whole = x.new_zeros([m + 1, 2 * n]), x.new_zeros([n])
        for t in dl.tile(m):
            v, r = x[t, :], rows[t]
            dl.atomic_add(total, [], v.sum())
            dl.atomic_add(count, [1], t.end - t.begin)
            dl.atomic_add(single, [t], v.sum(1))
            dl.atomic_add(scattered, [r], v)
            dl.atomic_add(outer, [r, columns[0, :]], v)
            dl.atomic_add(paired, [r[:, None], columns[t, :]], 1)
            dl.atomic_add(strided, [t + 1, slice(1, None, 2)], bias)
            dl.atomic_add(whole, [None, ...], v.sum(0, keepdim=True))
            dl.atomic_add(whole, [slice(3, 3)], 9)
        return total, count, single, scattered, outer, paired, strided, whole

    x, bias = randint(backend, 7, 11, 5, dtype=torch.float32), randint(backend, 6, 5).float()
    rows, columns = randint(backend, 3, 11), randint(backend, 4, 11, 5, dtype=torch.int32)
    scattered = x.new_zeros(3, 5).index_add(0, rows, x)
    paired = x.new_zeros(3, 4).index_put((rows[:, None], columns), x.new_ones(()), accumulate=True)
    strided = x.new_zeros(12, 10)
    strided[1:, 1::2] = bias
    outer = x.new_zeros(3, 4).index_add(1, columns[0], scattered)
    want = x.sum(), x.new_tensor([0, 11]), x.sum()[None], scattered, outer, paired, strided
    assert_close(spread(x, rows, columns, bias), (*want, x.sum(0)), rtol=0, atol=0)


def test_tickets_are_unique_and_an_unused_result_still_counts(backend):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[16]))
    def compact(x):
        counter = torch.zeros([1], dtype=torch.int32, device=x.device)
        out = torch.zeros_like(x)
        for t in dl.tile(x.size(0)):
            v = x[t]
            place = dl.atomic_add(counter, [t], v > 0)
            dl.store(out, [place], v, extra_mask=v > 0)
        return counter, out

    x = randint(backend, 50, 77) - 20
    counter, out = compact(x)
    assert out[: counter.item()].sort().values.tolist() == x[x > 0].sort().values.tolist()


def test_a_histogram(backend):
    @deuteron.kernel
    def histogram(x, bins: dl.constexpr):
        out = torch.zeros([bins], dtype=torch.int32, device=x.device)
        for tile in dl.tile(x.shape):
            dl.atomic_add(out, [x[tile]], 1)
        return out

    x = randint(backend, 10, 37, 45, dtype=torch.uint8)
    assert histogram(x, 10).tolist() == x.flatten().bincount().tolist()


def test_an_atomic_bumps_the_version_counter():
    @deuteron.kernel
    def bump(x):
        for t in dl.tile(x.size(0)):
            dl.atomic_add(x, [t], 1)

    x = torch.zeros(3)
    before = x._version
    bump(x)
    assert x._version > before


def pointers_to(backend, tensors):
    addresses = [x.data_ptr() for x in tensors]
    return torch.tensor(addresses, dtype=torch.uint64).to(backend.device)


def test_loads_from_a_stack_of_tensors(backend, randn):
    @deuteron.kernel(config=deuteron.Config(block_sizes=[2, 4]))
    def gather(pointers, example, order):
        count, (m, n) = pointers.size(0), example.shape
        out = example.new_empty([count, m, n])
        picked = example.new_empty([count, m])
        first = example.new_empty([m, n])
        for p, i in dl.tile([count, m]):
            stack = dl.stacktensor_like(example, pointers[p])
            out[p, i, :] = stack[i, :]
            picked[p, i] = dl.load(stack, [order[i], -1], extra_mask=i.index != 2)
            if p.begin == 0:
                first[i, :] = dl.stacktensor_like(example, pointers[0])[i]
        return out, picked, first

    tensors = [randn(5, 14, dtype=torch.bfloat16).T[::2] for _ in range(3)]
    order = randint(backend, 7, 7)
    want = torch.stack(tensors)
    picked = want[:, order, -1].index_fill(1, order.new_tensor([2]), 0)
    got = gather(pointers_to(backend, tensors), tensors[0], order)
    assert_close(got, (want, picked, want[0]), rtol=0, atol=0)


def test_stores_and_atomics_to_a_stack_of_tensors(backend, randn):
    @deuteron.kernel
    def scatter(pointers, example, x):
        seen = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            stack = dl.stacktensor_like(example, pointers[:, :])
            stack[0, t] = x[None, None, t]
            dl.store(stack, [1, t], dl.arange(3)[None, :, None], extra_mask=t.index > 0)
            dl.atomic_add(stack, [1, t], 0.5)
            seen[t] = example[0, t]
        return seen

    tensors, x = [torch.zeros(2, 9, device=backend.device) for _ in range(6)], randn(9)
    assert torch.equal(scatter(pointers_to(backend, tensors).view(2, 3), tensors[4], x), x)
    for i, got in enumerate(tensors):
        assert torch.equal(got[0], x)
        assert got[1].tolist() == [0.5] + [i % 3 + 0.5] * 8
