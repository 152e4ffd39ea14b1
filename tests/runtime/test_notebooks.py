"""Kernels whose source is in no file, or no longer in its file."""

import doctest
import importlib.util
import linecache
import sys

import pytest
import torch

import deuteron
import deuteron.language as dl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]

IMPORTS = "import torch\nimport deuteron\nimport deuteron.language as dl\n"
HELPER = "def helper(v):\n    return torch.abs(v) + 1\n"
KERNEL = """\
@deuteron.kernel
def apply(x, extra=lambda v: v):
    out = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        out[t] = extra(helper(x[t])) * 2
    return out
"""
X = torch.tensor([-1.0, 2.0])


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs a cell in IPython, and gives its value."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.user_ns["x"] = X

    def run(text):
        outcome = shell.run_cell(text, store_history=True)
        outcome.raise_error()
        return outcome.result

    yield run
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_ipython(cell):
    cell(IMPORTS + HELPER)
    cell("%env SOME_MAGIC=1\n" + KERNEL)
    assert cell("apply(x).tolist()") == [4, 6]
    cell(HELPER.replace("+ 1", "+ 2").rstrip())
    assert cell("apply(x).tolist()") == [6, 8]
    cell("old = apply\n" + KERNEL.replace("* 2", "* 3"))
    assert cell("apply(x).tolist(), old(x, lambda v: -v).tolist()") == ([9, 12], [-6, -8])
    both = "[apply(x, f).tolist() for f in (lambda v: v * v, lambda v: torch.neg(v))]"
    assert cell(both) == [[27, 48], [-9, -12]]
    with pytest.raises(deuteron.Error, match="'typo' is not defined") as caught:
        cell(KERNEL.replace("* 2", "* typo") + "apply(x)")
    assert (caught.value.line, caught.value.source[-6:]) == (5, "* typo")


def test_doctest():
    def prompted(code):
        return ">>> " + code.rstrip().replace("\n", "\n... ") + "\n"

    text = (
        prompted(HELPER) + prompted(KERNEL) + ">>> apply(x, lambda v: -v).tolist()\n[-4.0, -6.0]\n"
    )
    names = {"torch": torch, "deuteron": deuteron, "dl": dl, "x": X}
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 3)


def test_exec_needs_the_line_cache(monkeypatch):
    text, names = IMPORTS + HELPER + KERNEL, {}
    with pytest.raises(deuteron.Error, match="the source of apply cannot be found"):
        exec(compile(text, "<generated>", "exec"), names)
    entry = (len(text), None, text.splitlines(keepends=True), "<generated>")
    monkeypatch.setitem(linecache.cache, "<generated>", entry)
    exec(compile(text, "<generated>", "exec"), names)
    assert names["apply"](X).tolist() == [4, 6]
    with pytest.raises(deuteron.Error, match=r"(?s)source.*extra\(helper"):
        names["apply"](X, eval("lambda v: v"))


def load(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))  # No stale bytecode, however fast the edits.
    return module


def test_an_edit_after_the_import_is_never_compiled(tmp_path):
    path, text = tmp_path / "edited.py", IMPORTS + HELPER + KERNEL
    module = load(path, text)
    path.write_text(text.replace("+ 1", "+ 50").replace("* 2", "* 70").replace("v: v", "v: -v"))
    assert module.apply(X).tolist() == [4, 6]

    linecache.checkcache()  # As printing any traceback does.
    with pytest.raises(deuteron.Error, match="source"):
        module.apply(X[:1])
    with pytest.raises(deuteron.Error, match="its file has changed since it was imported"):
        deuteron.kernel(module.apply.fn)
    assert load(path, text.replace("+ 1", "+ 3")).apply(X).tolist() == [8, 10]


def test_a_reloaded_helper_is_read_again(tmp_path):
    kernel = load(tmp_path / "kernel.py", IMPORTS + HELPER + KERNEL).apply
    for gain in (1, 10, 100):
        helpers = load(tmp_path / "helpers.py", f"scale = lambda v: v * {gain}\n")
        assert kernel(X, helpers.scale).tolist() == [4 * gain, 6 * gain]
