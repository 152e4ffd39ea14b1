"""The `kernel` decorator. A call goes straight to C++; nothing here is on its path."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, overload

from . import _core
from ._config import Config, integer_hints
from ._errors import Error, KernelWarning, make_error
from ._settings import RefMode, Settings
from ._source import Source, find_source
from .language import constexpr

_CO_VARARGS_OR_VARKEYWORDS = 0x04 | 0x08
_IR_DTYPES = {None: "", "int32": "i32", "int64": "i64"}


class CompileTimes(NamedTuple):
    """How long one specialization took to compile."""

    passes_seconds: float
    """Deuteron's own work, from parsing to emission."""
    native_seconds: float
    """NVRTC or the C++ compiler, or else reading the disk cache; and loading the code."""


class Kernel(_core.Kernel):
    """A function that `kernel` has decorated. Call it as the function itself."""

    __name__: str
    __qualname__: str
    _is_kernel = True  # The front end looks for this on what a kernel calls.

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        config: Config,
        settings: Settings,
        key: Callable[..., Hashable] | None = None,
    ) -> None:
        if not isinstance(fn, FunctionType):
            raise make_error(
                "argument",
                f"a kernel must be a Python function, not a {type(fn).__name__}",
                "put @deuteron.kernel directly above a def, and give its arguments by keyword",
            )
        super().__init__(
            fn,
            _kernel_source(fn),
            constexprs=_constexpr_parameters(fn),
            has_key=key is not None,
            interpret=settings.ref_mode is RefMode.EAGER,
            print_code=settings.print_output_code,
            reserved_sms=settings.persistent_reserved_sms,
            index_dtype=_IR_DTYPES[settings.index_dtype],
            dot_precision=settings.dot_precision,
            fast_math=settings.fast_math,
            block_sizes=[size or 0 for size in config.block_sizes],
            hints=integer_hints(config),
        )
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.config = config
        self.settings = settings
        self._key = key
        self._key_numbers: dict[Hashable, int] = {}
        self._unused_numbers = itertools.count()

    def bind(self, args: Sequence[Any]) -> BoundKernel:
        """The kernel for these arguments, to compile or to read without running it."""
        if not isinstance(args, tuple | list):
            raise make_error(
                "argument",
                f"bind takes a tuple of arguments, not a {type(args).__name__}",
                "write kernel.bind((x,))",
            )
        return BoundKernel(self, tuple(args))

    def __repr__(self) -> str:
        return f"<deuteron kernel {self.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self.__qualname__

    def _key_number(self, *args: Any) -> int:
        assert self._key is not None
        value = self._key(*args)
        try:
            return self._key_numbers.setdefault(value, next(self._unused_numbers))
        except TypeError:
            problem = f"key= gave {value!r}, which cannot be hashed"
            raise _error_at(self.fn, "config", problem, "make it give a tuple") from None

    def _warn(self, name: str, text: str) -> None:
        if name not in self.settings.ignore_warnings:
            warnings.warn(text, KernelWarning, stacklevel=2)


class BoundKernel:
    """A kernel with example arguments, which it keeps.

    A `target` is "cpu", a GPU of this machine ("cuda", "cuda:1"), or an architecture ("sm_90a"),
    which needs no GPU. Whatever the target, the tensors may be on the CPU or the meta device.
    """

    def __init__(self, kernel: Kernel, args: tuple[Any, ...]) -> None:
        self.kernel = kernel
        self._args = args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **kwargs)

    def to_code(self, emit: str, target: str | None = None) -> str:
        """The text of each launch in turn, as "ir", "cuda", "ptx" or "cpp"."""
        return self.kernel._to_code(self._args, emit, target)

    def compile(self, target: str | None = None) -> CompileTimes:
        """Compiles what a call would, or else for `target`, into the disk cache. Runs nothing.

        If that has been done, as by a call, it only reports how long it took then.
        """
        return CompileTimes(*self.kernel._compile(self._args, target))


@overload
def kernel(fn: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    config: Mapping[str, Any] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    key: Callable[..., Hashable] | None = None,
    settings: Settings | None = None,
    **keywords: Any,
) -> Any:
    """Makes a function a kernel, which is compiled for each new kind of arguments that it meets.

    `config` fixes parts of the schedule, and of `configs` the first does; the cost model picks the
    rest. `key(*args)` adds to what selects a compiled kernel. Other keywords are `Settings`.
    """
    if settings is None:
        settings = Settings(**keywords)
    elif keywords or not isinstance(settings, Settings):
        advice = "pass either one deuteron.Settings, or each setting as a keyword"
        raise make_error("config", "settings= is misused", advice)
    if key is not None and not callable(key):
        raise make_error("config", f"key= is {key!r}", "pass a function of the kernel's arguments")
    chosen = _choose_config(config, configs)
    decorate = functools.partial(Kernel, config=chosen, settings=settings, key=key)
    return decorate if fn is None else decorate(fn)


jit = kernel


def _choose_config(config: Any, configs: Any) -> Config:
    if configs is not None:
        if config is not None or not isinstance(configs, list | tuple):
            advice = "pass either config=Config(...) or configs=[Config(...), ...]"
            raise make_error("config", "configs= is misused", advice)
        config = configs[0] if configs else None
    if config is not None and not isinstance(config, Mapping):
        raise make_error("config", f"{config!r} is not a config", "pass a deuteron.Config")
    return Config.from_dict(config or {})


def _error_at(fn: FunctionType, code: str, problem: str, advice: str) -> Error:
    file, line = fn.__code__.co_filename, fn.__code__.co_firstlineno
    source = linecache.getline(file, line).rstrip()
    error = make_error(code, f"{problem}\n{source}".rstrip(), advice)
    error.args = (f"{file}:{line}: {error}",)
    error.file, error.line, error.source = file, line, source
    return error


def _kernel_source(fn: FunctionType) -> Source:
    """Read at decoration, since the file may be edited before the first call."""
    if fn.__code__.co_flags & _CO_VARARGS_OR_VARKEYWORDS:
        problem = "a kernel cannot take *args or **kwargs"
        raise _error_at(fn, "unsupported", problem, "name each parameter, or take a tuple")
    linecache.checkcache(fn.__code__.co_filename)
    if source := find_source(fn):
        return source
    problem = f"the source of {fn.__name__} cannot be found"
    raise _error_at(fn, "unsupported", problem, "define the kernel in a file or a notebook")


def _constexpr_parameters(fn: FunctionType) -> list[bool]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        annotations = get_annotations(fn, format=Format.FORWARDREF)
    else:
        annotations = fn.__annotations__
    code = fn.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    notes = [annotations.get(name) for name in names]
    return [note is constexpr or "constexpr" in str(note) for note in notes]
