"""Branches, carried variables and called functions in device code."""

import typing

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as hl


def ramp(backend, count):
    return torch.arange(count, dtype=torch.float32, device=backend.device)


def test_a_dead_branch_is_never_checked(backend):
    @deuteron.kernel
    def scale(x, bias, mode: hl.constexpr):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            value = x[t]
            if bias is not None and x.dtype in (torch.float32, torch.float64):
                value = value + bias[t]
            if mode == "double":
                value = value * 2
            elif mode != "keep":
                with open(value.nonsense) as file:
                    value = {file}
            out[t] = value
        return out

    x = ramp(backend, 9)
    assert_close(scale(x, None, "double"), x * 2)
    assert_close(scale(x, x, "keep"), x + x)


@pytest.mark.parametrize("flag", [False, True])
def test_run_time_branches_merge(backend, flag):
    @deuteron.kernel
    def pick(x, keys, flag):
        out = torch.zeros_like(x)
        for i in hl.grid(x.size(0)):
            row, gain = x[i, :], 1
            if flag and keys[i] > 0:
                row, gain = -row, 2.5
                scratch = row.sum()
            elif 1 <= i < 3 or not keys[i]:
                scratch = row.long()
                row = row + scratch
            if i != 4:
                out[i, :] = row * gain + (10 if i % 2 else row)
        return out

    x, keys = ramp(backend, 18).view(6, 3), [1, 1, -1, 0, 1, -1]
    want = torch.zeros_like(x)
    for i in (0, 1, 2, 3, 5):
        row, gain = x[i], 1
        if flag and keys[i] > 0:
            row, gain = -row, 2.5
        elif 1 <= i < 3 or not keys[i]:
            row = row * 2
        want[i] = row * gain + (10 if i % 2 else row)
    assert_close(pick(x, torch.tensor(keys, device=backend.device), flag), want)


def test_numbers_and_tuples_are_carried(backend):
    @deuteron.kernel
    def walk(x):
        out = x.new_empty([3, x.size(0)])
        for i in hl.tile(x.size(0)):
            count, total = 0, 0.0
            pair = (hl.zeros([i]), hl.full([i], 1.0), torch.float32)
            for j in hl.tile(x.size(1), block_size=4):
                count += 1
                total = total + x[i, j].sum(1)
                pair = (pair[1], pair[0] + pair[1], pair[2])
            out[0, i], out[1, i], out[2, i] = count, total, pair[0].to(pair[2])
        return out

    x = ramp(backend, 5 * 22).view(5, 22)
    assert_close(walk(x), torch.stack([x[:, 0] * 0 + 6, x.sum(1), x[:, 0] * 0 + 8]))


def test_update_rebinds_and_keeps_the_dtype(backend):
    @deuteron.kernel
    def bump(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            value = x[t].half()
            old = value
            value += x[t] / 3
            out[t] = value.float() - old
        return out

    x = ramp(backend, 9)
    assert_close(bump(x), (x + x / 3).half().float() - x)


def search(values, stop):
    total = 0
    for i in range(12):
        if values[i] < 0:
            continue
        step = values[i] * 2
        if i > 1:
            if total > stop:
                break
            step = step + 1
        for j in range(4):
            if j == i:
                break
            total = total + 100
        total = total + step
    for k in (3, 4, 5):
        if values[k] < 0:
            break
        total = total + k
    return total


@pytest.mark.parametrize("stop", [0, 900, 10**6])
def test_break_and_continue(backend, stop):
    @deuteron.kernel
    def run(values, stop):
        out = values.new_zeros([3])
        for i in hl.grid(3):
            if i == 1:
                continue
            out[i] = search(values, stop)
        return out

    values = [3, -1, 4, 1, -5, 9, 2, -6, 5, 3, 5, 8]
    want = search(values, stop)
    assert run(torch.tensor(values, device=backend.device), stop).tolist() == [want, 0, want]


def test_static_sequences_unroll(backend):
    @deuteron.kernel
    def combine(tensors, weights):
        first, *rest = tensors
        out = torch.empty_like(first)
        for t in hl.tile(len(first)):
            parts = [x[t] * w for x, w in zip(rest, weights.values(), strict=True)]
            for power in hl.static_range(1, 3):
                parts.append(first[t] ** power)
            total = sum(part * (i + 1) for i, part in enumerate(parts[::-1]) if i != 1)
            out[t] = typing.cast("torch.Tensor", total) + weights["b"]
        return out

    x = ramp(backend, 7)
    got = combine([x, x + 1, x + 2], {"a": 0.5, "b": 3})
    assert_close(got, x**2 + (x + 2) * 3 * 3 + (x + 1) * 0.5 * 4 + 3)


def test_long_unrolled_scalar_arithmetic(backend):
    def mix(seed):
        for _ in (0,) * 40:
            seed = (seed * 31 + (seed >> 3) + seed % 7) % 1009
        return seed

    @deuteron.kernel
    def hashed(x, seed):
        out = torch.empty_like(x)
        on_host = mix(seed)
        for t in hl.tile(x.size(0)):
            out[t] = mix(seed + 1)
        return out, on_host

    out, on_host = hashed(ramp(backend, 1), 5)
    assert (out.item(), on_host) == (mix(6), mix(5))


def moments(value, *powers, centre=1.0, **options):
    if not powers:
        return ()
    return (
        (value - centre) ** powers[0] * options["gain"],
        *moments(value, *powers[1:], **options),
    )


def test_functions_are_inlined(backend):
    bias = ramp(backend, 6)

    @deuteron.kernel
    def apply(x, epilogue=lambda value, tile: value):
        out = torch.empty_like(x)

        def finish(value, tile, shift=2):
            return epilogue(value, tile) + shift

        for tile in hl.tile(x.shape):
            second, third = moments(x[tile], 2, 3, centre=0.5, gain=2)
            out[tile] = finish((lambda a: a + third)(second), tile)
        return out

    x = ramp(backend, 24).view(4, 6)
    want = (x - 0.5) ** 2 * 2 + (x - 1) ** 3 * 2 + 2
    assert_close(apply(x), want)
    assert_close(apply(x, lambda value, tile: value + bias[tile[1]]), want + bias)


def test_division_in_device_code_does_not_fault_on_the_host(backend):
    @deuteron.kernel
    def share(x, parts):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            if parts != 0:
                out[t] = x[t] * (1 / parts) + 12 // parts
        return out

    x = ramp(backend, 5)
    assert_close(share(x, 0), x * 0)
    assert_close(share(x, 4), x / 4 + 3)
