"""Finding the source text of a function. `inspect` would do, at many times the cost."""

import linecache
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ._bytecode import compiles_to, essence, may_be_rewritten
from ._core import count_definition_lines
from ._errors import Error, make_error

# Their functions are the compiler's to know or to refuse, never to inline. Only PyTorch's
# activation modules are inlined, down to the functions that they call.
_LIBRARIES = ("torch", "numpy", "triton")


class Source(NamedTuple):
    path: str
    text: str
    first_line: int
    lambda_column: int = 0  # In bytes, from 1. A lambda ends the text.


def find_source(function: FunctionType) -> Source | None:
    """None if there is no source, or if it is no longer the one that the function came from."""
    module = str(function.__globals__.get("__name__"))
    if module.partition(".")[0] in _LIBRARIES and module != "torch.nn.modules.activation":
        return None
    # The cached lines are the right ones if the file was edited since, and the wrong ones if it was
    # reloaded too. Only bytecode can tell which.
    if not may_be_rewritten(function) and (source := _find_in_line_cache(function)):
        return source
    linecache.checkcache(function.__code__.co_filename)
    return _find_in_line_cache(function)


def _find_in_line_cache(function: FunctionType) -> Source | None:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and hasattr(linecache, "_getlines_from_code"):
        lines = linecache._getlines_from_code(code)  # The prompt of Python 3.13 and later.
    if not lines and code.co_filename.startswith("<eval_with_key>"):
        # torch.fx registers its text with linecache, which refuses a name that ends in "<lambda>".
        loader = getattr(sys.modules.get("torch.fx.graph_module"), "_loader", None)
        lines = ((loader and loader.get_source(code.co_filename)) or "").splitlines(keepends=True)
    if not 0 < code.co_firstlineno <= len(lines):
        return None
    source = _find_lambda(code, lines) if code.co_name == "<lambda>" else _find_def(code, lines)
    if source is None or may_be_rewritten(function):
        return source
    text = source.text
    if source.lambda_column:
        text = f" ({text.encode()[source.lambda_column - 1 :].decode()})"
    return source if compiles_to(function, text, lines) else None


def name_of(value: object) -> str:
    """What an error should call an object."""
    if isinstance(value, ModuleType):
        return value.__name__
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "memory_format"):
        return str(value)
    name = getattr(value, "__name__", None)
    if not isinstance(name, str):
        return f"an object of type {type(value).__name__}"
    module = str(getattr(value, "__module__", None))
    return f"{module}.{name}" if module.partition(".")[0] in (*_LIBRARIES, "math") else name


def _find_def(code: CodeType, lines: list[str]) -> Source | None:
    first = code.co_firstlineno
    rest = lines[first - 1 :]
    text = "".join(rest[: count_definition_lines("".join(rest))])
    # A file that was edited after its import may have anything at these lines. Python normalises
    # names that are not ASCII, so those may be spelt otherwise.
    header = f"def{code.co_name}" if code.co_name.isascii() else "def"
    is_ours = text.lstrip().startswith(("@", "def", "async")) and header in "".join(
        text.replace("\\\n", " ").split()
    )
    return Source(code.co_filename, text, first) if is_ours else None


def _find_lambda(code: CodeType, lines: list[str]) -> Source | None:
    """Several may share a line: ours is the innermost whose body holds all of the bytecode."""
    import ast

    spans = [
        ((line, column), (last, end_column))
        for line, last, column, end_column in code.co_positions()
        if line and last and column is not None and end_column
    ]
    try:
        nodes = ast.walk(ast.parse("".join(lines)))
    except SyntaxError:
        return None
    found = [
        node
        for node in nodes
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and all(
            (node.body.lineno, node.body.col_offset) <= begin
            and end <= (node.body.end_lineno, node.body.end_col_offset)
            for begin, end in spans
        )
    ]
    if not spans:
        # Python 3.12 gives a constant body no position. Any lambda that compiles alike will do.
        found = [
            node
            for node in found
            for other in compile(ast.Expression(node), "", "eval").co_consts
            if isinstance(other, CodeType) and essence(other) == essence(code)
        ]
    if not found:
        return None
    node = found[-1]
    own = lines[node.lineno - 1 : node.end_lineno]
    own[-1] = own[-1].encode()[: node.end_col_offset].decode()
    return Source(code.co_filename, "".join(own), node.lineno, node.col_offset + 1)


def error_at(function: Any, code: str, problem: str, advice: str) -> Error:
    """An error at the first line of `function`, if it has one."""
    defined = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    if defined is None:
        return make_error(code, problem, advice)
    file, line = defined.co_filename, defined.co_firstlineno
    source = linecache.getline(file, line).rstrip()
    error = make_error(code, f"{problem}\n{source}".rstrip(), advice)
    error.args = (f"{file}:{line}: {error}",)
    error.file, error.line, error.source = file, line, source
    return error
