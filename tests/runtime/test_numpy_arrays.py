"""Kernels on NumPy arrays, with and without PyTorch."""

import inspect

import numpy as np
import pytest
import torch

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@deuteron.kernel
def softmax(x):
    out = np.empty_like(x)
    largest = np.zeros(x.shape[0], dtype=np.int64)
    scale = 1 / np.sqrt(x.shape[1])
    for t in dl.tile(x.shape[0]):
        row = x[t, :].astype(np.float64) * scale
        weights = np.exp(row - np.max(row, axis=1, keepdims=True))
        out[t, :] = weights / weights.sum(axis=1, keepdims=True)
        largest[t] = np.argmax(row, 1)
    return out, largest, out[1:, ::2], out.dtype


def check_softmax(x):
    out, largest, part, dtype = softmax(x)
    weights = np.exp(x / np.sqrt(x.shape[1]))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    assert type(out) is type(largest) is type(part) is np.ndarray
    assert dtype == out.dtype == x.dtype and out.flags.f_contiguous == x.flags.f_contiguous
    assert largest.tolist() == x.argmax(1).tolist()
    assert np.shares_memory(part, out) and np.array_equal(part, out[1:, ::2])


@pytest.mark.parametrize("interpret", ["1", "0"])
def test_without_pytorch(run_script, interpret):
    program = f"""
import sys
sys.modules["torch"] = None
import numpy as np
import deuteron
import deuteron.language as dl

{inspect.getsource(softmax.fn)}
{inspect.getsource(check_softmax)}

@deuteron.kernel(static_shapes=False)
def total(x, dtype):
    out = x.new_zeros([1], dtype=dtype)
    for t in dl.tile(1):
        out[t] = x[:].sum()
    return out

x = np.random.default_rng(0).normal(size=(5, 9)).astype(np.float32)
check_softmax(x)
check_softmax(x.T)
print(repr(total(np.arange(5), np.dtype("int16"))), deuteron.runtime.get_num_sm("cpu") > 0)
"""
    assert run_script(program, DEUTERON_INTERPRET=interpret) == "array([10], dtype=int16) True\n"


@interpreted
def test_with_pytorch_the_allocator_decides(backend):
    @deuteron.kernel
    def copied(x):
        out = torch.empty(x.shape, dtype=x.dtype)
        for t in dl.tile(x.shape):
            out[t] = x[t]
        return out

    x = np.random.default_rng(0).normal(size=(5, 9))
    check_softmax(x)
    assert torch.equal(copied(x), torch.from_numpy(x))


@interpreted
def test_allocation_follows_numpy(backend):
    def allocate(x):
        return [
            np.zeros(3),
            np.ones((2, 3), "int8"),
            np.zeros((), bool),
            np.empty((0, 4), dtype=x.dtype),
            np.full(2, 7),
            np.full([2], 0.1),
            np.full((2,), True),
            np.full(2, 2.5, dtype=int),
            np.zeros_like(x),
            np.ones_like(x, dtype=float),
            np.full_like(x, 3),
            x.astype(np.uint8),
            np.ascontiguousarray(x.T),
        ]

    @deuteron.kernel
    def kernel(x):
        for t in dl.tile(x.shape):
            x[t] = x[t] + 1
        return allocate(x)

    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    for ours, theirs in zip(kernel(x), allocate(x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


UNARY = "abs ceil cos exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2 logical_not"
UNARY += " negative rint sign sin sqrt square tan tanh trunc"
BINARY = "add divide logical_and logical_or maximum minimum multiply power subtract"
REDUCTIONS = "all amax amin any argmax argmin max mean min prod sum"


def formulas(names, form):
    return {name: form(getattr(np, name)) for name in names.split()}


FORMULAS = {
    **formulas(UNARY, lambda f: lambda x, y: f(x)),
    **formulas(BINARY, lambda f: lambda x, y: f(x, y)),
    **formulas(REDUCTIONS, lambda f: lambda x, y: f(x, axis=-1, keepdims=True) + y),
    "clip": lambda x, y: np.clip(x, 1.0, None) + np.clip(y, 0.5, 2),
    "where": lambda x, y: np.where(x > y, x, np.pi),
    "matmul": lambda x, y: np.matmul(x, y.T) + np.sum(x),
}


@interpreted
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_functions_in_device_code(backend, formula):
    @deuteron.kernel
    def apply(x, y):
        out = np.empty_like(x)
        for _ in dl.grid(1):
            out[:, :] = formula(x[:, :], y[:, :])
        return out

    x, y = np.random.default_rng(0).uniform(0.1, 3, (2, 5, 5))
    np.testing.assert_allclose(apply(x, y), formula(x, y), rtol=1e-12)


@interpreted
def test_host_code_may_use_any_of_numpy(backend):
    @deuteron.kernel(ignore_warnings=["TensorOperationInWrapper"])
    def shifted(x):
        count = int(np.prod(x.shape))
        ramp = np.linspace(0, 1, count) * np.float32(2)
        ordered = np.sort(x)
        out = np.empty_like(x)
        for t in dl.tile(count):
            out[t] = ordered[t] + ramp[t] + np.float32(0.5)
        return out, ordered

    for x in np.random.default_rng(0).normal(size=(2, 7)):
        out, ordered = shifted(x)
        np.testing.assert_array_equal(ordered, np.sort(x), strict=True)
        np.testing.assert_allclose(out, ordered + np.linspace(0, 2, 7) + 0.5)
        assert type(ordered) is np.ndarray


@interpreted
def test_awkward_arrays_are_right_or_refused(backend):
    @deuteron.kernel
    def copy(source, target):
        for t in dl.tile(source.shape[0]):
            target[t] = source[t]
        return target

    x = np.arange(4.0)
    frozen = np.broadcast_to(x[3], 4)
    assert copy(frozen, np.zeros(4)).tolist() == [3] * 4
    for source, target, message in [
        (x, frozen, "writes to target, which is read-only"),
        (x[::-1], np.zeros(4), "source has a negative stride"),
        (x.astype(x.dtype.newbyteorder()), np.zeros(4), "byte order"),
        (x.astype(complex), np.zeros(4), "source has the dtype complex128"),
        (x.astype(object), np.zeros(4), "memory of source cannot be reached"),
        (np.zeros(4, "i1, f8")["f1"], np.zeros(4), "memory of source cannot be reached"),
        (np.ma.masked_less(x, 2), np.zeros(4), "source is a masked array"),
    ]:
        with pytest.raises(deuteron.Error, match=message):
            copy(source, target)


def test_numpy_cannot_allocate_on_a_gpu():
    @deuteron.kernel
    def ones(device):
        out = np.empty(4)
        for t in dl.tile(4):
            out[t] = 1
        return out

    with pytest.raises(deuteron.Error, match="NumPy cannot allocate on a GPU"):
        ones.bind((torch.device("cuda:0"),)).to_code("cuda", "sm_90a")
