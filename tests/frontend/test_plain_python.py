"""Containers and called functions. Most checks compare a function, inlined, with Python's run."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import typing

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as hl

GAIN = 3
TABLE = {1: 0.5, torch.float32: 2.0, ("a", 2): 4.0}
EVEN = slice(0, None, 2)
Pair = collections.namedtuple("Pair", "low high", defaults=[7])


class Mode(enum.Enum):
    PLAIN = "plain"
    NEGATED = "negated"


class Moments(typing.NamedTuple):
    total: torch.Tensor
    count: int = 2

    def mean(self):
        return self.total / self.count


@dataclasses.dataclass
class Affine:
    scale: typing.Any
    shift: typing.Any = 1.0
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.shift = self.shift * 2

    def __call__(self, v):
        return v * self.scale + self.shift

    @property
    def slope(self):
        return self.scale

    @staticmethod
    def halve(v):
        return v / 2

    @classmethod
    def identity(cls):
        return cls(1, shift=0)


class Running:
    def __init__(self, start):
        self.total = start

    def add(self, v):
        self.total += v
        return self

    def __getitem__(self, power):
        return self.total**power


def lists(v):
    items = [v, v + 1]
    alias = items
    items.append(v * 2)
    items.extend(v + k for k in range(2))
    items.insert(-1, -v)
    items += [v * v]
    items[1:3] = [v * 5]
    del items[0]
    last = items.pop()
    items.reverse()
    first, *middle, final = alias
    a = b = [3, 1, 2, 1]
    a.remove(1)
    a.sort(reverse=True)
    return last, first, sum(middle), final, b[0], b.index(2), b.count(1), len(alias[EVEN])


def dicts(v):
    named = {"a": v, **{k: v * k for k in (1, 2)}, 2.0: -v}
    named["b"] = named.get("b", 4) + named.pop("a")
    named.setdefault(1, 9)
    named.update({3: 1}, c=2)
    del named[3]
    alias = named
    alias |= {"d": 5}
    merged = dict(zip("xy", (1, 2), strict=True)) | dict(y=5)
    found = TABLE[1] + TABLE[v.dtype] + TABLE["a", 2]
    weights = sum(n * value for n, (_, value) in enumerate(named.items(), 1))
    return weights, sum(merged.values()), found, "c" in named, 3 in named, len(named.keys())


def iterators(v):
    def powers(n):
        for k in range(n):
            yield v**k
        yield from (1, 2)

    order = sorted([(2, "b"), (1, "z"), (2, "a")])
    return (
        *map(operator.mul, [v, 2], reversed([3, v])),
        *sorted([3, -5, 4], key=abs, reverse=True),
        *filter(lambda k: k % 2, range(4)),
        functools.reduce(torch.maximum, [-v, v * v], v),
        sum(powers(3)),
        sum(a * 10 + b for a, b in itertools.product(range(2), (3, 4))),
        sum(itertools.chain.from_iterable([[1], [2, 3]])) + sum(itertools.chain([1], (2,))),
        *itertools.accumulate([v, v, 1]),
        *[b - a for a, b in itertools.pairwise([1, 4, 9])],
        order[1][1] == "a",
        max([1, -4], key=abs) + min([], default=3),
        next(k for k in range(9) if k > 4),
        sum([last := k * 2 for k in range(3)]) + last,
        len({GAIN, 2, 3.0}) + len({k % 2 for k in range(5)}) + len(range(1, 10, 4)) + range(5)[-2],
        (1, 2) < (1, 3) <= (1, 3, 0),
    )


def strings(v, mode="  Fast_GELU "):
    name = mode.strip().lower()
    return (
        name.startswith(("slow", "fast")),
        name.endswith("relu"),
        name.split("_")[1] == name.removeprefix("fast_") == name[-4:],
        "-".join(name.upper().split("_")).replace("-", "") == "FASTGELU",
        name.find("gelu") + name.count("_") + len("ab" * 3) + int("12"),
        "{} {k:>3}".format(1, k=2) == "%d %3s" % (1, 2) == f"{1} {2:>{GAIN}}",  # noqa: UP031, UP032
        "12".isdigit() and repr("a") == "'a'" and "a" < "b",
        getattr(torch, name.split("_")[0].replace("fast", "tanh"))(v),
    )


def objects(v):
    pair, moments = Pair(v), Moments(count=4, total=v)
    affine = Affine(v)
    affine.history.append(2)
    return (
        pair.low + pair._replace(high=1).high + pair._asdict()["high"] + len(pair._fields),
        moments.mean(),
        affine(3) + affine.slope + affine.halve(v) + Affine.identity()(v) + affine.history[0],
        Running(1).add(v).add(2)[2],
        isinstance(pair, Pair) and isinstance(pair, tuple) and not isinstance(affine, Running),
        isinstance(v.dtype, torch.dtype) and isinstance({}, dict) and type(GAIN) is int,
        hasattr(v, "shape") and not hasattr(affine, "bias") and getattr(pair, "middle", True),
        callable(affine) and callable(torch.exp) and not callable(v),
        Mode.PLAIN != Mode.NEGATED and Mode.PLAIN.value == "plain",
    )


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def weighted(v, /, *more, gain=2, **named):
    return (v + sum(more) + sum(named.values())) * gain


@functools.cache
def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


def functions(v):
    global GAIN
    import math as m

    from torch.nn import functional

    @doubled
    def inner(w, k=GAIN):
        return w * k

    up, down = (lambda w: w + 1), (lambda w: w - 1)
    late = [lambda k=k: k for k in range(3)]
    size, count = 1, 0
    while size < 20:
        size, count = size * 2, count + 1
    for step in range(3):
        size += step
    with torch.no_grad(), contextlib.nullcontext():
        scaled = functools.partial(weighted, v, gain=5)(1, 2, v=3, gain=4)
    return (
        scaled,
        inner(v) + up(v) * down(v) + late[1]() + fibonacci(7),
        functional.silu(v) + torch.Tensor.abs(v) + operator.neg(v),
        (10, 20, 30, 40, 50, 60)[count] + size + step,
        m.gcd(12, 18) + m.lcm(4, 6) + m.factorial(4) + m.log10(1000) + m.atan2(1, 2),
        math.isinf(-math.inf) and math.isfinite(1) and not math.isnan(2.0),
    )


def cases(v):
    def pick(key):
        match key:
            case "add" | "plus":
                return v + 1
            case (a, 2) if a > 1:
                return v * a
            case None:
                return v
            case Mode.NEGATED:
                return -v
            case _:
                return v * 0

    return [pick(key) for key in ("plus", (3, 2), (1, 2), None, Mode.NEGATED, 5)]


def everything(v):
    return [x for f in (lists, dicts, iterators, strings, objects, functions, cases) for x in f(v)]


def test_plain_python_means_what_it_does_in_python(backend, randn):
    @deuteron.kernel
    def tabulate(x, count):
        out = x.new_empty([count, x.size(0)])
        for t in hl.tile(x.size(0)):
            for i, result in enumerate(everything(x[t])):
                out[i, t] = result
        return out

    x = randn(5)
    wanted = torch.stack([torch.zeros_like(x) + result for result in everything(x)])
    assert_close(tabulate(x, len(wanted)), wanted)


def test_callables_as_arguments(backend, randn):
    @deuteron.kernel
    def apply(x, functions):
        out = x.new_empty([len(functions), x.size(0)])
        for t in hl.tile(x.size(0)):
            for i, function in enumerate(functions):
                out[i, t] = function(x[t])
        return out

    affine = Affine(2.0)
    functions = [
        torch.sigmoid,
        operator.neg,
        affine,
        affine.__call__,
        Affine.halve,
        functools.partial(torch.clamp, min=-0.5),
        functools.partial(weighted, gain=3),
        torch.nn.ReLU(),
        torch.fx.symbolic_trace(lambda v: torch.relu(v - 1).exp() * 2),
        torch.ops.aten.tanh.default,
    ]
    x = randn(9)
    for affine.scale in (2.0, -1.0):
        assert_close(apply(x, functions), torch.stack([f(x) for f in functions]))


def test_containers_of_tensors_as_arguments(backend, randn):
    @deuteron.kernel
    def combine(tensors, weights, moments, affine):
        outs = []
        for k in range(len(tensors)):
            outs.append(torch.empty_like(tensors[k]))
        for t in hl.tile(tensors[0].size(0)):
            state = Moments(moments.total[t], 0)
            for _ in range(moments.count):
                state = Moments(state.total * affine.scale[t], state.count + 1)
            for k, (x, out) in enumerate(zip(tensors, outs, strict=True)):
                out[t] = x[t] * weights[k][t] + state.mean()
        return {"outs": outs}

    a, b, c = randn(7), randn(7), randn(7)
    outs = combine([a, b], {0: b, 1: c}, Moments(c, 2), Affine(a))["outs"]
    assert_close(outs, [a * b + c * a * a / 2, b * c + c * a * a / 2])


def classify(row, key, limit):
    if key < 0:
        return -row, 0
    for k in range(limit):
        for j in range(k):
            if k * j == key:
                return row * k, j
    if key > 50:
        row = row.sum()
        if key > 60:
            return row.expand(8), -1
        return row.expand(8) + 1, -2
    return row, -3


def test_returns_under_run_time_branches_and_loops(backend, randn):
    def mark(marks, i, key):
        if key % 2 == 0:
            return
        marks[i] = 1

    @deuteron.kernel
    def route(x, keys, limit):
        out, codes, marks = torch.empty_like(x), torch.empty_like(keys), torch.zeros_like(keys)
        for i in hl.grid(x.size(0)):
            out[i, :], codes[i] = classify(x[i, :], keys[i], limit)
            mark(marks, i, keys[i])
        return out, codes, marks

    x, keys = randn(6, 8), torch.tensor([-1, 12, 7, 55, 61, 0], device=backend.device)
    out, codes, marks = route(x, keys, 7)
    wanted = [classify(row, key, 7) for row, key in zip(x, keys.tolist(), strict=True)]
    assert_close(out, torch.stack([row for row, _ in wanted]))
    assert codes.tolist() == [code for _, code in wanted]
    assert_close(marks, keys % 2)


def test_in_place_methods_rebind(backend, randn):
    @deuteron.kernel
    def bump(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            v, parts = x[t], [x[t]]
            v.mul_(2).add_(1)
            parts[0].clamp_(min=0)
            torch.nn.functional.relu(v, inplace=True)
            out[t] = v + parts[0]
        return out

    x = randn(9)
    assert_close(bump(x), (x * 2 + 1).relu() + x.relu())


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.filterwarnings("ignore:.*PyTorch runs this")
def test_python_takes_over_a_host_function_that_cannot_be_inlined(backend, randn):
    def parse(text):
        try:
            return float(text)
        except ValueError:
            return 1.0

    @deuteron.kernel
    def scale(x, text):
        gain = parse(text)
        with torch.no_grad():
            x.sin_()
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] * gain
        return out

    x = randn(4)
    wanted = x.sin() * 2.5
    assert_close(scale(x, "2.5"), wanted)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_sets_compare_as_sets(backend):
    @deuteron.kernel
    def compare(x, s):
        for t in hl.tile(4):
            x[t] = 1
        return {1, 2} == {2, 1}, {2} <= {1, 2}, {1, 2} < {2, 1}, {3} > {1}, s == {"b", "a"}

    assert compare(torch.zeros(4), {"a", "b"}) == (True, True, False, False, True)
    assert not compare(torch.zeros(4), tuple({"a", "b"}))[-1]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_isinstance_refuses_a_class_that_the_call_hides(backend):
    @deuteron.kernel
    def is_a(x, value, classes):
        for _ in hl.grid(0):
            pass
        return isinstance(value, classes)

    x, mode = torch.ones(3), enum.IntEnum("Mode", "A")
    for plain, special, cls in [
        (1, mode.A, mode),
        (1.0, np.float32(1), np.floating),
        ((2,), torch.Size([2]), torch.Size),
        ({"a": 1}, collections.OrderedDict(a=1), collections.OrderedDict),
        (torch.ones(3), np.ones(3, np.float32), np.ndarray),
    ]:
        assert not is_a(x, plain, cls)
        assert is_a(x, special, (cls, type(plain)))
        with pytest.raises(deuteron.Error, match="cannot tell whether"):
            is_a(x, special, cls)
