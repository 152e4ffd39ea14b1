"""Corners of Python in device code. Each function must give what it gives when Python runs it."""

import dataclasses
import math
import typing

import pytest
import torch

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@deuteron.kernel
def tabulate(function, x, out):
    for i in dl.grid(x.size(0)):
        for k, result in enumerate(function(x[i], i)):
            out[i, k] = result
    return out


def check(function):
    """`function` takes a tensor and an int, both known only at run time, and gives several."""
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    wanted = [[float(result) for result in function(x[i].clone(), i)] for i in range(len(x))]
    out = torch.empty(len(x), len(wanted[0]), dtype=torch.float64)
    assert tabulate(function, x, out).tolist() == wanted


@dataclasses.dataclass
class Complex:
    re: typing.Any
    im: typing.Any

    def __add__(self, other):
        if not isinstance(other, Complex):
            return NotImplemented
        return Complex(self.re + other.re, self.im + other.im)

    def __rmul__(self, factor):
        return Complex(self.re * factor, self.im * factor)

    def __neg__(self):
        return -1 * self


class Point(typing.NamedTuple):
    x: typing.Any
    y: typing.Any

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __radd__(self, other):
        return self.y

    def __lt__(self, other):
        return self.y < other.y


class Bag:
    def __init__(self, *items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        yield from self.items

    def __setitem__(self, index, item):
        self.items[index] = item

    def __iadd__(self, item):
        self.items.append(item)
        return self

    @property
    def first(self):
        return self.items[0]

    @first.setter
    def first(self, item):
        self[0] = item


def test_special_methods_are_called(backend):
    def function(v, i):
        z = -(Complex(v, 1) + 2 * Complex(i, v))
        z += z
        point = Point(v, 1) + Point(2, i)
        bag = alias = Bag(1, 2)
        bag += v
        bag.first = 7
        return (
            *(z.re, z.im, *point, z + point, Point(1, i) < Point(2, 2), Point(1, 3) > Point(2, i)),
            *(*alias, len(bag), bool(Bag()), 2 in bag),
            *(Complex(i, 1) == Complex(2, 1), Bag() == Bag(), bag != alias, z == point),
        )

    check(function)


@pytest.mark.parametrize("misuse", [lambda z: z * 2, len, list, lambda z: z + (1,)])  # noqa: RUF005
def test_an_object_is_no_tuple(backend, misuse):
    with pytest.raises(deuteron.Error, match="an instance of"):
        tabulate(lambda v, i: [misuse(Complex(v, i))], torch.ones(1), torch.ones(1, 1))


def test_a_branch_cannot_choose_among_classes(backend):
    class Conjugate(Complex):
        def __neg__(self):
            return self

    def function(v, i):
        return [(-(Complex(v, 1) if i > 1 else Conjugate(v, 1))).re]

    with pytest.raises(deuteron.Error, match="differs through a run-time branch"):
        check(function)


def test_identity(backend):
    def function(v, i):
        late, own = i > 1, [v]
        match late, i > 2:
            case True, False:
                kind = 1
            case _:
                kind = 2
        alias, twin = own, [v]
        return late is True, late is not False, kind, own is alias, own is twin

    check(function)


def test_only_a_pattern_that_matches_binds(backend):
    def function(v, i):
        small = other = 7
        match i:
            case 1 | 2 as small:
                pass
        match i, 3 - i:
            case (0, other) | (other, 0):
                pass
        return small, other

    check(function)


def test_loops_follow_lists_and_iterators(backend):
    def function(v, i):
        work = [8]
        for size in work:
            if size > 1:
                work.append(size // 2)
        items, products = iter([v, 2, 3, 4, 5, 6]), []
        for item in items:
            products.append(item * next(items))
        pairs = zip(*[(size + 1 for size in work)] * 2, strict=True)
        return *work, *products, *[a * b for a, b in pairs]

    check(function)


def test_a_jump_does_not_hide_a_variable_without_one_value(backend):
    def function(v, i):
        for _ in range(2):
            if i > 1:
                if i > 2:
                    v = v.double()
                break
            v = v + 1
        return [v]

    def sometimes(v, i):
        for _ in range(2):
            if i > 2:
                if i > 0:
                    last = 9
                break
            last = 2
        return [last]

    with pytest.raises(deuteron.Error, match="'v' differs"):
        check(function)
    with pytest.raises(deuteron.Error, match="'last' has no value on some paths"):
        check(sometimes)


def test_numbers_keep_64_bits(backend):
    def function(v, i):
        carried = i
        for _ in range(i):
            carried *= 100_000
        merged = i * 2_000_000_000 if i > 1 else i
        third = i / 3 if i > 1 else i / 7
        rounded = int((i + 97) * 0.29), math.ceil((i + 2**24) / 1), int(math.log10(i + 998))
        return carried, merged, third, float(i + 2**24), *rounded

    check(function)


def test_math_does_not_compute_in_half_precision(backend):
    check(
        lambda v, i: [
            math.exp2(v.half() + 20),
            math.pow(2, v.half() + 20),
            math.log(v.half() + 2) > 1.0986124,
        ]
    )


def test_cdiv_of_unsigned_tensors(backend):
    out = tabulate(lambda v, i: [dl.cdiv(v, 2)], torch.tensor([0, 3, 255]).byte(), torch.ones(3, 1))
    assert out.flatten().tolist() == [0, 2, 128]


def test_bounds_do_not_wrap(backend):
    def least(v, i):
        best = 2**31
        for k in range(i):
            best = min(best, v.int() - k)
        return [best]

    def clamped(v, i):
        return v.clamp(-1, 256), v.char().clamp(-128, 128), v.int().clamp(max=2**31)

    assert tabulate(least, torch.tensor([5, 5, 5]), torch.ones(3, 1)).tolist() == [
        [2**31],
        [5],
        [4],
    ]
    assert tabulate(clamped, torch.tensor([5]).byte(), torch.ones(1, 3)).tolist() == [[5, 5, 5]]


def test_keys_compare_as_a_set(backend):
    check(lambda v, i: [{"a": v, "b": i}.keys() == {"b", "a"}])


@pytest.mark.filterwarnings("ignore:.*PyTorch runs this")
def test_python_takes_over_a_function_with_its_iterator_unused(backend):
    def total(sizes):
        result = 0
        for size in sizes:
            result += size
        try:
            return result
        finally:
            pass

    @deuteron.kernel
    def fill(x):
        value = total(size + 1 for size in x.shape)
        for t in dl.tile(x.size(0)):
            x[t] = value
        return x

    assert fill(torch.zeros(2)).tolist() == [3, 3]


def test_a_range_counts_down_from_a_byte(backend):
    def function(v, i):
        total = 0
        for k in range(v.byte(), -3, -2):
            total = total * 10 + k
        return [total]

    check(function)


def test_an_update_that_is_meant_for_another_name_warns(backend):
    def bump(total):
        total += 1

    def function(v, i):
        bump(v)
        for part in [v]:
            part.mul_(2).add_(1)
        for read in [v]:
            read += 1
            v = read
        return [v]

    with pytest.warns(deuteron.exc.LostUpdate) as caught:
        tabulate(function, torch.ones(1), torch.ones(1, 1))
    assert [str(warning.message).split("'")[1] for warning in caught] == ["total", "part"]


def test_objects_stay_shared(backend):
    def function(v, i):
        z = Complex(v, 1)
        state = z, 0
        for k in range(i):
            state = z, k
        stack = [Complex(0, 0), z]
        stack.pop().re += 1
        return state[0].re, state[1], len(stack)

    check(function)
