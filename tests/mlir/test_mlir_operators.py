"""The operators' exports pass the accuracy gate under `mlir-runner`."""

import inspect

import pytest

from deuteron.bench.catalog import Selection

CASES = list({case.operator.name: case for case in Selection("cpu", "tiny").cases()}.values())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_operator(case, run_mlir):
    args = case.inputs("cpu")
    module = case.kernel.bind(args).to_code("mlir")
    bound = inspect.signature(case.kernel.fn).bind(*args)
    bound.apply_defaults()
    taken = [x for name, x in bound.arguments.items() if type(x) is list or f"%{name}." in module]
    like = case.kernel(*args)
    results = run_mlir(module, taken, like)
    ours = results[: len(like)] if isinstance(like, tuple | list) else results[0]
    assert case.gate(args).objection(ours) is None
