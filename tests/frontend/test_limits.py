"""What the Python subset refuses, and the limits on what it unrolls."""

import runpy
import textwrap

import pytest
import torch

import deuteron

TEMPLATE = """\
import collections.abc, dataclasses, functools, itertools, math, torch
import deuteron, deuteron.language as dl
from deuteron.autotuner import *

Pair = collections.namedtuple("Pair", "a b")
sourceless = eval("lambda v: v")

@deuteron.kernel
def kernel(x, n):
    out = torch.empty_like(x)
{host}
    for i, j in dl.tile(x.shape):
        v = x[i, j]
{device}
        out[i, j] = v
    return out
"""

# The line at fault is the last one, unless another ends in "#".
DEVICE = [
    ("loop", "takes loaded lengths", "for k in dl.jagged_tile(x): pass"),
    ("loop", "another enclosing tile", "for k in dl.jagged_tile(x[i, :].int()): pass"),
    ("type", "the lengths must be integers", "for k in dl.jagged_tile(v): pass"),
    ("loop", "never ends", "while True: v = v + 1"),
    ("loop", "at least one bound", "for k in dl.tile([]): pass"),
    ("loop", "step cannot be 0", "len(range(0, 1, 0))"),
    ("argument", "step cannot be 0", "dl.arange(0, 1, 0)"),
    ("host-code", "dl.barrier belongs in host code", "dl.barrier()"),
    ("type", "key must be known at compile time", "{i.begin: 1}"),
    ("index", "no key 'b'", "{'a': 1}['b']"),
    ("index", "step cannot be 0", "(1, 2)[::0]"),
    ("index", "3 is not in this sequence", "(1, 2).index(3)"),
    ("type", "'-' does not apply", "(1,) - (2,)"),
    ("type", "have no order", "'a' < (1,)"),
    ("type", "would change only a copy", "x[i, j].add_(1)"),
    ("type", "takes only constants", "math.gcd(i.begin, 4)"),
    ("unsupported", "dict cannot be changed here", "d = {}\nif v.sum() > 0: d[1] = 2"),
    ("unsupported", "source of", "sourceless(v)"),
    ("unsupported", "'size' of a tile", "i.size"),
    ("unsupported", "global name 'Pair'", "def f():\n  global Pair\n  Pair = 1 #\nf()"),
    ("unsupported", "captured name 'v'", "def f():\n  nonlocal v\n  v = 1 #\nf()"),
    ("unsupported", "'try' is not", "try: pass #\nfinally: pass"),
    ("unsupported", "delete only names and items", "del v.shape"),
    ("unsupported", "this pattern", "match n: #\n  case int(): pass"),
    ("unsupported", "'yield' is not", "def f():\n  if v.sum() > 0: yield 1 #\nf()"),
    ("unsupported", "':=' in a comprehension", "[v.sum() > 0 and (w := True) for _ in (1,)]"),
    ("unsupported", "cannot tell whether", "isinstance(x, torch.nn.Parameter)"),
    ("unsupported", "only ASCII", "'\\xe9'.upper()"),
    ("name", "'no_such_module' cannot be imported", "import no_such_module"),
    ("assertion", "ValueError: no ?", "def f(): raise ValueError(f'no {n}') #\nf()"),
    ("argument", "given 'a' twice", "dict(a=1, **{'a': 2})"),
    ("argument", "lacks the argument 'b'", "Pair(1)"),
    ("argument", "no use for the argument 'c'", "Pair(1, 2, c=3)"),
    ("argument", "no field 'c'", "Pair(1, 2)._replace(c=3)"),
    ("argument", "too many arguments", "(lambda: 1)(2)"),
    ("argument", "no use for the argument 'k'", "(lambda: 1)(k=2)"),
    ("argument", "differ in length", "zip((1,), (), strict=True)"),
    ("argument", "sequence is empty", "max(())"),
    ("argument", "sequence is empty", "functools.reduce(max, ())"),
    ("argument", "no more items", "next(iter(()))"),
    ("argument", "does not fit its values", "'%d %d' % 1"),
    ("argument", "does not fit its values", "'{} {}'.format(1)"),
    ("argument", "to look for is empty", "'a'.split('')"),
    ("argument", "'x' is not an int", "int('x')"),
]

HOST = [
    ("loop", "stands inside a dl.tile loop", "for k in dl.jagged_tile(n): pass"),
    ("loop", "never ends", "while True: pass"),
    ("loop", "step cannot be 0", "for k in range(0, 4, n - 3): pass"),
    ("host-code", "outside the domain of acos", "math.acos(2)"),
    ("host-code", "does not fit in 64 bits", "x[:: 2**62, :][:: 2**62]"),
    ("type", "needs a fragment", "dl.register_tunable('k', 3)"),
    ("argument", "cannot be at least 0", "dl.register_block_size(0, 4)"),
]


def nest(depth, header, body):
    lines = [" " * k + line for k in range(depth) for line in header.format(k=k).splitlines()]
    return "\n".join([*lines, " " * depth + body])


TOO_MUCH = {
    "nested unrolls": ("steps", nest(3, "for _ in dl.static_range(4096):", "pass")),
    "comprehensions": ("steps", "[0 for a in range(4096) for b in range(4096) if a < 0]"),
    "a tree of calls": ("steps", "def f(k): return k and f(k - 1) + f(k - 1)\nf(40)"),
    "operations": (
        "operations",
        "for _ in dl.static_range(4096): v = " + "v.sigmoid() + " * 7 + "v",
    ),
    "a long list": ("cannot hold more", "[0] * 10**12"),
    "a long string": ("cannot hold more", "'ab' * 10**12"),
    "a doubling list": ("cannot hold more", "s = [0]\nfor _ in dl.static_range(64): s = s + s"),
    "a doubling string": ("cannot hold more", "s = 'a'\nfor _ in dl.static_range(64): s += s"),
    "a doubling tuple": ("cannot hold more", "s = 0\nfor _ in dl.static_range(30): s = (s, s)"),
    "a product": ("cannot hold more", "itertools.product(range(100), repeat=9)"),
    "a deep tuple": ("nested more than 32", "s = 0\nfor _ in dl.static_range(99): s = (s,)"),
    "a large dict": ("1024 keys", "{k: k for k in range(2000)}"),
    "deep loops": ("loops are nested", nest(2, "for _ in dl.grid([n] * 20):", "pass")),
    "deep expressions": ("500 deep", "def f(k): return " + "-" * 30 + "f(k)\nf(1)"),
}


def compiled(tmp_path, host="", device=""):
    path = tmp_path / "kernel.py"
    indented = {"host": textwrap.indent(host, " " * 4), "device": textwrap.indent(device, " " * 8)}
    path.write_text(TEMPLATE.format(**indented))
    return runpy.run_path(str(path))["kernel"].bind((torch.zeros(4, 6), 3)).to_code("ir")


@pytest.mark.parametrize(
    ("where", "code", "cause", "text"),
    [pytest.param("device", *case, id=case[1]) for case in DEVICE]
    + [pytest.param("host", *case, id=case[1]) for case in HOST],
)
def test_refusal(tmp_path, where, code, cause, text):
    with pytest.raises(deuteron.Error) as caught:
        compiled(tmp_path, **{where: text})
    lines = text.splitlines()
    at_fault = next((line for line in lines if line.endswith("#")), lines[-1])
    assert (caught.value.code, caught.value.source.strip()) == (code, at_fault.strip())
    assert cause in str(caught.value)


@pytest.mark.parametrize("name", TOO_MUCH)
def test_limit(tmp_path, name):
    cause, text = TOO_MUCH[name]
    with pytest.raises(deuteron.Error, match=cause) as caught:
        compiled(tmp_path, device=text)
    assert caught.value.code == "limit"


@pytest.mark.parametrize(
    "header",
    [
        "s{k} = 0.0\nfor _ in range(n):",
        "s{k} = 0.0\nwhile v.sum() > {k}:",
    ],
)
def test_nested_loops_stay_within_the_limit_on_steps(tmp_path, header):
    body = "; ".join(f"s{k} = s{k} + v" for k in range(18)) + "; v = v * 0.5"
    assert compiled(tmp_path, device=nest(18, header, body)).count(" for ") == 18


def test_a_number_may_be_doubled_again_and_again(tmp_path):
    doubling = "for _ in dl.static_range(60): {0} = {0} + {0} - n"

    device = "k = n\n" + doubling.format("k") + "\nv = v + k"
    assert len(compiled(tmp_path, doubling.format("n"), device)) < 20_000


def test_a_branch_costs_nothing_for_variables_that_it_does_not_name(tmp_path):
    names = "\n".join(f"w{k} = {k}" for k in range(3000))
    branches = "if n > 1: v = v + 1\n" * 400
    assert "store" in compiled(tmp_path, device=f"{names}\n{branches}")


def test_only_plain_functions_are_compiled():
    async def later(v):
        return v

    @deuteron.kernel
    def apply(x, function):
        for t in deuteron.language.tile(x.size(0)):
            x[t] = function(x[t])

    x = torch.zeros(4)
    with pytest.raises(deuteron.Error, match="only a plain def"):
        apply(x, later)
    with pytest.raises(deuteron.Error, match="one kernel cannot call another"):
        apply(x, apply)
    with pytest.raises(deuteron.Error, match="not a lambda"):
        deuteron.kernel(lambda x: x)(x)


def test_a_numeric_tunable_takes_no_string():
    @deuteron.kernel(config=deuteron.Config(kind="half"))
    def fill(x):
        kind = deuteron.language.register_tunable("kind", deuteron.autotuner.BooleanFragment())
        for t in deuteron.language.tile(x.size(0)):
            x[t] = kind

    with pytest.raises(deuteron.Error, match="'kind'") as caught:
        fill(torch.zeros(4))
    assert caught.value.code == "config"
