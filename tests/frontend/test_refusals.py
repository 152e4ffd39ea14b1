"""Each misuse of the language is an error with its code, its cause and the line at fault."""

import runpy
import textwrap

import pytest
import torch

import deuteron

TEMPLATE = """\
import fractions, math, torch, deuteron, deuteron.language as dl
ALIKE = fractions.Fraction(1, 2)
def forever(v):
    return forever(v)

def early(v):
    if v.sum() > 0:
        return v

@deuteron.kernel
def kernel(x, n):
    out = torch.empty_like(x)
{host}
    for i, j in dl.tile(x.shape):
        v = x[i, j]
{device}
    return out
"""

# The line at fault is the last one, unless another ends in "#".
DEVICE = [
    ("name", "'missing' is not defined", "v = missing"),
    ("name", "no attribute 'nothing'", "dl.nothing(v)"),
    ("name", "'w' has no value", "if n > 0:\n    w = v\nout[i, j] = w"),
    ("name", "index of a loop that has ended", "for k in range(2):\n    pass\nv = v + k"),
    ("unsupported", "'with' is not", "with x: pass"),
    ("unsupported", "an imaginary number", "v = v * 1j"),
    ("unsupported", "'torch.nonzero' is not", "torch.nonzero(v)"),
    ("unsupported", "several devices", "dl.remote_barrier()"),
    ("unsupported", "only to names and subscripts", "x.grad = v"),
    ("unsupported", "list cannot be changed here", "s = []\nfor k in range(2): s.append(k)"),
    ("unsupported", "cannot hold itself", "s = []; s.append([s])"),
    ("unsupported", "'is' cannot tell", "same = x is out"),
    ("argument", "does not support the argument 'out'", "torch.exp(v, out=v)"),
    ("argument", "lacks the argument 'other'", "torch.maximum(v)"),
    ("argument", "too many arguments", "v.exp(2)"),
    ("argument", "lacks the argument 'v'", "forever()"),
    ("argument", "'nine' is not a float", "v = v * float('nine')"),
    ("type", "what this call returns differs", "early(v)"),
    ("type", "an int beyond that dtype", "k = v.byte() if v.sum() > 0 else -1"),
    (
        "unsupported",
        "this list cannot be changed",
        "s = [v]\nwhile True:\n    if s: v = s.pop() #\n    if v.sum() > 0: break",
    ),
    ("type", "a tile is not a number", "v = v * i"),
    ("type", "cannot compute with the host tensor 'x'", "v = v + x"),
    ("type", "neither true nor false", "if v > 0: pass"),
    ("type", "needs integers or bools", "v = v & v"),
    ("type", "does not apply to bool tensors", "m = (v > 0) - (v > 1)"),
    ("type", "the condition must be bool", "torch.where(v, v, v)"),
    ("type", "cannot be changed in place", "v[:, :] = 0"),
    ("type", "needs floats", "v.int().mean(1)"),
    ("type", "cannot take int32", "v.int() @ v.int().T"),
    ("type", "known at compile time", "v.sum(i.begin)"),
    ("type", "an index must be an int", "x[i, 0.5]"),
    ("type", "2 values cannot be unpacked into 3", "a, b, c = v.shape"),
    ("type", "'v' differs round a loop", "for k in range(2): v = v.half()"),
    ("type", "'s' differs round a loop", "s = 0.0\nfor k in dl.tile(n): s = s + x[0, k]"),
    ("type", "'v' differs through a run-time branch", "if n: v = v.sum(0)\nout[i, j] = v"),
    ("shape", "[i, j] and [j, i] do not broadcast", "v + v.T"),
    ("shape", "[j, i] does not fit the shape [i, j]", "out[i, j] = v.T"),
    ("shape", "from -2 to 1, not 2", "v.sum(2)"),
    ("shape", "named twice", "v.sum([0, -2])"),
    ("shape", "size 0 has no maximum", "x[i, :0].amax(1)"),
    ("shape", "in another order", "v.reshape(j, i)"),
    ("shape", "sizes do not match", "v.reshape(i, j, 2)"),
    ("shape", "a constant, a tile or a block size", "dl.zeros([i.end])"),
    ("shape", "the size -1", "dl.zeros([-1])"),
    ("dot-shape", "inner dimensions differ", "dl.dot(v, v)"),
    ("dot-shape", "no matrix", "dl.dot(v, x[i, 0])"),
    ("index", "3 indices are too many", "x[i, j, 0]"),
    ("index", "holds integers, not bool", "x[v > 0]"),
    ("index", "the index -9 is outside", "x[i, -9]"),
    ("index", "must be positive", "x[i, ::-1]"),
    ("index", "length of this range", "x[i, : j.end]"),
    ("index", "outside a shape of length 2", "x.shape[2]"),
    ("loop", "a tile cannot be the bound", "for k in dl.tile(i): pass"),
    ("loop", "before its start", "for k in dl.tile(5, 2): pass"),
    ("loop", "step cannot be 0", "for k in range(0, 4, 0): pass"),
    ("loop", "must be positive, not 0", "for k in dl.tile(4, block_size=0): pass"),
    ("loop", "2 ends, but 1 block sizes", "for k in dl.tile([4, 4], block_size=[2]): pass"),
    ("limit", "too many to unroll", "for k in dl.static_range(10**9): pass"),
    ("loop", "'break' cannot end a top-level loop", "break"),
    ("assertion", "wrong dtype", "assert v.dtype == torch.half, 'wrong dtype'"),
    ("host-code", "cannot rebind the host variable 'n'", "n = 2"),
    ("host-code", "'return' belongs in host code", "return v"),
    ("host-code", "torch.empty belongs in host code", "torch.empty([4])"),
    ("host-code", "not decided at compile time", "assert i.begin >= 0"),
    ("loop", "needs at least one bound", "for k in dl.tile([]): pass"),
    ("argument", "a range's step cannot be 0", "dl.arange(0, 4, 0)"),
    ("argument", "is given 'input' twice", "torch.exp(v, input=v)"),
    ("argument", "this call has too many arguments", "forever(v, v)"),
    ("argument", "has no use for the argument 'w'", "forever(v, w=v)"),
    ("argument", "differ in length", "list(zip([1], [], strict=True))"),
    ("argument", "clamp needs min or max", "v.clamp()"),
    ("argument", "rounding_mode must be", "v.div(2, rounding_mode='up')"),
    ("argument", "approximate must be", "torch.nn.functional.gelu(v, approximate='fast')"),
    ("type", "to a negative power", "v.int() ** -1"),
    ("type", "must be a number or a tensor", "torch.stack([v, torch.int8])"),
    ("unsupported", "'nothing' of a device tensor", "v.nothing"),
    ("unsupported", "cannot be called in a kernel", "torch.Tensor(4)"),
    ("unsupported", "run-time parts cannot be compared", "f'{n}' == 'a'"),
    ("unsupported", "has its own ==", "ALIKE == 1"),
]

HOST = [
    ("host-code", "dl.zeros is not supported in host code", "dl.zeros([4])"),
    ("host-code", "division by zero", "k = 1 // (x.dim() - 2)"),
    ("host-code", "does not fit in 64 bits", "k = 2**70"),
    ("host-code", "outside the domain of sqrt", "k = math.sqrt(-1)"),
    ("host-code", "device code of an earlier loop", "for t in dl.tile(4): w = x[t, 0]\nk = w"),
    ("unsupported", "'x.t_' is not", "x.t_()"),
    ("type", "a tile cannot be unpacked", "for a, b in dl.tile(4, 6): pass"),
    ("type", "'x' differs round a host loop", "for k in range(n): x = x[None]"),
    ("shape", "24 elements cannot take the shape [5, -1]", "x.view(5, -1)"),
    ("shape", "do not allow this view", "x.T.view(-1)"),
    ("shape", "[4, 6] cannot expand to [3, 6]", "x.expand(n, 6)"),
    ("shape", "cannot have the size -3", "x.new_empty([-n])"),
    ("shape", "each of the 2 dimensions once", "x.permute(0, 0)"),
    ("index", "the index 4 is outside", "x[n + 1]"),
    ("device", "cannot use cuda", "torch.empty([1], device='cuda')"),
    ("assertion", "this assertion fails", "assert n > 3"),
    ("unsupported", "the format 's' is not supported for an int", "f'{n:s}'"),
    ("index", "3 elements from 2 on are outside", "x.narrow(0, 2, n)"),
    ("type", "one host tensor, or else another", "for _ in range(n): x = x.double()"),
    ("type", "must be a tuple, a list or a range", "max(x)"),
    ("shape", "add up to 3, not to 4", "x.split([1, 2])"),
    ("argument", "a block size cannot be at least", "dl.register_block_size(2**40, 4)"),
    ("index", "a slice's bounds are ints", "x[0.5:]"),
    ("index", "slice must be positive, not -3", "x[::-n]"),
    ("shape", "cannot expand to fewer dimensions", "x.expand(6)"),
    ("type", "a bitwise operator needs integers", "k = n & 0.5"),
    ("argument", "chunks must be positive", "x.chunk(0)"),
    (
        "loop",
        "share the block size 'b'",
        "b = dl.register_block_size(4)\nfor t in dl.tile([4, 4], block_size=[b, b]): pass",
    ),
]


def provoke(tmp_path, host="", device=""):
    path = tmp_path / "misuse.py"
    indented = {"host": textwrap.indent(host, " " * 4), "device": textwrap.indent(device, " " * 8)}
    path.write_text(TEMPLATE.format(**indented))
    with pytest.raises(deuteron.Error) as caught:
        runpy.run_path(str(path))["kernel"].bind((torch.zeros(4, 6), 3)).to_code("ir")
    assert caught.value.file == str(path)
    return caught.value


def check(error, code, cause, lines):
    at_fault = next((line for line in lines if line.endswith("#")), lines[-1])
    assert (error.code, error.source.strip()) == (code, at_fault.strip())
    assert cause in str(error)


@pytest.mark.parametrize(("code", "cause", "text"), DEVICE, ids=[case[1] for case in DEVICE])
def test_device_code(tmp_path, code, cause, text):
    check(provoke(tmp_path, device=text), code, cause, text.splitlines())


@pytest.mark.parametrize(("code", "cause", "text"), HOST, ids=[case[1] for case in HOST])
def test_host_code(tmp_path, code, cause, text):
    check(provoke(tmp_path, host=text), code, cause, text.splitlines())


def test_an_error_in_a_called_function_names_the_call(tmp_path):
    error = provoke(tmp_path, device="forever(v)")
    check(error, "limit", "nested too deeply", ["return forever(v)"])
    assert "misuse.py:16:9: note: in this call" in str(error)


async def later(v):
    return v


def test_a_kernel_and_what_it_calls_are_plain_functions():
    @deuteron.kernel
    def awaits(x):
        for t in deuteron.language.tile(x.size(0)):
            x[t] = later(x[t])

    with pytest.raises(deuteron.Error, match="only a plain def or a lambda"):
        awaits(torch.zeros(1))
    with pytest.raises(deuteron.Error, match="must be a def, not a lambda"):
        deuteron.kernel(lambda x: x)(torch.zeros(1))


def test_a_kernel_needs_device_code():
    @deuteron.kernel
    def idle(x):
        return x

    with pytest.raises(deuteron.Error, match="no device code"):
        idle(torch.zeros(1))


def test_int32_indices_cannot_be_forced_on_large_tensors():
    @deuteron.kernel(index_dtype=torch.int32)
    def clear(x):
        for t in deuteron.language.tile(x.size(0)):
            x[t] = 0

    with pytest.raises(deuteron.Error, match="too large for int32"):
        clear.bind((torch.empty(2**31, device="meta"),)).to_code("ir")


def test_the_language_works_only_in_kernels():
    with pytest.raises(deuteron.Error, match="outside a kernel"):
        deuteron.language.tile(4)
