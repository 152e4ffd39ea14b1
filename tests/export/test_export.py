"""Exported kernels do what their calls do, and refuse what they were not made for."""

import inspect
import math
import os

import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import ops
from deuteron.bench.accuracy import tensors_in
from deuteron.bench.catalog import Selection

ON_GPU = os.environ.get("DEUTERON_TEST_DEVICE") == "cuda"
native = pytest.mark.parametrize("backend", ["cpu"] + ["cuda"] * ON_GPU, indirect=True)
SOME = (
    [] if os.environ.get("DEUTERON_TEST_EXPORTS") == "all" else ["grouped_gemm", "flash_attention"]
)
CASES = {
    case.operator.name: case
    for shapes in ("tiny", "aligned")
    for case in reversed(Selection("cpu", shapes, only=["deuteron"]).cases())
    if case.operator.name in SOME or not SOME
}


def meta(*sizes):
    return torch.empty(sizes, device="meta")


@native
@pytest.mark.parametrize("name", CASES)
def test_an_operator(backend, exported, name):
    case = CASES[name]
    call = inspect.signature(case.kernel.fn).bind(*case.inputs(backend.device))
    call.apply_defaults()  # The C++ function has no default arguments.
    args = call.args
    found, wanted = exported(case.kernel, args)(*args), tensors_in(case.kernel(*args))
    assert len(found) == len(wanted) and all(map(torch.equal, found, wanted))


@native
def test_a_backward_with_run_time_shapes(backend, exported, randn):
    kernel = deuteron.kernel(ops.rms_norm.fn, static_shapes=False)
    library = exported(kernel, (meta(16, 32), meta(32)), backward=True)
    assert "x: float32[*, *] with the strides [*, 1]" in library.header
    assert "the gradients of x, weight" in library.header
    for rows, columns in [(16, 32), (40, 64)]:
        x, weight, gradient = randn(rows, columns), randn(columns), randn(rows, columns)
        torch.testing.assert_close(library(x, weight, 0.5)[0], kernel(x, weight, 0.5))
        found = library(x, weight, 0.5, gradients=[gradient])
        torch.testing.assert_close(found, list(kernel.vjp((x, weight, 0.5), gradient)[:2]))
    for args, gradients, reason in [
        ((x, weight[:32], 0.5), [], "not exported for these|weight must be"),
        (
            (x[:1], weight, 0.5),
            [],
            r"x must have the shape \[2 or more, 2 or more\], not \[1, 64\]",
        ),
        ((x, weight, 0.5), [gradient[:8]], r"gradient 0 must have the shape \[40, 64\]"),
        ((x, weight, 0.5), [gradient] * 2, "takes 1 gradients, not 2"),
    ]:
        with pytest.raises(library.Refused, match=reason):
            library(*args, gradients=gradients)


@native
def test_a_backward_of_several_returns(backend, exported, randn):
    @deuteron.kernel
    def kernel(x):
        out = torch.empty_like(x)
        for t in dl.tile(x.size(0)):
            out[t] = x[t] * 2
        other = out if x[0].item() > 1 else out.clone()
        if x[0].item() > 2:
            return out
        return other

    library, gradient = exported(kernel, (meta(8),), backward=True), randn(8)
    for level in (0.5, 1.5, 2.5):
        x = torch.full_like(gradient, level)
        torch.testing.assert_close(library(x, gradients=[gradient]), [gradient * 2])


@native
def test_host_code_variants_and_wrong_arguments(backend, exported, randn):
    @deuteron.kernel
    def busy(new, pair, count, negate: dl.constexpr, mode="plain"):
        assert count >= 0, f"count is {count}"
        step = math.sqrt(count) + 7 // (count - 10) + count.bit_length()
        for i in range(count % 3):
            for t in dl.tile(new.size(0)):
                new[t, :] = new[t, :] + i + step
        out = torch.zeros([2, *new.shape], device=new.device)
        if new[0, 0].item() > 100:
            return out[0]
        for t in dl.tile(new.size(0)):
            out[1, t, :] = (-new[t, :] if negate else new[t, :]) + pair[0][None, :] * pair[1]
        return out[1].T, new

    examples = [(meta(4, 8), (meta(8), 1.0), 1, negate) for negate in (False, True)]
    library = exported(busy, *examples, (meta(5, 8), (meta(8), 1.0), 1, True))
    assert (
        "(const Tensor& new_, const Tensor& pair_0, double pair_1, int64_t count" in library.header
    )
    row = randn(8)
    for x, count, negate in [
        (randn(4, 8), 2, False),
        (randn(5, 8), 4, True),
        (randn(4, 8) + 999, 0, True),
    ]:
        twin = x.clone()
        found, wanted = (
            library(x, (row, 0.25), count, negate),
            busy(twin, (row, 0.25), count, negate),
        )
        torch.testing.assert_close([*found, x], [*tensors_in(wanted), twin], rtol=0, atol=0)

    x = randn(4, 8)
    for first, second, count, reason in [
        (x, row, -1, r"test_export.py:\d+: .*count is -1"),
        (x, row, 10, r"test_export.py:\d+: division by zero"),
        (randn(5, 8), row, 1, "negate must be 1"),
        (randn(4, 9), row, 1, r"new_ must have the shape \[4, 8\], not \[4, 9\]"),
        (randn(32), row, 1, r"new_ must have the shape \[4, 8\], not \[32\]"),
        (randn(8, 4).T, row, 1, r"must have the strides \[8, 1\], not \[1, 4\]"),
        (x.double(), row, 1, "new_ must be of float32"),
        (x, randn(9)[1:], 1, "pair_0 must lie at a multiple of 16 bytes"),
        (x, x[1], 1, "new_ and pair_0 must not overlap"),
        *[(x, row.cpu(), 1, "must be on an NVIDIA GPU")] * (backend.device == "cuda"),
    ]:
        with pytest.raises(library.Refused, match=reason):
            library(first, (second, 0.25), count, False)


def test_code_for_a_gpu_is_exported_without_one(tmp_path):
    half = torch.empty(256, 256, dtype=torch.half, device="meta")
    header, library = deuteron.export(ops.gemm, [(half, half)], tmp_path, target="sm_90a")
    with open(header) as text, open(library, "rb") as code:
        assert "for sm_90a" in text.read() and code.read().count(b"\x7fELF") >= 2


TABLE = torch.ones(3, 3, device="meta")


def inverts(x):
    y = torch.linalg.inv(x)
    for t in dl.tile(x.size()):
        x[t] = y[t]


def captures(x):
    for t in dl.tile(x.size()):
        x[t] = TABLE[t]


def counts(x, n):
    for t in dl.tile(x.size()):
        x[t] = 1
    return n + 1


def passes_on(x):
    out = torch.empty_like(x)
    for t in dl.tile(x.size()):
        out[t] = x[t]
    return out, x.T


def applies(x, function, options):
    for t in dl.tile(x.size()):
        x[t] = function(x[t]) - options["a"] / options["b"]


def scaled(factor, **options):
    return meta(3, 3), lambda x: x * factor, options


@pytest.mark.parametrize(
    ("function", "examples", "options", "message", "source"),
    [
        (inverts, [(meta(3, 3),)], {}, "needs Python", "y = torch.linalg.inv(x)"),
        (captures, [(meta(3, 3),)], {}, "captures the tensor TABLE", "def captures(x):"),
        (counts, [(meta(3, 3), 1)], {}, "only tensors", "return n + 1"),
        (counts, [(meta(3, 3), 1), (meta(3, 3), 1.5)], {}, "differ in more", "def counts(x, n):"),
        (
            applies,
            [scaled(2, a=1, b=2), scaled(2, b=2, a=1)],
            {},
            "differ in more",
            "def applies(x, function, options):",
        ),
        (
            applies,
            [scaled(2, a=1, b=2), scaled(3, a=1, b=2)],
            {},
            "differ in more",
            "def applies(x, function, options):",
        ),
        (passes_on, [(meta(3, 3),)], {"backward": True}, "returns an argument", "return out, x.T"),
        (passes_on, [(meta(3, 3),)], {"name": "a b"}, "cannot name a C", "def passes_on(x):"),
        (passes_on, [(meta(3, 3),)], {"target": "tpu"}, "no target", "def passes_on(x):"),
        (passes_on, (meta(3, 3),), {}, "a list of tuples", ""),
    ],
)
def test_refusals(tmp_path, function, examples, options, message, source):
    kernel = deuteron.kernel(function, ignore_warnings="TensorOperationInWrapper")
    with pytest.raises(deuteron.Error, match=message) as caught:
        deuteron.export(kernel, examples, tmp_path, **options)
    assert (caught.value.source or "").strip() == source and not list(tmp_path.iterdir())
