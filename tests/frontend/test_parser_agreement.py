"""The parser gives CPython's tree: the same structure, literal values and positions.

With `-rP`, pytest prints how many functions were compared.
"""

import ast
import inspect
import linecache
import sys
import sysconfig
import tokenize
from collections import Counter
from pathlib import Path
from types import CellType, CodeType, FunctionType

import pytest

from deuteron._core import _syntax_tree
from deuteron._source import find_source

from .cpython_tree import Converter, difference

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")

ROOT = Path(__file__).parents[2]
SHARES = 4  # So that several workers can read the standard library.

RARE_SYNTAX = r'''
x = 1if a else 0x_fFor 0b1and 0o7, 1_0.0_1e+1_0, 1..real, 1.e1, 00, 0_0, 1e999, 1e-999, 5e-324, 09.5
x = -9223372036854775808, -0x8000000000000000, 9223372036854775807, 2**64, 18446744073709551616, 1J
x = '\N{GREEK SMALL LETTER MU}\ud800\U0001F600\777\0\8\
', R'\'\N{x}', rb'\x', u"""a""b\"""", "" '' "", """"""
x = f'{a!r:>{w}.{p}f}{{{b}}}', f'{a = }{b=!s}{c=:3}{d:}', f'{a:"^9}', f"{a != b}{a<=b}{(c:=1)}"
x = f'{c:=5}', f''
x = '' f'a' 'b' rf'\{a}\n' '{c}', f'\N{DIGIT ONE}{(lambda: 1)()}{a,}{ {1: 2}[1] }{f"{a}"}'
x = f"""{
    a
}{'#'}{yield}"""
ﬁ = µ.ǆ(ª=变量)
x[*a], x[*a, b], x[a:=1], x[::], x[a:b:, ...], x[()] = *a, *b
f(a for a in b), f(*a or b, c=1, *d, **e), f((a for a in b), c), f(a := 1), {**a | b}, {a := 1}
lambda a, /, b=1, *, c, d=2, **e: (yield), lambda *a,: 0
del a, (b, c), [d]; del e,; del (f);
(a): int = yield b
a = b, = [*c] = not -d ** -await e < f is not g not in h
for a, in b, *c: pass
else: pass
while a := b: continue
with (a as b, c,): pass
with (a, b): pass
with (a, b) as c, (d): pass
with (a).b as [c, *d]: pass
with (): pass
with (a := b): pass
with (a for a in b): pass
with (*a, b): pass
with (yield): pass
try: pass
except* (A, B) as e: raise C from e
finally: pass;
@a := b
@c[0].d
async def f(*a: *b) -> (c):
    async with a as b: [c async for c in d if e if f for g in h]
    async for a in b: return *a, b
@a
class A(B, *c, metaclass=D): global a, b
import a.b as c, d; from ... import *; from .a.b import (c as d, e,); from . . import a
match = type = case = _ = match(a)[b]
match[a]: int
match a, *b:
    case -1 | 1 + 2j | "a" "b" | b"c" | None | a.b if c: pass
    case [a, *_] | (b, *c) | () | [] as d: pass
    case {1: (a as b), **c}, A(d, e=[f]): pass
    case [a], [b]: pass
    case (a): pass
if a:
	b = 1 + \
2
# far left
		# far right
elif d: pass
else:
  \
     c
  if e: pass
'''

RARE_SYNTAX_OF_3_12 = r"""
type A[T: int, *U, **V] = list[T]
def f[T: (int, str)](a: T): pass
class A[T](B): pass
x = f"{a["b"]}{"\n".join(c)}{f"{f"{d}"}"}{a:{b:{c}}}{*a, b}", f'{
    a  # A comment, with a ' and a }.
    =!r}'
"""


def definitions(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if inner.co_flags & inspect.CO_NEWLOCALS and inner.co_name[0] != "<":
                yield inner
            yield from definitions(inner)


def compare(path, text):
    converter = Converter(text)
    theirs = converter.block(ast.parse(text).body)
    assert difference(_syntax_tree(str(path), text, 1), theirs) is None, path
    return converter


def compare_file(path, counts):
    """Compares the whole file, and then each function as a kernel's source is found."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
        module = compile(text, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # CPython's own tests hold some that it refuses.
        return
    converter = compare(path, text)
    counts["files"] += 1
    counts.update({f"refused by name: {name}": n for name, n in converter.literals.items()})
    for code in definitions(module):
        theirs = converter.functions.get((code.co_firstlineno, code.co_name))
        if theirs is None:  # The code of a type alias or of a bound.
            continue
        cells = tuple(CellType() for _ in code.co_freevars)
        source = find_source(FunctionType(code, {}, closure=cells))
        assert source is not None, code
        ours = _syntax_tree(source.path, source.text, source.first_line)[3][0]
        assert difference(ours, theirs) is None, code
        counts["functions agreed"] += 1
    linecache.clearcache()


def compare_files(paths):
    counts = Counter()
    for path in paths:
        compare_file(path, counts)
    print(dict(counts))
    return counts["functions agreed"]


def test_the_repository():
    folders = ("benchmarks", "examples", "python", "tests")
    assert compare_files(path for name in folders for path in (ROOT / name).rglob("*.py")) > 500


@pytest.mark.parametrize("share", range(SHARES))
def test_the_standard_library(share):
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test"}
    paths = [p for p in sorted(root.rglob("*.py")) if p.relative_to(root).parts[0] not in left_out]
    assert compare_files(paths[share::SHARES]) > 1000


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
def test_rare_syntax(newline):
    text = RARE_SYNTAX + (RARE_SYNTAX_OF_3_12 if sys.version_info >= (3, 12) else "")
    compare("rare.py", text.replace("\n", newline))


def test_the_syntax_of_3_12_parses_under_any_python():
    statements = _syntax_tree("rare.py", RARE_SYNTAX_OF_3_12, 1)[3]
    assert [kind for kind, *_ in statements] == ["TypeAlias", "Def", "Class", "Assign"]


@pytest.mark.parametrize("other", ["a - 1", "a + 1.0", "a + 2", "b + 1", "a +  1", "(a + 1)"])
def test_the_comparison_sees_a_difference(other):
    theirs = Converter(other).block(ast.parse(other).body)
    assert difference(_syntax_tree("a.py", "a + 1", 1), theirs)
