"""Triton functions made from text, for `dl.triton_kernel` and `dl.inline_triton`."""

from __future__ import annotations

import ast
import hashlib
import linecache
import textwrap
import weakref
from types import FunctionType, ModuleType
from typing import Any

from .protocol import Refusal

_ABSENT = object()
_made: weakref.WeakKeyDictionary[FunctionType, dict[object, _Snippet]] = weakref.WeakKeyDictionary()


def define(
    adapter: ModuleType, scope: FunctionType, kind: str, text: str, parameters: tuple[str, ...]
) -> Any:
    """The function that `text` is, or names. It sees the globals and the closure of `scope`."""
    if kind == "definition" and text.isidentifier():
        return _named(scope, text)
    made = _made.setdefault(scope, {})
    key = (kind, text, parameters)
    if key not in made:
        if kind == "definition":
            made[key] = _Snippet(adapter, scope, textwrap.dedent(text), "triton_kernel")
        else:
            source = _inline_source(text, parameters, kind == "expression")
            made[key] = _Snippet(adapter, scope, source, "inline_triton")
    made[key].follow(scope)
    return made[key].entry


class _Snippet:
    def __init__(self, adapter: ModuleType, scope: FunctionType, source: str, caller: str) -> None:
        tree = _parse(source, caller)
        defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        if not defined:
            raise _misuse(caller, "finds no def in its source", "give a function, or its name")
        # Triton reads a function's text through `inspect`.
        path = f"<{caller} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        self._globals: dict[str, Any] = {"__name__": caller, **adapter.SCOPE}
        self._borrowed = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self.follow(scope)
        before = dict(self._globals)
        try:
            exec(compile(tree, path, "exec", dont_inherit=True), self._globals)
        except Exception as error:
            problem = f"cannot run its source: {type(error).__name__}: {error}"
            raise _misuse(caller, problem, "correct the text") from None
        self._borrowed -= {name for name, it in self._globals.items() if before.get(name) is not it}
        for name in defined:
            if isinstance(self._globals[name], FunctionType):
                self._globals[name] = adapter.jit(self._globals[name])
        self.entry = self._globals[defined[0]]

    def follow(self, scope: FunctionType) -> None:
        """Takes the present values of the names that it does not bind itself."""
        for name in self._borrowed:
            value = _look_up(scope, name)
            if value is not _ABSENT:
                self._globals[name] = value


def _misuse(caller: str, problem: str, advice: str) -> Refusal:
    return Refusal("argument", f"dl.{caller} {problem}", advice)


def _look_up(scope: FunctionType, name: str) -> Any:
    captured = scope.__code__.co_freevars
    if name in captured and scope.__closure__:
        return scope.__closure__[captured.index(name)].cell_contents
    return scope.__globals__.get(name, _ABSENT)


def _named(scope: FunctionType, name: str) -> Any:
    found = _look_up(scope, name)
    if found is _ABSENT:
        advice = "define it beside the kernel, or pass the function itself"
        raise _misuse("triton_kernel", f"finds no global named '{name}'", advice)
    return found


def _parse(text: str, caller: str) -> ast.Module:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        problem = f"is given source that is not Python: {error}"
        raise _misuse(caller, problem, "correct the text") from None
    if not tree.body:
        raise _misuse(caller, "is given no code", "write the Triton code in the string")
    return tree


def _inline_source(text: str, parameters: tuple[str, ...], has_result: bool) -> str:
    names = [f"_argument_{i}" for i in range(len(parameters))]
    holes = dict(zip(parameters, names, strict=True))
    positional = [name for hole, name in holes.items() if hole.isdigit()]
    try:
        filled = textwrap.dedent(text).format(*positional, **holes)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        given = ", ".join(f"{{{hole}}}" for hole in parameters) or "none"
        problem = f"cannot fill the placeholders of its source: {error}"
        advice = f"those of its arguments are {given}; write a plain brace twice"
        raise _misuse("inline_triton", problem, advice) from None
    body = _parse(filled, "inline_triton").body
    if has_result:
        if not isinstance(body[-1], ast.Expr):
            advice = "end it with its result, or pass output_like=None"
            raise _misuse("inline_triton", "needs an expression as its last statement", advice)
        body[-1] = ast.Return(body[-1].value)
    statements = textwrap.indent("\n".join(map(ast.unparse, body)), "    ")
    return f"def inline_triton({', '.join(names)}):\n{statements}\n"
