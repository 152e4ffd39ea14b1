"""Calls back into Python code that keeps a state: attributes, globals and caches."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::deuteron.KernelWarning"),
]

SETTINGS = {"scale": 1.0}


def apply(function, *args):
    return deuteron.kernel(_apply)(function, args)


def _apply(function, args):
    result = function(*args)
    for _ in dl.grid(0):
        pass
    return result


class State:
    def __init__(self):
        self.step, self.scale, self.table = 0, None, None
        self.count, self.memory = torch.zeros(()), torch.zeros(2, 3, 5)

    def advance(self):
        self.step += 1

    def rescale(self):
        SETTINGS["scale"] += 1

    def renew(self):
        self.memory = torch.zeros(2, 3, 5)

    def tick(self):
        self.count += 1
        return 2.0

    def scale_for(self, x):
        if self.scale is None:
            self.scale = x.abs().max().item()
        return self.scale

    def table_for(self, x):
        if self.step < len(x):
            self.step, self.table = len(x), torch.arange(len(x), device=x.device)
        return self.table

    @property
    def ones(self):
        return torch.ones(4)

    def __getitem__(self, layer):
        return self.memory[layer]

    def __iadd__(self, count):
        self.step += count
        return self


def test_trials_leave_nothing_made_up_in_objects():
    x, state = torch.tensor([10.0, 20, 30, 40]), State()
    got = apply(lambda x, it: x / it.scale_for(x) * it.tick() + it.table_for(x), x, state)
    assert_close(got, x / 20 + torch.arange(4))
    assert (state.scale, state.count.item()) == (40, 1)


def test_trials_leave_nothing_made_up_in_caches():
    tables, kept = {}, None

    @functools.lru_cache
    def ramp(n):
        return torch.linspace(0, 1, n)

    def helper(x):
        nonlocal kept
        kept = kept if kept is not None else x + 1
        return tables.setdefault(len(x), torch.ones(len(x))) * ramp(len(x)) * kept

    x = torch.ones(5)
    assert_close(apply(lambda x: x * ramp(5), x), torch.linspace(0, 1, 5))
    assert_close(apply(helper, x[1:]), torch.linspace(0, 2, 4))


def test_a_cache_out_of_reach_is_an_error():
    def tables():
        table = torch.ones(4)
        while True:
            yield table

    with pytest.raises(deuteron.Error, match="as if a cache had kept it"):
        apply(lambda x, it: x + it.__next__(), torch.ones(4), tables())


def read_after_a_change(x, state, rounds):
    state.advance()
    return x * state.step


def read_before_a_change_in_a_loop(x, state, rounds):
    for _ in range(rounds):
        x = x * state.step
        state.advance()
    return x


def store_after_a_change(x, state, rounds):
    state.renew()
    for t in dl.tile(4):
        state.memory[0, 0, t] = x[t]


def read_a_global_after_a_change(x, state, rounds):
    state.rescale()
    return x * SETTINGS["scale"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (read_after_a_change, "step"),
        (read_before_a_change_in_a_loop, "step"),
        (store_after_a_change, "memory"),
        (read_a_global_after_a_change, "SETTINGS"),
    ],
)
def test_what_python_has_changed_cannot_be_read(function, name):
    with pytest.raises(deuteron.Error, match=f"has changed '{name}'"):
        apply(function, torch.ones(4), State(), 2)


def test_what_python_changes_later_or_never_can_be_read():
    def function(x, state):
        x = x * state.step
        state.advance()
        state.advance()
        return x * state.ones + state.count

    kernel, state = deuteron.kernel(_apply), State()
    for step in (0, 2):
        assert kernel(function, (torch.ones(4), state)).tolist() == [step] * 4


def test_stores_reach_a_tensor_that_python_hands_out():
    def store(x, cache, layer):
        rows = cache[layer]
        for i, j in dl.tile(x.shape):
            rows[i, j] = x[i, j]

    def store_flat(x, cache, layer):
        cache[layer].view(-1)[:] = x.flatten()

    def store_by_python(x, cache, layer):
        torch.add(x, 0, out=cache[layer])

    for function in (store, store_flat, store_by_python):
        state, x = State(), torch.rand(3, 5)
        for layer in (0, 1):  # The second is not aligned.
            apply(function, x, state, layer)
        assert_close(state.memory, x.expand(2, 3, 5))
    state.memory = torch.zeros(2, 3, 10)[..., ::2]
    apply(store, x, state, 1)
    assert_close(state[1], x)


def test_a_tensor_that_python_hands_out_may_overlap_an_argument():
    @deuteron.kernel
    def kernel(x, cache):
        rows = cache[1]
        for i, j in dl.tile(x.shape):
            x[i, j] = 1
        return rows + 1

    state = State()
    assert_close(kernel(state[1], state), torch.full((3, 5), 2.0))
    kernel.reset()
    kernel(State()[1], state)
    with pytest.raises(deuteron.Error, match="overlaps one that the kernel writes"):
        kernel(state[1], state)


def test_views_through_complex_tensors():
    def function(x):
        y = torch.view_as_real(torch.view_as_complex(x))
        for t in dl.tile(y.size(0)):
            y[t, :] += 1

    x = torch.zeros(4, 2)
    apply(function, x)
    assert x.sum() == 8 and x._version > 0


def test_updates_in_place_reach_other_names():
    def function(x, state):
        array, number, same, again = x.numpy(), np.complex64(1), +x, x.positive()
        array += 1
        number += 1
        state += 3
        same += 1
        again += 1
        return number

    x, state = torch.zeros(4), State()
    assert apply(function, x, state) == 2
    assert (x.tolist(), state.step) == ([3] * 4, 3)


class Pool:
    def __init__(self):
        self.scratch, self.tables = torch.zeros(8), torch.arange(16.0).view(4, 4)

    def like(self, x):
        with contextlib.suppress(IndexError):  # Only Python can run this.
            return self.scratch[: len(x)]

    def line(self, is_row):
        with contextlib.suppress(IndexError):
            return self.tables[0] if is_row.item() else self.tables[:, 0]


def test_scratch_from_a_pool_has_gradients_and_other_tensors_any_strides():
    @deuteron.kernel
    def scaled(x, pool, is_row):
        scratch, line = pool.like(x), pool.line(is_row)
        out = torch.empty_like(x, requires_grad=x.requires_grad)
        for t in dl.tile(x.size(0)):
            scratch[t] = 2 * x[t]
        for t in dl.tile(x.size(0)):
            out[t] = scratch[t] * line[t]
        return out

    pool = Pool()
    for is_row in torch.tensor([True, False]):
        x = torch.ones(4, requires_grad=True)
        scaled(x, pool, is_row).sum().backward()
        assert torch.equal(x.grad, 2 * pool.line(is_row))
