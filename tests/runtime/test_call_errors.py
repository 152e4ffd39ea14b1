"""A call that cannot be served raises an error that says where, why and what to do."""

import functools
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

X = torch.ones(4)


@deuteron.kernel
def add(x, y, *, limit=10):
    assert x.size(0) <= limit, f"{x.size(0)} is over {limit}"
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t] = x[t] + y[t]
    return out


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def circular():
    items = []
    items.append(items)
    return items


BAD_CALLS = {
    "missing": (lambda: add(X), "argument", "'y' is missing"),
    "surplus": (lambda: add(X, X, 3), "argument", "3 positional arguments are too many"),
    "unknown": (lambda: add(X, X, z=1), "argument", "no keyword argument 'z'"),
    "twice": (lambda: add(X, X, x=X), "argument", "'x' is given twice"),
    "huge": (lambda: add(X, X, limit=2**63), "argument", "limit does not fit in 64 bits"),
    "circular": (lambda: add(X, circular()), "argument", "y contains itself"),
    "complex": (lambda: add(X, X.cfloat()), "type", "y has the dtype torch.complex64"),
    "fp8": (lambda: add(X.to(torch.float8_e5m2fnuz), X), "type", "x has the dtype .*e5m2fnuz"),
    "sparse": (lambda: add(X, X.to_sparse()), "argument", "memory of y cannot be reached"),
    "negated": (lambda: add(X, X.cfloat().conj().imag), "argument", "y is a lazily negated"),
    "fake": (lambda: add(X, FakeTensorMode().from_tensor(X)), "argument", "y is a .*FakeTensor"),
    "batched": (lambda: torch.vmap(add)(X[None], X[None]), "argument", "x cannot be reached"),
    "freed": (lambda: add(X, freed()), "argument", "y has elements but no memory"),
    "misaligned": (
        lambda: add(X, torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)),
        "argument",
        "address of y is not a multiple",
    ),
    "two devices": (lambda: add(X, X.to("meta")), "device", "x is on cpu, but y is on meta"),
    "meta": (lambda: add(X.to("meta"), X.to("meta")), "device", "cannot run on meta"),
}


@pytest.mark.parametrize(("call", "code", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments(call, code, message):
    with pytest.raises(deuteron.Error, match=message) as caught:
        call()
    error = caught.value
    assert (error.code, error.file) == (code, __file__)
    assert error.source.startswith("def add(")
    assert str(error).startswith(f"{__file__}:{error.line}:")
    assert error.source in str(error) and "\nhelp: " in str(error)


@pytest.mark.parametrize("wrong", [None, "text", 1.5, object(), print])
def test_a_wrong_kind_of_argument_is_reported_where_it_is_used(wrong):
    with pytest.raises(deuteron.Error) as caught:
        add(X, wrong)
    assert caught.value.source.strip() == "out[t] = x[t] + y[t]"


def test_a_failed_assert_is_also_an_assertion_error():
    add(X, X, limit=4)
    with pytest.raises(AssertionError, match="4 is over 3") as caught:
        add(X, X, limit=3)
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, deuteron.Error)
    assert (str(copied), vars(copied)) == (str(caught.value), vars(caught.value))
    assert copied.source.strip().startswith("assert x.size(0)")


@pytest.mark.parametrize("variable", ["DEUTERON_INTERPRET", "DEUTERON_EMULATE", "DEUTERON_ARCH"])
def test_a_garbled_environment_switch(monkeypatch, variable):
    monkeypatch.setenv("DEUTERON_INTERPRET", "0")
    monkeypatch.setenv("DEUTERON_EMULATE", "1")
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(deuteron.Error, match=f"{variable} is 'maybe'"):
        add(X, X)


def test_what_cannot_be_a_kernel():
    scope = {}
    exec("def made_up(x): return x", scope)
    for candidate, message in [
        (functools.partial(print), "must be a Python function"),
        (add, "must be a Python function"),
        (lambda *tensors: None, r"cannot take \*args"),
        (scope["made_up"], "source of made_up cannot be found"),
    ]:
        with pytest.raises(deuteron.Error, match=message):
            deuteron.kernel(candidate)
