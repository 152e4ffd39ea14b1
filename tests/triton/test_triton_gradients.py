"""Imported code is differentiated with the kernel round it."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import deuteron
import deuteron.language as dl
from deuteron.bench.triton_kernels import pointer_gemm


def assert_same_gradients(kernel, reference, *args, **tolerances):
    args = [x.requires_grad_() for x in args]
    out, expected = kernel(*args), reference(*args)
    upstream = torch.randn_like(expected)
    assert_close(out, expected, **tolerances)
    gradients = [
        torch.autograd.grad(y, args, upstream, materialize_grads=True) for y in (out, expected)
    ]
    assert_close(*gradients, **tolerances)


@triton.jit
def gate(a, b):
    return tl.maximum(a, b) * tl.sigmoid(a) + tl.minimum(b, 0.5)


def test_a_function_on_tiles(randn):
    @deuteron.kernel
    def kernel(a, b):
        out = torch.empty_like(a)
        for i, j in dl.tile(a.shape):
            out[i, j] = gate(a[i, j], b[None, j]) * dl.inline_triton("tl.exp({0})", (b[j],), b[j])
        return out

    def reference(a, b):
        return (torch.maximum(a, b) * a.sigmoid() + b.clamp(max=0.5)) * b.exp()

    assert_same_gradients(kernel, reference, randn(13, 21), randn(21))


@triton.jit
def weighted_softmax(x, weight, out, n, stride):
    i = tl.arange(0, 32)
    row = tl.load(x + tl.program_id(0) * stride + i, i < n, float("-inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * n + i, e / tl.sum(e) * tl.load(weight + i, i < n), i < n)


@pytest.mark.parametrize("detaches", [False, True])
def test_a_launch_through_pointers(randn, detaches):
    @deuteron.kernel
    def kernel(x, weight):
        out = x.new_empty(x.shape)
        w = weight.detach() if detaches else weight
        weighted_softmax[(x.size(0),)](x, w, out, x.size(1), x.stride(0))
        return out

    def reference(x, weight):
        return x.softmax(1) * (weight.detach() if detaches else weight)

    assert_same_gradients(kernel, reference, randn(5, 30)[:, :21], randn(21))


def test_a_gemm_whose_pointers_advance(randn):
    @deuteron.kernel
    def kernel(a, b):
        (m, k), n = a.shape, b.size(1)
        out = a.new_empty(m, n)
        grid = (dl.cdiv(m, 32) * dl.cdiv(n, 32),)
        pointer_gemm._gemm[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), 32, 32, 32, 8)
        return out

    a, b = randn(40, 72, dtype=torch.float16), randn(72, 48, dtype=torch.float16)
    assert_same_gradients(kernel, torch.matmul, a, b, atol=3e-2, rtol=1e-2)


@triton.jit
def copy_either(a, b, out):
    source = a if tl.program_id(0) == 0 else b
    tl.store(out + tl.program_id(0), tl.load(source))


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_what_would_lose_a_gradient_is_refused(randn):
    @deuteron.kernel
    def kernel(a, b):
        out = a.new_empty(2)
        copy_either[(2,)](a, b, out)
        return out

    a, b = randn(1).requires_grad_(), randn(1)
    out = kernel(a, b)
    assert_close(out, torch.cat([a, b]))
    with pytest.raises(deuteron.Error, match="no gradient can follow a tensor of pointers"):
        out.sum().backward()
    with pytest.raises(deuteron.Error, match="overlaps itself, and Triton code reads its memory"):
        kernel(a.expand(3), b).sum().backward()


@triton.jit
def add_squares(x, total):
    value = tl.load(x + tl.program_id(0), volatile=True)
    tl.atomic_add(total, value * value)


def test_a_volatile_load_of_what_nobody_writes(randn):
    @deuteron.kernel
    def kernel(x):
        total = x.new_zeros(1)
        add_squares[(x.size(0),)](x, total)
        return total

    assert_same_gradients(kernel, lambda x: x.square().sum(0, keepdim=True), randn(5))
