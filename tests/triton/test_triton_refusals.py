"""Each misuse of Triton code is an error with its cause and the line at fault."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import deuteron
import deuteron.language as dl
from deuteron import exc

TEMPLATE = """\
import numpy, torch, triton, triton.language as tl, deuteron, deuteron.language as dl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def copy(x, out, n: tl.int32 = 4, BLOCK: tl.constexpr = 4):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n), i < n * tl.num_programs(0))

@triton.jit
def double(v):
    return 2 * v

@triton.jit
def mean(v):
    return tl.sum(v) / v.shape[0]

@triton.jit
def broken(v):
    return double(v) + missing

@triton.jit
def elsewhere(x):
    return x + 1

hooked = triton.autotune([triton.Config({{"BLOCK": 4}}, pre_hook=print)], [])(copy)
backwards = numpy.zeros(8, numpy.float32)[::-1]

@deuteron.kernel
def kernel(x, lengths):
    out = torch.empty_like(x)
    {host}
    for i in dl.tile(x.size(0), block_size=4):
        v = x[i, 0]
        {device}
    return out
"""

HOST = {
    "copy[(1,)](x)": "copy is given no value for 'out'",
    "copy[(1,)](x, out, 4, 4, 0)": "copy takes 4 arguments, but is given 5",
    "copy[(1,)](x, out, block=4)": "copy has no parameter named 'block'",
    "copy[(1,)](x, out, x=x)": "copy is given two values for 'x'",
    "copy[1, 1, 1, 1](x, out)": "a grid must be one to three integers, not 4",
    "copy[(-1,)](x, out)": "a grid cannot have the size -1",
    "copy[(1,)](x, out, 2**40)": "'n' has the type int32, which cannot hold 1099511627776",
    "copy[(1,)](x, out, 0.5)": "the argument 'n' must be an integer",
    "copy[(1,)](x, out, BLOCK=x)": "the constexpr 'BLOCK' must be a number",
    "copy[(1,)](x, out, BLOCK=3)": "Triton cannot compile copy: .*power of 2",
    "copy[(1,)](x.as_strided([4], [-1]), out)": "the size 4 and the stride -1",
    "copy[(1,)](backwards, out)": "backwards has a negative stride",
    "copy(x, out, 4)": "copy needs a grid or a program's ids here",
    "hooked[(1,)](x, out)": "cannot run the pre_hook in a config of copy",
    "copy[(1,)](TensorDescriptor(x, [4], [6, 1], [4]), out)": "'x' needs a size, a stride",
}
DEVICE = {
    "double(v, v)": "double takes 1 arguments, but is given 2",
    "double(1, 2)": "double takes 1 arguments, but is given 2",
    "double()": "double is given no value for 'v'",
    "broken(v)": "Triton cannot compile broken: .*missing is not defined",
    "elsewhere(x)": "cannot return pointer",
    "mean(x[0, :])": "powers of two for sizes, but 'v' has the size 6",
    "copy(x, out)": "copy asks which program it is, but is called as a function",
    "copy[i.id](x, out)": "copy asks for the size of its grid",
    "copy[i.id](v, out)": "'x' of a program must be a scalar or a host tensor",
    "copy[v](x, out)": "a program's id or a grid's size must be an integer",
    "for j in dl.jagged_tile(lengths[i]): mean(x[i, j])": "'v' is jagged or reshaped",
}
INVALID_USAGE = {
    "dl.inline_triton('{1}', (v,), v)": "cannot fill the placeholders",
    "dl.inline_triton('{a} + {b}', {'a': v}, v)": "cannot fill the placeholders of its source: 'b'",
    "dl.inline_triton('{0', (v,), v)": "cannot fill the placeholders",
    "dl.inline_triton(' # nothing', (v,), v)": "is given no code",
    "dl.inline_triton('{0} +', (v,), v)": "is not Python",
    "dl.inline_triton('y = {0}', (v,), v)": "needs an expression as its last statement",
    "dl.inline_triton(double, (v,), v)": "takes its source as a string",
    "dl.inline_triton('{0}', v, v)": "takes a tuple, a list or a dict of arguments",
    "dl.inline_triton('{0}', (v,), 3)": "takes a tensor, a sequence of tensors or None",
    "dl.inline_triton('{0}', (v,), [])": "takes a tensor, a sequence of tensors or None",
    "dl.inline_triton('{0}', (v,), (v, v))": "gives 1 results, but output_like has 2",
    "dl.inline_triton('{0}, {0}', (v,), v)": "gives a tuple",
    "dl.inline_triton('{0} > 0', (v,), v)": "gives .*bool.* but output_like is .*float32",
    "dl.inline_triton('tl.sum({0})', (v,), v)": r"but output_like is .* \[i\]",
    "dl.triton_kernel('nothing', (v,), v)": "finds no global named 'nothing'",
    "dl.triton_kernel('y = 1', (v,), v)": "finds no def in its source",
    "dl.triton_kernel('def f(v: unknown): pass', (v,), v)": "cannot run its source: NameError",
    "dl.triton_kernel(torch.exp, (v,), v)": "takes a @triton.jit function",
}


@pytest.mark.parametrize("line", HOST | DEVICE | INVALID_USAGE)
def test_misuse_in_a_kernel(line, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(
        TEMPLATE.format(
            **{"host": "pass", "device": "pass"} | {"host" if line in HOST else "device": line}
        )
    )
    with pytest.raises(exc.InvalidAPIUsage if line in INVALID_USAGE else deuteron.Error) as caught:
        runpy.run_path(str(path))["kernel"](torch.zeros(8, 6), torch.ones(8, dtype=torch.int32))
    assert re.search((HOST | DEVICE | INVALID_USAGE)[line], str(caught.value))
    assert caught.value.source.strip() == line
    if line.startswith("broken"):
        assert "kernel.py:19:1: note: return double(v) + missing" in str(caught.value)


@triton.jit
def scaled_product(a, out, n, STEP: tl.constexpr = 1):
    i = tl.arange(0, 32)
    tile = tl.load(a + STEP * i[:, None] * 32 + i[None, :])
    product = tl.dot_scaled(tile, None, "bf16", tile, None, "bf16")
    tl.store(out + i, tl.sum(product, 0))


def test_misuse_of_a_plain_launch():
    x = torch.zeros(32, 32, dtype=torch.bfloat16)
    launch = deuteron.from_triton(scaled_product)
    for attempt, words in (
        (lambda: launch[(1,)](x, x), "is given no value for 'n'"),
        (lambda: launch[(1,)](x, x, 1, 2, 3), "takes 4 arguments, but is given 5"),
        (lambda: launch[(1,)](x, x, 1, a=x), "is given two values for 'a'"),
        (lambda: launch[(1,)](x, x, 1, warps=2), "has no parameter named 'warps'"),
        (lambda: launch[(1,)](x, x, 1, "text"), "Triton cannot compile scaled_product"),
        (lambda: launch[(1,)](x, x, 2**64), "does not fit in 64 bits"),
        (lambda: launch[(1,)](x.view(torch.uint8).numpy()[::-1], x, 1), "has a negative stride"),
        (lambda: launch(x, x, 1), "needs a grid"),
    ):
        with pytest.raises(deuteron.Error, match=words) as caught:
            attempt()
        assert caught.value.source.startswith("def scaled_product")
    with pytest.raises(deuteron.Error, match=r"op 'tt\.dot_scaled' is not supported") as caught:
        launch[(1,)](x, x, 1)
    assert "tl.dot_scaled" in caught.value.source
    with pytest.raises(deuteron.Error, match="takes a Triton kernel, not a builtin_function"):
        deuteron.from_triton(print)


def test_a_partial_tile_is_not_sorted():
    @deuteron.kernel
    def kernel(x):
        for i in dl.tile(x.size(0), block_size=8):
            x[i] = dl.inline_triton("tl.sort({0})", (x[i],), x[i])

    with pytest.raises(
        deuteron.Error, match="sorts or flips a tile whose last lanes may be masked"
    ):
        kernel(torch.ones(6))


def test_a_missing_triton_is_named(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("""\
import sys
sys.modules["triton"] = None
import numpy as np, deuteron, deuteron.language as dl

@deuteron.kernel
def kernel(x):
    for i in dl.tile(x.shape[0]):
        x[i] = dl.inline_triton("{0}", (x[i],), x[i])

kernel(np.zeros(4))
""")
    child = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert "kernel.py:8:16: error[unsupported]: Triton is not installed" in child.stderr
