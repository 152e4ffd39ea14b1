"""Finding the text of a function."""

import runpy

import pytest

from deuteron._source import find_source

DEFS = {
    "decorated": "@(lambda f: f)\n@(\n lambda f: f\n)\ndef f(x):\n    return x\n",
    "closing bracket": "def f(x):\n    y = (\n        x\n)\n",
    "dead code": "def f(x):\n    return x\n\n# why\n    if False:\n        pass\n",
    "unindented string": 'def f(x):\n    return """\nend\n"""\n',
    "only a docstring": 'def f(\n    x,\n):\n    """Nothing."""\n',
    "one line": "def f(x): return 'é'\n",
    "tabs": "def f(x):\n\tif x:\n\t\treturn 1\n",
}


def load(tmp_path, text, **options):
    path = tmp_path / "module.py"
    path.write_text(text, **{"encoding": "utf-8", **options})
    return runpy.run_path(str(path))


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize("text", DEFS.values(), ids=DEFS)
def test_a_def_is_found_whole_and_alone(tmp_path, text, options):
    source = find_source(load(tmp_path, f"a = 1\n{text}\n# other\nb = 2\n", **options)["f"])
    assert (source.text, source.first_line) == (text, 2)


def test_lambdas_that_share_a_line_are_told_apart(tmp_path):
    texts = ["lambda x: (x + 1)", "lambda: 'é'", "lambda x: lambda y: [x,\n y]"]
    functions = load(tmp_path, f"fs = [{', '.join(texts)}]\n")["fs"]
    for function, text in zip(
        [*functions, functions[2](0)], [*texts, "lambda y: [x,\n y]"], strict=True
    ):
        source = find_source(function)
        assert source.text.encode()[source.lambda_column - 1 :].decode() == text


def test_a_function_that_has_moved_since_its_import_is_not_mistaken(tmp_path):
    function = load(tmp_path, "def f(x):\n    return x\n")["f"]
    load(tmp_path, "def g(x):\n    return -x\ndef f(x):\n    return x\n")
    assert find_source(function) is None
