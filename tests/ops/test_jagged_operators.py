"""What the generic tests leave out for the operators on jagged batches."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection

OF_ONE_SEQUENCE = {
    "jagged_sum": lambda x: x.sum(0, keepdim=True),
    "jagged_mean": lambda x: x.sum(0, keepdim=True) / max(len(x), 1),
    "jagged_softmax": lambda x: x.softmax(0),
    "jagged_layer_norm": lambda x: F.layer_norm(x, x.shape, eps=1e-6),
}
MISTAKES = {
    "jagged_sum": lambda x: x[:-1].sum(0, keepdim=True),
    "jagged_mean": lambda x: x.mean(0, keepdim=True),
    "jagged_softmax": lambda x: x.softmax(1),
    "jagged_layer_norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-6),
}
NAMES = list(OF_ONE_SEQUENCE)
CASES = [case for s in ("tiny", "aligned") for case in Selection("cpu", s, ops=NAMES).cases()]


def each_sequence(function, values, offsets):
    return torch.cat([function(x) for x in values.split(offsets.diff().tolist())])


def check(name, values, lengths, dtype=torch.int64):
    offsets = torch.tensor([0, *lengths], device=values.device).cumsum(0).to(dtype)
    gate = Gate(each_sequence(OF_ONE_SEQUENCE[name], values.double(), offsets), values.dtype)
    gate.poison_allocator()
    assert gate.objection(getattr(ops, name)(values, offsets)) is None


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gate_accepts_a_loop_over_sequences_but_not_a_plausible_mistake(case):
    args, name = case.inputs("cpu"), case.operator.name
    gate = case.gate(args)
    assert gate.objection(each_sequence(OF_ONE_SEQUENCE[name], *args)) is None
    assert "over the bound" in gate.objection(each_sequence(MISTAKES[name], *args))


@pytest.mark.parametrize("name", NAMES)
def test_one_long_sequence_among_empty_ones_in_half_precision(name, randn):
    check(name, randn(300, 40, dtype=torch.bfloat16), [0] * 20 + [299, 1] + [0] * 8, torch.int32)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("batch", "columns"), [(0, 4), (3, 4), (3, 0)])
@pytest.mark.parametrize("backend", ["interpreter", "emulator"], indirect=True)
def test_no_rows(name, batch, columns, randn, backend):
    offsets = torch.zeros(batch + 1, dtype=torch.int64, device=backend.device)
    result = getattr(ops, name)(randn(0, columns), offsets)
    assert result.shape == (batch if name in ("jagged_sum", "jagged_mean") else 0, columns)
    assert not result.any()


def test_offsets_outside_the_values_are_clamped(randn, backend):
    values = randn(21, 7)
    offsets = torch.tensor([-5, 4, 2, 2**40, 2**41, -(2**40)], device=backend.device)
    expected = torch.stack([values[:4].sum(0), values[2:].sum(0)])
    result = ops.jagged_sum(values, offsets)
    torch.testing.assert_close(result[[0, 2]], expected)
    assert not result[[1, 3, 4]].any()


def test_softmax_of_huge_values_after_whole_tiles_of_masked_ones(randn):
    values = 1e4 * randn(21, 7) - 1e5
    values[:18] = -math.inf
    check("jagged_softmax", values, [21, 0, 0, 0, 0])


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_layer_norm_far_from_zero(outlier, randn):
    values = 100 + randn(21, 7)
    values[0] += outlier
    check("jagged_layer_norm", values, [17, 0, 3, 1, 0])


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_layer_norm_whatever_the_default_dtype(randn):
    values = randn(700, 3).cumsum(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        check("jagged_layer_norm", values, [700])
    finally:
        torch.set_default_dtype(torch.float32)


def test_layer_norm_of_many_columns_that_differ(randn):
    check("jagged_layer_norm", randn(21, 300) + 3 * randn(300), [17, 0, 3, 1, 0])


@pytest.mark.parametrize("name", NAMES)
def test_dynamic_shapes_serve_any_number_of_rows(name, randn, backend):
    kernel = deuteron.kernel(getattr(ops, name).fn, static_shapes=False)
    for rows in (21, 37):
        args = randn(rows, 7), torch.tensor([0, 5, 5, rows], device=backend.device)
        torch.testing.assert_close(kernel(*args), each_sequence(OF_ONE_SEQUENCE[name], *args))


def test_blocks_follow_the_average_length():
    def row_block(rows):
        args = torch.empty(rows, 64, device="meta"), torch.empty(65, device="meta").long()
        code = ops.jagged_sum.bind(args).to_code("cuda", "sm_90a")
        return int(re.search(r"rows_0 \+= (\d+)", code)[1])

    assert row_block(64 * 20) <= 32 < row_block(64 * 3000)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("values", "offsets", "message"),
    [
        (torch.zeros(4), torch.tensor([0, 4]), "values must be a matrix"),
        (torch.zeros(4, 2).double(), torch.tensor([0, 4]), "not torch.float64"),
        (torch.zeros(4, 2), torch.tensor([[0, 4]]), r"offsets must be \[B \+ 1\]"),
        (torch.zeros(4, 2), torch.zeros(0).long(), r"offsets must be \[B \+ 1\]"),
        (torch.zeros(4, 2), torch.tensor([0.0, 4.0]), "not torch.float32"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, values, offsets, message):
    with pytest.raises(deuteron.Error, match=message):
        getattr(ops, name)(values, offsets)


def test_layer_norm_of_long_sequences_with_few_columns(randn):
    check("jagged_layer_norm", randn(2100, 64), [2090, 10])


@pytest.mark.parametrize(("rows", "launches"), [(64, 1), (2**20, 2)])
def test_layer_norm_takes_four_block_sizes_either_way(rows, launches):
    args = torch.empty(rows, 64, device="meta"), torch.empty(3, dtype=torch.int64, device="meta")
    config = {"block_sizes": [16, 32, 16, 32]}
    code = ops.jagged_layer_norm.bind(args).to_code("cuda", "sm_90a", config=config)
    assert code.count("__global__") == launches
