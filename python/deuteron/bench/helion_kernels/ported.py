"""Loads the source of `deuteron.ops` as a Helion program."""

import ast
import functools
import inspect
import linecache
import sys
from types import ModuleType
from typing import Any

from deuteron import ops


class _Porter(ast.NodeTransformer):
    """Swaps the imports, and drops the checks of arguments and the attached backwards.

    It also spells out the module's integers. Helion takes a global for a run-time value, and then
    uses no tensor descriptor for a tile of that size.
    """

    def __init__(self, module: ModuleType) -> None:
        self._integers = {name: it for name, it in vars(module).items() if type(it) is int}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_known = isinstance(node.ctx, ast.Load) and node.id in self._integers
        return ast.Constant(self._integers[node.id]) if is_known else node

    def visit_Import(self, node: ast.Import) -> ast.Import:
        for alias in node.names:
            if alias.name.partition(".")[0] == "deuteron":
                alias.asname = alias.asname or alias.name
                alias.name = alias.name.replace("deuteron", "helion")
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.Pass:
        return ast.Pass()

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Pass() if ast.unparse(node).lstrip("_").startswith("check_") else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_backward = any(ast.unparse(it).endswith(".backward") for it in node.decorator_list)
        return ast.Pass() if is_backward else self.generic_visit(node)


@functools.cache
def _ported_module(name: str) -> ModuleType:
    ours = sys.modules[name]
    source = ast.unparse(_Porter(ours).visit(ast.parse(inspect.getsource(ours))))
    module = ModuleType(f"{name}_in_helion")
    module.__package__, module.__file__ = ops.__name__, f"<{module.__name__}>"
    # Helion reads a kernel's source through `inspect`, and its code imports the kernel's module.
    lines = source.splitlines(keepends=True)
    linecache.cache[module.__file__] = len(source), None, lines, module.__file__
    sys.modules[module.__name__] = module
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def ported(name: str) -> Any:
    """The `helion.Kernel` that has the source of our operator of that name."""
    return getattr(_ported_module(getattr(ops, name).__module__), name)
