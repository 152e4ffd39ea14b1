"""How a file is saved and laid out changes nothing; and the limits on a function's source."""

import re
import runpy
import time

import pytest
import torch

import deuteron
from deuteron._core import _syntax_tree

PLAIN = """\
import torch
import deuteron
import deuteron.language as dl

gain = 3.0
twice = lambda value: value * 2


def shift(value, by=1.0):
    return value + by


@deuteron.kernel
def kernel(x, mode="café"):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        v = x[t] * gain
        if mode == "caf\\xe9":
            v = twice(v)
        out[t] = shift(v, by=5.0)
    return out
"""


def edit(*pairs):
    text = PLAIN
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text.encode()


def rename(old, *spellings):
    """Each use takes the next spelling."""
    turns = iter(spellings * 9)
    return re.sub(rf"\b{old}\b", lambda _: next(turns), PLAIN).encode()


DOCSTRING = '''"""A \\N{DEGREE SIGN}, a 'quote', a # and a {.

def not_this():
\\t"""'''

FORMS = {
    "plain": PLAIN.encode(),
    "tabs": edit(("    ", "\t")),
    "one space": edit(("    ", " ")),
    "CRLF": edit(("\n", "\r\n")),
    "CR": edit(("\n", "\r")),
    "mixed endings": edit((":\n", ":\r\n"), ("gain\n", "gain\r")),
    "no last newline": PLAIN.rstrip().encode(),
    "trailing blanks": edit(("\n", " \t\n   \n")),
    "BOM": PLAIN.encode("utf-8-sig"),
    "coding cookie": f"# -*- coding: latin-1 -*-\n{PLAIN}".encode("latin-1"),
    "form feeds": edit(("\n@", "\n\f\n@"), ("    for", "\f\n\f    for"), ("* gain", "*\fgain")),
    "separators in a comment": edit(("* gain", "* gain  # \u2028 \x85 \x1c \v v = 0")),
    "comments": edit(
        ("        v = x", "# left\n                  # right \\\n  # between\n        v = x"),
        ("kernel\ndef", "kernel  # (\n\n# '\ndef"),
    ),
    "docstrings": edit(
        ('é"):\n', f'é"):\n    {DOCSTRING}\n'),
        ("1.0):\n", f"1.0):\n    {DOCSTRING}\n"),
        ("0)):\n", f"0)):\n        {DOCSTRING}\n        ...\n"),
    ),
    "annotations": edit(
        ("import torch", "from __future__ import annotations\nimport torch"),
        ('(x, mode="café")', '(x: Missing[int, ...], /, mode: "str" = "café") -> a | b'),
        ("v = x", "unused: list[Missing]\n        v: torch.Tensor = x"),
    ),
    "semicolons": edit(("gain\n", "gain; pass;\n"), (":\n            v = tw", ": pass; v = tw")),
    "continuations": edit(
        ("* gain", "\\\n* \\\n  gain"),
        ("(v, by=5.0)", "(\nv,  # )\n\n by\n=5.0,\n)"),
        ("def kernel", "def \\\nkernel"),
        ("return out", "return \\\nout"),
    ),
    "brackets": edit(("for t in", "for (t) in"), ("v = x[t]", "(v) = ((x)[(t)])")),
    "spelt literals": edit(("5.0", "0_5.e0"), ('"caf\\xe9"', "'c' r'a' f'f' '''\\u00e9'''")),
    "a local beyond ASCII": rename("v", "变量"),
    "a kernel beyond ASCII": edit(("def kernel", "def noyau_é")) + "kernel = noyau_é".encode(),
    "a local spelt in two ways": rename("v", "\ufb01", "fi"),
    "a global that Python normalises": rename("gain", "\u00b5"),
    "a parameter that Python normalises": rename("x", "e\u0301"),
    "a keyword spelt in two ways": rename("by", "\u00b5", "\u03bc"),
    "a lambda after other letters": edit(("twice =", "é = 'ééé'; twice =")),
    "names of C++": edit(("out", "template"), ("gain", "int32_t"), ("mode", "this")),
    "dead code": edit(
        (
            "    return out\n",
            "    if False:\n"
            "        with a as b, c: import d\n"
            "        try: del e\n"
            "        except* F: raise\n"
            "        class G: h = {1j: b'', **i}\n"
            "        match j:\n"
            "            case [k, *_] if k: pass\n"
            "    return out\n"
            "    '''\nleft\n'''; [\n0]\n",
        )
    ),
}


def load(tmp_path, content):
    path = tmp_path / "saved.py"
    path.write_bytes(content)
    return runpy.run_path(str(path))["kernel"]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_changes_no_value(backend, tmp_path, form):
    x = torch.arange(5.0)
    assert torch.equal(load(tmp_path, FORMS[form])(x), x * 6 + 5)


@pytest.mark.parametrize("form", [name for name in FORMS if re.search("ASCII|C\\+|CRLF|sep", name)])
def test_names_and_lines_survive_in_generated_code(backend, tmp_path, form):
    x = torch.arange(5.0, device=backend.device)
    assert torch.equal(load(tmp_path, FORMS[form])(x), x * 6 + 5)


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_moves_no_error(tmp_path, form):
    content = FORMS[form].replace(b"dl.tile", b"dl.tyle")
    with pytest.raises(deuteron.Error, match="tyle") as caught:
        load(tmp_path, content).bind((torch.ones(5),)).to_code("ir")
    assert content.splitlines()[caught.value.line - 1].decode() == caught.value.source


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = (1,\n2", "this bracket is never closed"),
        ("a = 1]", "this bracket matches no opening one"),
        ("a = 'b\n'", "this string is never closed"),
        ("a = f'{b:'", "this field is never closed"),
        ("if a:\n    b\n  c", "this indentation matches no enclosing block"),
        ("a b", "expected the end of the line, not 'b'"),
        ("a = $", "this character has no meaning"),
        ("f() = 1", "this cannot be assigned to"),
        ("while a:\n    def f(): break", "this stands in no loop"),
        ("a = 012", "this number is malformed"),
    ],
)
def test_what_python_refuses_is_a_syntax_error(text, cause):
    with pytest.raises(SyntaxError):
        compile(text, "bad.py", "exec")
    with pytest.raises(deuteron.Error, match=rf"bad.py:\d+:\d+: error\[syntax\]: {cause}"):
        _syntax_tree("bad.py", text, 1)


def with_statement(statement):
    return edit(("v = x[t] * gain", f"v = x[t] * gain\n        {statement}"))


CHAINS = {
    "sum": lambda n: "v = v" + " + 0" * n,
    "methods": lambda n: "v = v" + ".abs()" * (n // 2),
    "signs": lambda n: "v = " + "--" * (n // 4) + "v",
    "calls": lambda n: "v = " + "abs(" * min(n // 2, 199) + "v" + ")" * min(n // 2, 199),
    "conditions": lambda n: "v = " + "0 if False else " * (n // 2) + "v",
    "elif": lambda n: "if False: pass" + "\n        elif False: pass" * (n // 2),
}


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("chain", CHAINS)
def test_code_within_the_limits_on_nesting_runs(backend, tmp_path, chain):
    x = torch.arange(5.0)
    assert torch.equal(load(tmp_path, with_statement(CHAINS[chain](380)))(x), x * 6 + 5)


@pytest.mark.parametrize("chain", [*CHAINS, "size"])
def test_code_past_a_limit_is_refused_within_a_second(tmp_path, chain):
    content = with_statement(CHAINS[chain](420) if chain in CHAINS else f"'{'a' * 2**20}'")
    kernel = load(tmp_path, content)
    start = time.process_time()
    with pytest.raises(deuteron.Error, match=r"nested more than|longer than") as caught:
        kernel.bind((torch.ones(5),)).to_code("ir")
    assert time.process_time() - start < 1
    assert caught.value.code == "limit"
