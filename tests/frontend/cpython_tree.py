"""Puts CPython's syntax trees in the form of Deuteron's, which src/frontend/ast.h describes.

A node is (kind, value, span, children), and an absent one is None. A span is (line, column,
bytes). `ANY` stands where CPython keeps nothing to compare with.
"""

import ast
import itertools
import sys
from collections import Counter

OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mult": "*", "MatMult": "@", "Div": "/", "FloorDiv": "//"},
    **{"Mod": "%", "Pow": "**", "LShift": "<<", "RShift": ">>", "BitOr": "|", "BitXor": "^"},
    **{"BitAnd": "&", "Invert": "~", "Not": "not", "UAdd": "+", "USub": "-", "And": "and"},
    **{"Or": "or", "Eq": "==", "NotEq": "!=", "Lt": "<", "LtE": "<=", "Gt": ">", "GtE": ">="},
    **{"Is": "is", "IsNot": "is not", "In": "in", "NotIn": "not in"},
}

# Where the children are the same: our kind, our text, and CPython's fields.
PLAIN = {
    "Tuple": ("Tuple", "", "elts"),
    "List": ("List", "", "elts"),
    "Set": ("Set", "", "elts"),
    "Starred": ("Starred", "", "value"),
    "IfExp": ("Conditional", "", "test body orelse"),
    "NamedExpr": ("Named", "", "target value"),
    "Lambda": ("Lambda", "", "args body"),
    "Subscript": ("Subscript", "", "value slice"),
    "Slice": ("Slice", "", "lower upper step"),
    "ListComp": ("Comprehension", "list", "elt generators"),
    "SetComp": ("Comprehension", "set", "elt generators"),
    "GeneratorExp": ("Comprehension", "generator", "elt generators"),
    "Await": ("Await", "", "value"),
    "Yield": ("Yield", "", "value"),
    "YieldFrom": ("Yield", "from", "value"),
    "Expr": ("Expression", "", "value"),
    "Assign": ("Assign", "", "targets value"),
    "AnnAssign": ("Annotate", "", "target annotation value"),
    "If": ("If", "", "test {body} {orelse}"),
    "For": ("For", "", "target iter {body} {orelse}"),
    "While": ("While", "", "test {body} {orelse}"),
    "Return": ("Return", "", "value"),
    "Assert": ("Assert", "", "test msg"),
    "Raise": ("Raise", "", "exc cause"),
    "Pass": ("Pass", "", ""),
    "Break": ("Break", "", ""),
    "Continue": ("Continue", "", ""),
    "With": ("With", "with", "{body} items"),
    "withitem": ("WithItem", "", "context_expr optional_vars"),
    "Try": ("Try", "try", "{body} {orelse} {finalbody} handlers"),
    "TryStar": ("Try", "try*", "{body} {orelse} {finalbody} handlers"),
    "ExceptHandler": ("Handler", "", "type name {body}"),
    "Import": ("Import", "import", "names"),
    "Global": ("Global", "global", "names"),
    "Nonlocal": ("Nonlocal", "nonlocal", "names"),
    "TypeAlias": ("TypeAlias", "type", "name value"),
    "Match": ("Match", "match", "subject cases"),
    "match_case": ("Case", "", "pattern guard {body}"),
}

ANY = object()


def node(kind, value="", *children):
    return kind, value, ANY, list(children)


def operator(op):
    return OPERATORS[type(op).__name__]


def difference(ours, theirs):
    """The outermost nodes that differ, in words; or None."""
    if ours is None or theirs is None:
        return None if ours is theirs else f"{ours!s:.200} != {theirs!s:.200}"
    kind, value, span, children = theirs
    if (
        ours[0] != kind
        or (value is not ANY and (ours[1] != value or type(ours[1]) is not type(value)))
        or (span is not ANY and ours[2] != span)
        or len(ours[3]) != len(children)
    ):
        return f"{(*ours[:3], len(ours[3]))} != {(*theirs[:3], len(children))}"
    for pair in zip(ours[3], children, strict=True):
        if found := difference(*pair):
            return found
    return None


class Converter:
    def __init__(self, text):
        self.source = text.encode()
        lines = self.source.splitlines(keepends=True)
        self.offsets = [0, 0, *itertools.accumulate(map(len, lines))]
        self.has_spans = True
        self.literals = Counter()  # Values that no kernel can hold, by the name that refuses them.
        self.functions = {}  # By first line, with decorators, and name.

    def convert(self, tree):
        if tree is None:
            return None
        if isinstance(tree, str):
            return node("Name", tree)
        name = type(tree).__name__
        made = self.plain(tree, *PLAIN[name]) if name in PLAIN else getattr(self, name)(tree)
        if not self.has_spans or not hasattr(tree, "lineno") or name == "MatchValue":
            return made
        begin = self.offsets[tree.lineno] + tree.col_offset
        made = made[0], made[1], (tree.lineno, tree.col_offset, self.end_of(tree) - begin), made[3]
        if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
            self.functions[(*tree.decorator_list, tree)[0].lineno, tree.name] = made
        return made

    def each(self, trees):
        return [self.convert(tree) for tree in trees]

    def block(self, statements):
        return node("Block", "", *self.each(statements))

    def plain(self, tree, kind, text, fields):
        children = []
        for field in fields.split():
            value = getattr(tree, field.strip("{}"))
            if field[0] == "{":
                children.append(self.block(value))
            else:
                children += self.each(value if isinstance(value, list) else [value])
        return kind, text, ANY, children

    def Name(self, tree):
        return node("Name", tree.id)

    def Constant(self, tree):
        value = tree.value
        if value is ...:
            return node("Constant", "...")
        if value is None or isinstance(value, bool):
            return node("Constant", str(value))
        if isinstance(value, str):
            return node("Text", value)
        if isinstance(value, float) or (isinstance(value, int) and value < 2**63):
            return node("Number", value)
        names = {bytes: "a bytes literal", complex: "an imaginary number"}
        name = names.get(type(value), "an integer beyond 64 bits")
        self.literals[name] += 1
        return node("Literal", name)

    def JoinedStr(self, tree):
        # Before 3.12, CPython's positions within an f-string are not to be trusted.
        outer, self.has_spans = self.has_spans, sys.version_info >= (3, 12)
        parts = []
        for is_text, run in itertools.groupby(tree.values, lambda v: isinstance(v, ast.Constant)):
            if not is_text:
                parts += map(self.field, run)
            elif text := "".join(value.value for value in run):
                parts.append(node("Text", text))
        self.has_spans = outer
        return node("FString", "", *parts)

    def field(self, tree):
        conversion = "" if tree.conversion < 0 else f"!{tree.conversion:c}"
        if tree.format_spec is None:
            return node("Field", conversion, self.convert(tree.value), None)
        spec = tree.format_spec
        spec = self.JoinedStr(spec if isinstance(spec, ast.JoinedStr) else ast.JoinedStr([spec]))
        texts = [part[1] for part in spec[3]]
        is_plain = all(part[0] == "Text" and part[1].isprintable() for part in spec[3])
        text = f"{conversion}:{''.join(texts)}" if is_plain and "".join(texts).isascii() else ANY
        return node("Field", text, self.convert(tree.value), spec)

    def pair(self, key, value):
        if key is None:
            return node("DoubleStarred", "", self.convert(value))
        return node("Pair", "", *self.each([key, value]))

    def Dict(self, tree):
        return node("Dict", "", *map(self.pair, tree.keys, tree.values))

    def DictComp(self, tree):
        element = self.pair(tree.key, tree.value)
        return node("Comprehension", "dict", element, *self.each(tree.generators))

    def comprehension(self, tree):
        return self.plain(tree, "Clause", "async" * tree.is_async, "target iter ifs")

    def UnaryOp(self, tree):
        value = getattr(tree.operand, "value", None)
        if isinstance(tree.op, ast.USub) and type(value) is int and value == 2**63:
            return node("Number", -value)
        return self.plain(tree, "Unary", operator(tree.op), "operand")

    def BinOp(self, tree):
        return self.plain(tree, "Binary", operator(tree.op), "left right")

    def BoolOp(self, tree):
        *rest, made = self.each(tree.values)
        for left in reversed(rest):
            made = node("Logical", operator(tree.op), left, made)
        return made

    def Compare(self, tree):
        links = zip(tree.ops, self.each(tree.comparators), strict=True)
        parts = [node("Comparison", operator(op), right) for op, right in links]
        return node("Compare", "", self.convert(tree.left), *parts)

    def Attribute(self, tree):
        return self.plain(tree, "Attribute", tree.attr, "value")

    def in_source_order(self, trees):
        return self.each(sorted(trees, key=lambda tree: (tree.lineno, tree.col_offset)))

    def Call(self, tree):
        arguments = self.in_source_order(tree.args + tree.keywords)
        return node("Call", "", self.convert(tree.func), *arguments)

    def keyword(self, tree):
        return self.plain(tree, "Keyword" if tree.arg else "DoubleStarred", tree.arg or "", "value")

    def arguments(self, tree):
        def parameter(arg, default=None, stars=""):
            return node("Parameter", stars + arg.arg, *self.each([arg.annotation, default]))

        positional = tree.posonlyargs + tree.args
        defaults = [None] * (len(positional) - len(tree.defaults)) + tree.defaults
        parameters = list(map(parameter, positional, defaults))
        if tree.posonlyargs:
            parameters.insert(len(tree.posonlyargs), node("Parameter", "/", None, None))
        if tree.vararg or tree.kwonlyargs:
            parameters.append(parameter(tree.vararg or ast.arg("", None), stars="*"))
        parameters += map(parameter, tree.kwonlyargs, tree.kw_defaults)
        if tree.kwarg:
            parameters.append(parameter(tree.kwarg, stars="**"))
        return node("Parameters", "", *parameters)

    def AugAssign(self, tree):
        return self.plain(tree, "Update", operator(tree.op), "target value")

    def Delete(self, tree):
        targets = self.each(tree.targets)
        has_comma = len(targets) > 1 or self.ends_with(tree, b",")
        return node("Delete", "", node("Tuple", "", *targets) if has_comma else targets[0])

    def FunctionDef(self, tree):
        return self.plain(tree, "Def", tree.name, "args {body} returns decorator_list")

    def AsyncFunctionDef(self, tree):
        return node("Async", "async", self.FunctionDef(tree))

    def AsyncFor(self, tree):
        return node("Async", "async", self.plain(tree, *PLAIN["For"]))

    def AsyncWith(self, tree):
        return node("Async", "async", self.plain(tree, *PLAIN["With"]))

    def ClassDef(self, tree):
        bases = node("Tuple", "", *self.in_source_order(tree.bases + tree.keywords))
        parts = self.convert(tree.name), bases, self.block(tree.body)
        return node("Class", "class", *parts, *self.each(tree.decorator_list))

    def ImportFrom(self, tree):
        module = "." * tree.level + (tree.module or "")
        return node("ImportFrom", "from", *self.each([module, *tree.names]))

    def alias(self, tree):
        return self.plain(tree, "Alias", tree.name, "asname")

    def MatchValue(self, tree):
        return self.convert(tree.value)

    def MatchSingleton(self, tree):
        return self.Constant(tree)

    def MatchSequence(self, tree):
        is_list = self.ends_with(tree, b"]") and not self.ends_alike(tree, tree.patterns)
        return self.plain(tree, "List" if is_list else "Tuple", "", "patterns")

    def MatchMapping(self, tree):
        rest = [self.pair(None, tree.rest)] if tree.rest else []
        return node("Dict", "", *map(self.pair, tree.keys, tree.patterns), *rest)

    def MatchClass(self, tree):
        named = zip(tree.kwd_attrs, self.each(tree.kwd_patterns), strict=True)
        keywords = [node("Keyword", *pair) for pair in named]
        return node("Call", "", *self.each([tree.cls, *tree.patterns]), *keywords)

    def MatchStar(self, tree):
        return node("Starred", "", node("Name", tree.name or "_"))

    def MatchAs(self, tree):
        if tree.pattern is None:
            return node("Name", tree.name or "_")
        return self.plain(tree, "As", "", "pattern name")

    def MatchOr(self, tree):
        made, *rest = self.each(tree.patterns)
        for right in rest:
            made = node("Binary", "|", made, right)
        return made

    def end_of(self, tree):
        return self.offsets[tree.end_lineno] + tree.end_col_offset

    def ends_with(self, tree, suffix):
        return self.source.endswith(suffix, 0, self.end_of(tree))

    def ends_alike(self, tree, parts):
        return bool(parts) and self.end_of(tree) == self.end_of(parts[-1])
