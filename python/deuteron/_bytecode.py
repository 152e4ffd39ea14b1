"""Telling whether a text is the source of a function, by compiling it again."""

import __future__

import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

_PLAIN_LOADERS = ("NoneType", "SourceFileLoader", "type", "zipimporter")


def essence(value: object) -> object:
    """What a code object, or one of its constants, does, wherever its source stood."""
    if isinstance(value, CodeType):
        names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, names, [essence(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def may_be_rewritten(function: FunctionType) -> bool:
    """Whether an import hook, such as pytest's, may have made other bytecode than Python would."""
    return type(function.__globals__.get("__loader__")).__name__ not in _PLAIN_LOADERS


def compiles_to(function: FunctionType, text: str, lines: list[str]) -> bool:
    """`text` is a def or a lambda among `lines`, those of a file or a notebook's cell."""
    code = function.__code__
    wanted = essence(code)
    if text[0].isspace():
        text = f"def enclosing({', '.join(code.co_freevars)}):\n{text}"
    # A call on an imported name has bytecode of its own, except where a notebook compiles the
    # import apart. The whole file settles the rest, but takes longer.
    imports = "".join(f"import {name}\n" for name in _module_names(function))
    return any(
        other.co_name == code.co_name and essence(other) == wanted
        for attempt in (imports + text, text)
        for other in _code_objects(attempt, code)
    ) or any(
        other.co_firstlineno == code.co_firstlineno and essence(other) == wanted
        for other in _code_objects("".join(lines), code)
    )


def _module_names(function: FunctionType) -> list[str]:
    scope = function.__globals__
    return [it for it in function.__code__.co_names if isinstance(scope.get(it), ModuleType)]


def _code_objects(text: str, like: CodeType) -> Iterator[CodeType]:
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given at the import.
            pending = [compile(text, like.co_filename, "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return
    while pending:
        code = pending.pop()
        yield code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
