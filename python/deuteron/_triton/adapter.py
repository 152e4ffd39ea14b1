"""All use of Triton's private interface, which turns its Python into TTIR. It needs no GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import code_generator, make_backend
from triton.compiler.errors import CompilationError
from triton.language.extra import libdevice
from triton.runtime import Autotuner, Heuristics, JITFunction
from triton.runtime.jit import JITCallable

from .._snapshot import names_in
from .protocol import Argument, Constant, Parameter, Refusal, Result

Scope = Mapping[str, Any]

# Hopper keeps descriptors, and has all the dtypes that Deuteron has.
_TARGET = GPUTarget("cuda", 90, 32)
_TRITON_NAMES = {
    "bool": "u1",
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
    "e4m3": "fp8e4nv",
    "e5m2": "fp8e5",
} | {name: name for name in ("bf16", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")}
_OUR_NAMES = {theirs: ours for ours, theirs in _TRITON_NAMES.items()} | {"i1": "bool"}

FOLDER = triton.__path__[0]
SCOPE = {"triton": triton, "tl": tl, "tl_math": tl.math, "libdevice": libdevice}


@functools.cache
def _backend() -> Any:
    return make_backend(_TARGET)


def _options(debug: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They concern Triton's own code generation.
        return _backend().parse_options({"sanitize_overflow": False, "debug": debug})


def kind_of(candidate: object) -> str | None:
    """Which of Triton's decorators made an object."""
    kinds = {JITFunction: "jit", Autotuner: "autotune", Heuristics: "heuristics"}
    if type(candidate).__name__ == "InterpretedFunction":
        raise Refusal("unsupported", "Triton's interpreter is on", "unset TRITON_INTERPRET")
    return next((kind for cls, kind in kinds.items() if isinstance(candidate, cls)), None)


def jit(function: Callable[..., Any]) -> Any:
    return JITFunction(function)


@functools.cache
def launch_options() -> frozenset[str]:
    """The keywords of a launch that are no arguments of the kernel."""
    fields = dataclasses.fields(_options(False))
    return frozenset(field.name for field in fields) | {"warmup"}


def unwrapped(value: object) -> object:
    return value.value if isinstance(value, tl.constexpr | Constant) else value


def dtype_named(name: str) -> Any:
    if name not in _TRITON_NAMES:
        raise Refusal("type", f"Triton has no dtype for {name}", "view the tensor as uint8")
    return tl.str_to_ty(_TRITON_NAMES[name], None)


def torch_name(dtype: Any) -> str:
    """PyTorch's name for a dtype of Triton's, or of its own."""
    name = str(dtype).removeprefix("torch.")
    special = {
        "fp8e4nv": "float8_e4m3fn",
        "fp8e5": "float8_e5m2",
        "bf16": "bfloat16",
        "int1": "bool",
    }
    return special.get(name, name.replace("fp", "float"))


def own_hooks(autotuner: Any) -> tuple[Any, Any]:
    """The user's `pre_hook` and `post_hook`, or None. Triton's own take only PyTorch's tensors."""
    return (
        autotuner.pre_hook if autotuner.user_defined_pre_hook else None,
        autotuner.post_hook if autotuner.user_defined_post_hook else None,
    )


def parameters(function: Any) -> list[Parameter]:
    return [
        Parameter(
            it.name,
            it.is_constexpr,
            _OUR_NAMES.get(it.annotation_type, ""),
            not it.do_not_specialize,
            it.default is not inspect.Parameter.empty,
            unwrapped(it.default),
            _OUR_NAMES.get(it.annotation_type.removeprefix("*k").removeprefix("*"), "")
            if it.annotation_type.startswith("*")
            else "",
        )
        for it in function.params
    ]


class _Reads(NamedTuple):
    functions: list[tuple[Scope, str, Any]]  # Each with what the name held when it was found.
    code: tuple[Any, ...]
    constants: list[tuple[Scope, str]]


def globals_read(function: Any) -> tuple[Hashable, ...]:
    """The values that the globals which a function reads have now."""
    reads = vars(function).get("_deuteron_reads")
    if reads is None or function.hash is None:
        reads = _find_reads(function)
    for scope, name, callee in reads.functions:
        if scope.get(name) is not callee:
            reads = _find_reads(function)
            break
    return (reads.code, *[repr(scope.get(name)) for scope, name in reads.constants])


def _find_reads(function: Any) -> _Reads:
    with _refusing(function):
        _ = function.cache_key  # It fills `used_global_vals`.
    reached, places = _search([function])
    used: dict[Any, Any] = {}
    for callee in reached:
        with contextlib.suppress(Exception):  # It may never be called.
            _ = callee.cache_key
        used |= callee.used_global_vals
    held: list[tuple[Scope, str, Any]] = [(scope, name, scope.get(name)) for scope, name in places]
    functions = [it for it in held if isinstance(it[2], JITCallable)]
    constants = [(scope, name) for (name, _), (_, scope) in used.items()]
    reads = _Reads(functions, tuple(it.fn for _, _, it in functions), constants)
    function._deuteron_reads = reads
    return reads


def functions_reached(*roots: Any) -> list[Any]:
    """The functions among `roots`, and those outside Triton's own library that they lead to."""
    return _search(roots)[0]


def _search(roots: Sequence[Any]) -> tuple[list[Any], list[tuple[Scope, str]]]:
    """Also gives the places that it looks in. Any name in any function may be an attribute."""
    met = {id(it): it for it in roots}
    functions = [it for it in met.values() if isinstance(it, JITCallable)]
    while True:
        places: list[tuple[Scope, str]] = [
            (it.fn.__globals__, name) for it in functions for name in names_in(it.fn.__code__)
        ]
        names = dict.fromkeys(name for _, name in places)
        places += [(vars(it), name) for it in met.values() if _holds_names(it) for name in names]
        found = [scope.get(name) for scope, name in places]
        for it in functions:
            scope = it.get_capture_scope()
            found += [scope.get(name) for name in it.fn.__code__.co_freevars]
            found += it.fn.__defaults__ or ()
        for it in met.values():
            found += it if isinstance(it, tuple | list | tl.tuple) else [unwrapped(it)]
        new = {id(it): it for it in found if id(it) not in met}
        if not new:
            return functions, places
        met |= new
        functions += [
            it
            for it in new.values()
            if isinstance(it, JITCallable) and not it.fn.__code__.co_filename.startswith(FOLDER)
        ]


def _holds_names(value: object) -> bool:
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] != "triton"
    return hasattr(value, "__dict__") and not isinstance(value, JITCallable)


class _EntryGenerator(code_generator.CodeGenerator):
    """Returns constant numbers as scalars. Releases that have this method would drop them."""

    def decide_return_type(self) -> Any:
        return self._at_run_time(super().decide_return_type())

    def _at_run_time(self, type_: Any) -> Any:
        if isinstance(type_, tl.tuple_type):
            return tl.tuple_type([self._at_run_time(item) for item in type_.types], type_.fields)
        is_number = isinstance(getattr(type_, "value", None), int | float)
        return self.semantic.to_tensor_type(type_) if is_number else type_


def lower(function: Any, arguments: Sequence[Argument], debug: bool) -> tuple[str, Result]:
    """The TTIR of a function for one argument of each of its parameters."""
    backend = _backend()
    options = _options(debug or bool(function.debug))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with _refusing(function):
        types = [_type_of(argument) for argument in arguments]
        offered = {"ret_types": [], "arg_types": types, "constants": {}, "attrs": {}}
        generator = _call_with(
            _EntryGenerator,
            _place_of(function)
            | {
                "context": context,
                "prototype": _call_with(code_generator.ASTFunction, offered),
                "gscope": function.get_capture_scope(),
                "function_name": function.__name__,
                "jit_fn": function,
                "options": options,
                "codegen_fns": backend.get_codegen_implementation(options),
                "module_map": backend.get_module_map(),
                "is_gluon": False,
                "is_kernel": True,
            },
        )
        generator.visit(function.parse())
        module = generator.module
        module.context = context
        takes_tiles = _has_tiles(arguments)
        if takes_tiles:
            module.walk(functools.partial(_mark_dot, generator.builder))
        text = str(backend.make_ttir(module, {}, options, _TARGET.arch))
    if takes_tiles:
        # Release 3.6 makes a TF32 dot of a large sum of products, and these sizes may stand in for
        # small ones. The mark of a dot that the user wrote stands before the colon.
        text = text.replace(", inputPrecision = tf32 :", " :")
    return text, _result_of(generator.ret_type)


def _has_tiles(arguments: Sequence[Argument]) -> bool:
    return any((it.kind == "value" and it.shape) or _has_tiles(it.items) for it in arguments)


def _mark_dot(builder: Any, op: Any) -> None:
    if op.get_name() == "tt.dot":
        op.get_result(0).set_attr("deuteron.written", builder.get_unit_attr())


def _call_with(cls: Any, offered: Mapping[str, Any]) -> Any:
    """Releases differ in the arguments that they take."""
    taken = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in offered.items() if name in taken})


def _place_of(function: Any) -> dict[str, Any]:
    if hasattr(function, "def_file_line_number"):
        line, column = function.def_file_line_number, function.def_file_col_number
        return {"file_name": function.file_name, "begin_line": line, "begin_col": column}
    path, line = code_generator.get_jit_fn_file_line(function)
    return {"file_name": path, "begin_line": line}


def _type_of(argument: Argument) -> Any:
    if argument.kind == "constant":
        value = unwrapped(argument.value)
        if isinstance(value, tuple):
            return tl.tuple_type([_type_of(Argument("constant", value=item)) for item in value])
        return tl.constexpr(value).type
    if argument.kind == "tuple":
        return tl.tuple_type([_type_of(item) for item in argument.items], argument.value or None)
    dtype = dtype_named(argument.dtype)
    if argument.kind == "pointer":
        return tl.pointer_type(dtype)
    if argument.kind == "descriptor":
        name = _TRITON_NAMES[argument.dtype]
        return tl.str_to_ty(f"tensordesc<{name}{list(argument.shape)}>", None)
    return tl.block_type(dtype, list(argument.shape)) if argument.shape else dtype


def _result_of(type_: Any) -> Result:
    if isinstance(type_, tl.tuple_type):
        return tuple(_result_of(item) for item in type_.types)
    if type_ is None or type_ == tl.void or type(type_).__name__ == "constexpr_type":
        return None
    for name in _TRITON_NAMES:
        if getattr(type_, "scalar", None) == dtype_named(name):
            return name
    advice = "return numbers, tiles or a tuple of them"
    raise Refusal("type", f"a Triton function cannot return {type_} to a kernel", advice)


@contextlib.contextmanager
def _refusing(function: Any) -> Iterator[None]:
    """Restates whatever Triton raises, at the innermost line that it names."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        place = _place_of(function)
        path, line = place["file_name"], place["begin_line"]
        cause: BaseException = error
        while isinstance(cause, CompilationError):
            owner = next((it for it in functions_reached(function) if it.src == cause.src), None)
            if owner is not None:
                place = _place_of(owner)
                path = place["file_name"]
                line = place["begin_line"] + getattr(cause.node, "lineno", 1) - 1
            if cause.__cause__ is None:
                break
            cause = cause.__cause__
        reason = getattr(cause, "error_message", None) or str(cause) or type(cause).__name__
        problem = f"Triton cannot compile {function.__name__}: {reason}"
        raise Refusal("type", problem, "correct it, or its arguments", path, line) from None
