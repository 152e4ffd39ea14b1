"""Errors have the classes that Helion gives them."""

import linecache
import pickle

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import exc

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

KERNEL = """\
@deuteron.kernel(index_dtype=torch.int32)
def kernel(x, n):
    block = dl.register_block_size(8)
    for t in dl.tile(x.size(0), block_size=block):
        v = x[t, :]
        {}
"""

# The last line of the loop's body.
MISTAKES = {
    "AtomicOnDeviceTensor": "dl.atomic_add(v, [t], 1)",
    "BarrierOnlyAllowedAtTopLevel": "dl.barrier()",
    "CannotModifyHostVariableOnDevice": "n = n + 1",
    "CannotReadDeviceVariableOnHost": "pass\n    return v",
    "DataDependentOutputShapeNotSupported": "v.nonzero()",
    "DeviceAPIOnHost": "pass\n    dl.zeros([4])",
    "DeviceTensorSubscriptAssignmentNotAllowed": "v[0] = 1",
    "DotBatchDimensionMismatch": "dl.dot(dl.zeros([2, 4, 4]), dl.zeros([3, 4, 4]))",
    "DuplicateStoreIndicesError": "x[0, 0] = t.begin",
    "FailedToUnpackTupleAssign": "a, b = v, v, v",
    "GlobalMutation": "global g\n        g = 1",
    "HostTensorDirectUsage": "v + x",
    "IncorrectTileUsage": "v * t",
    "IndexOffsetOutOfRangeForInt32": "pass\n    for u in dl.tile(2**32): x[u, 0] = 0",
    "InvalidIndexingType": "x[v > 0]",
    "InvalidJaggedTileUsage": "for j in dl.jagged_tile(v.long()): pass",
    "InvalidTileRange": "for u in dl.tile(4, 2): pass",
    "NestedDeviceLoopsConflict": "for u in dl.tile(4, block_size=block): pass",
    "NestedKernelCallsNotSupported": "kernel(x, n)",
    "NotAllowedOnDevice": "torch.empty(4)",
    "RankMismatch": "x[t, 0, 0]",
    "RegisterTunableArgTypes": "pass\n    dl.register_tunable('a', 3)",
    "ShapeMismatch": "v + dl.zeros([t, 3])",
    "ShapeSpecializingAllocation": "dl.zeros([t.begin])",
    "StackTensorDevPtrDtype": "dl.stacktensor_like(x, v)",
    "StackTensorExampleOnDevice": "dl.stacktensor_like(v, v.to(torch.uint64))",
    "StatementNotSupported": "with n: pass",
    "TileOfTile": "for u in dl.tile(t): pass",
    "UndefinedVariable": "typo",
}


@pytest.mark.parametrize(("name", "line"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_has_its_class(monkeypatch, name, line):
    text, path = KERNEL.format(line), f"<{name}>"
    monkeypatch.setitem(linecache.cache, path, (0, None, text.splitlines(keepends=True), path))
    names = {"deuteron": deuteron, "dl": dl, "torch": torch}
    exec(compile(text, path, "exec"), names)
    with pytest.raises(exc.BaseError) as caught:
        names["kernel"](torch.zeros(64, 5), 1)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), again.file) == (getattr(exc, name), path), caught.value


def test_mistakes_outside_a_loop():
    def idle(x):
        return x

    with pytest.raises(exc.NotInsideKernel):
        dl.tile(4)
    with pytest.raises(exc.NoDeviceLoopsInKernel):
        deuteron.kernel(idle)(torch.zeros(1))
    with pytest.raises(exc.NoTensorArgs):
        deuteron.kernel(idle)(1)


def test_the_other_names_exist():
    assert exc.TritonError is exc.TritonError and issubclass(exc.TritonError, RuntimeError)
    assert issubclass(exc.WrongDevice, exc.BaseWarning)
    assert not hasattr(exc, "Typo")
