"""What the interpreter reports: colliding stores, stray indices and loops that cannot end."""

import time
import warnings

import pytest
import torch

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("error::deuteron.KernelWarning"),
]


def report(function, *arguments, **settings):
    with pytest.raises(deuteron.Error) as caught:
        deuteron.kernel(function, **settings)(*arguments)
    assert "help: " in str(caught.value)
    return str(caught.value)


def forgets_a_tile(x, out):
    for rows, columns in dl.tile(x.shape, block_size=[4, 8]):
        out[rows] = x[rows, columns].sum(1)


def test_different_values_are_an_error_with_indices_and_positions():
    text = report(forgets_a_tile, torch.arange(96.0).view(8, 12), torch.zeros(8))
    assert "error[race]: two iterations store different values to out[0]" in text
    assert "rows = 0:4, columns = 8:12" in text
    assert "rows = 0:4, columns = 0:8" in text
    assert "out[rows] = x[rows, columns].sum(1)" in text


def test_equal_values_warn_once_a_launch():
    out = torch.zeros(8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        deuteron.kernel(forgets_a_tile)(torch.ones(8, 24), out)
    assert [issubclass(warning.category, deuteron.KernelWarning) for warning in caught] == [True]
    assert "store the same value to out[0]" in str(caught[0].message)
    assert "out[rows] = x[rows, columns].sum(1)" in str(caught[0].message)
    assert out.tolist() == [8] * 8


def test_eager_mode_does_not_look_for_races(monkeypatch):
    monkeypatch.setenv("DEUTERON_INTERPRET", "0")
    x, out = torch.arange(96.0).view(8, 12), torch.zeros(8)
    deuteron.kernel(forgets_a_tile, ref_mode=deuteron.RefMode.EAGER)(x, out)
    assert torch.equal(out, x[:, 8:].sum(1))


def test_aliased_arguments_collide_by_address():
    def fill_both(wide, narrow):
        for i in dl.grid(2):
            wide[i] = 1
            narrow[i] = 7

    memory = torch.zeros(4, dtype=torch.int32)
    text = report(fill_both, memory, memory.view(torch.uint8)[2:])
    assert "different values to narrow[1]; this is the one at i = 1" in text
    assert "narrow[i] = 7" in text


def test_overlapping_views_name_both_lines():
    def fill_both(first, second):
        for i in dl.grid(3):
            first[i] = 1.0
            second[i] = 2.0

    memory = torch.zeros(4)
    text = report(fill_both, memory[:3], memory[1:])
    assert "different values to first[1]" in text
    assert "the iteration at i = 0 stored to it here, through second" in text
    assert "first[i] = 1.0" in text
    assert "second[i] = 2.0" in text


def test_stores_that_are_in_order_are_no_race():
    @deuteron.kernel
    def in_order(out, total, lock, guarded):
        for i in dl.grid(5):
            for j in range(3):
                out[i] = j
            dl.atomic_add(total, [0], 1.0)
            while dl.atomic_cas(lock, [0], 0, 1, sem="acquire") != 0:
                pass
            guarded[0] = guarded[0] + 2
            dl.atomic_xchg(lock, [0], 0, sem="release")
        dl.barrier()
        for i in dl.grid(5):
            out[4 - i] = out[4 - i] + i

    out, total, guarded = torch.zeros(5), torch.zeros(1), torch.zeros(1)
    in_order(out, total, torch.zeros(1, dtype=torch.int32), guarded)
    assert (out.tolist(), total.item(), guarded.item()) == ([6, 5, 4, 3, 2], 5, 10)


def test_an_atomic_out_of_bounds():
    def histogram(ids, bins):
        for t in dl.tile(ids.size(0)):
            dl.atomic_add(bins, [ids[t]], 1.0)

    text = report(histogram, torch.tensor([0, 2, 3, 1]), torch.zeros(3))
    assert "error[out-of-bounds]: this updates bins[3], but bins has shape [3]" in text
    assert "dl.atomic_add(bins, [ids[t]], 1.0)" in text


def test_a_gather_from_a_tile_out_of_bounds():
    def pick(x, ids, out):
        for t in dl.tile(x.size(0)):
            out[t, :] = torch.gather(x[t, :], 1, ids[t, :]) + 1

    text = report(pick, torch.ones(2, 5), torch.tensor([[0, 4], [5, 1]]), torch.zeros(2, 2))
    assert "error[out-of-bounds]: this reads element [1, 5] of a tile" in text
    assert "torch.gather(x[t, :], 1, ids[t, :])" in text


def test_waiting_for_a_later_iteration():
    def wait(flags):
        for i in dl.grid(2):
            dl.atomic_xchg(flags, [i], 1, sem="release")
            while dl.atomic_add(flags, [1 - i], 0, sem="acquire") == 0:
                pass

    text = report(wait, torch.zeros(2, dtype=torch.int32))
    assert "error[deadlock]: this loop never ends" in text
    assert "while dl.atomic_add" in text


def test_a_tile_that_is_too_large():
    def total(x, out):
        for t in dl.tile(x.size(0)):
            out[t] = x[t, :].sum(1)

    began = time.process_time()
    text = report(total, torch.ones(1).expand(2, 2**28), torch.zeros(2))
    assert time.process_time() - began < 1
    assert "too large" in text
    assert "x[t, :].sum(1)" in text
