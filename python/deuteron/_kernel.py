"""The `kernel` decorator. A call goes straight to C++; nothing here is on its path."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, overload

from . import _core, exc
from ._bound import BoundKernel
from ._config import Config
from ._errors import make_error
from ._settings import (
    EFFORTS,
    RefMode,
    Settings,
    changeable_copy,
    effort_of_calls,
    log_level,
    tuning_files,
    unusual_accuracy,
)
from ._source import Source, error_at, find_source
from ._tuning import Tuner
from .language import constexpr

if TYPE_CHECKING:
    from ._custom_backward import CustomBackward

# Some of a kernel's parameters, by name or by position.
Names = str | int | Sequence[str | int]

_CO_VARARGS_OR_VARKEYWORDS = 0x04 | 0x08
_IR_DTYPES = {None: "", "int32": "i32", "int64": "i64"}
_INTERPRETS = {None: None, RefMode.OFF: False, RefMode.EAGER: True}

# A kernel takes a new number whenever it changes, which `torch.compile` notices.
_kernels: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()
_unused_kernel_numbers = itertools.count()


class Kernel(_core.Kernel):
    """A function that `kernel` has decorated. Call it as the function itself."""

    __name__: str
    __qualname__: str
    _is_kernel = True  # The front end looks for this on what a kernel calls.

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        config: Mapping[str, Any] | None = None,
        configs: Sequence[Mapping[str, Any]] | None = None,
        settings: Settings | None = None,
        key: Callable[..., Hashable] | None = None,
        _source: Source | None = None,
    ) -> None:
        if not isinstance(fn, FunctionType):
            raise make_error(
                "argument",
                f"a kernel must be a Python function, not a {type(fn).__name__}",
                "put @deuteron.kernel directly above a def, and give its arguments by keyword",
            )
        self._source = _source or _kernel_source(fn)
        self._constexprs = _constexpr_parameters(fn)
        super().__init__(fn, self._source, self._constexprs, has_key=key is not None)
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name = fn.__name__
        self._key = key
        self._key_numbers: dict[Hashable, int] = {}
        self._unused_numbers = itertools.count()
        self._siblings: dict[Config, Kernel] = {}
        self._custom_backward: CustomBackward | None = None
        self._backward_tuner: Tuner | None = None
        self._configs = _list_configs(config, configs)
        self.settings = settings or Settings()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # This is for `torch.compile` to trace. Python's own calls skip it; see `call_directly`.
        if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_dynamo_compiling():
            return super().__call__(*args, **kwargs)
        from . import _tracing

        return _tracing.call(self._number, args, kwargs)

    @property
    def settings(self) -> Settings:
        """Assigning to this, or to one of its attributes, forgets what was compiled."""
        return self._settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._settings = changeable_copy(settings, self.reset)
        self.reset()

    @property
    def configs(self) -> list[Config]:
        """A call takes the one that is fastest for it. Assigning forgets what was compiled."""
        return list(self._configs)

    @configs.setter
    def configs(self, configs: Sequence[Mapping[str, Any]]) -> None:
        self._configs = _list_configs(None, configs)
        self.reset()

    @property
    def config(self) -> Config:
        """The first of `configs`, or an empty one."""
        return self._configs[0] if self._configs else Config()

    @config.setter
    def config(self, config: Mapping[str, Any]) -> None:
        self.configs = [config]

    def bind(self, args: Sequence[Any]) -> BoundKernel:
        """The kernel for these arguments, to compile or to read without running it."""
        return BoundKernel(self, _arguments(args, "bind"))

    def vjp(
        self, args: Sequence[Any], grad_outputs: Any, *, wrt: Names | None = None
    ) -> tuple[Any, ...]:
        """Runs the kernel, and gives the gradient of each of `args`, or None where it has none.

        `grad_outputs` is nested as the result is, with None for zeros. `wrt` names the arguments
        whose gradients are wanted, which by default are all tensors of floats. Those of integers
        and of 8-bit floats are taken straight through.
        """
        return self.with_pullback(_arguments(args, "vjp"), wrt=wrt)[1](grad_outputs)

    def with_pullback(
        self, args: Sequence[Any], *, wrt: Names | None = None
    ) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
        """`vjp` in two steps: the result, and a function of `grad_outputs` to call at will."""
        from ._vjp import with_pullback

        return with_pullback(self, _arguments(args, "with_pullback"), wrt)

    def backward(
        self,
        function: Callable[..., Any] | None = None,
        *,
        forward: Callable[..., Any] | None = None,
    ) -> Any:
        """Decorates a function that replaces the derived backward.

        It takes the result's gradient and then the kernel's parameters, and returns a gradient or
        None for each of those. It may declare the keyword-only parameters `result`, `needs` (a bool
        for each parameter) and `saved`. Where a gradient is needed, `forward` runs in the kernel's
        place, and returns the result and `saved`; it may declare `needs` too.
        """
        from ._custom_backward import CustomBackward

        if function is None:
            return functools.partial(self.backward, forward=forward)
        if not callable(function) or not (forward is None or callable(forward)):
            advice = "put @kernel.backward above a def; to get gradients, use kernel.vjp"
            raise make_error("argument", "backward and its forward= take functions", advice)
        self._take_backward(CustomBackward(self, function, forward))
        return function

    @property
    def has_custom_backward(self) -> bool:
        """Whether the backward is written by hand."""
        return self._custom_backward is not None

    def autotune(self, args: Sequence[Any], *, force: bool = True, **options: Any) -> Config:
        """As `BoundKernel.autotune`."""
        return self.bind(args).autotune(force=force, **options)

    def reset(self) -> None:
        """Forgets all compiled code and pinned configs. The disk cache keeps its copies."""
        settings = self.settings
        # Overrides are for the configs that Deuteron picks, which no effort leaves as they are.
        is_tuned = settings.autotune_effort != "none"
        overrides = settings.autotune_config_overrides if is_tuned else {}
        self._effort = effort_of_calls(settings)
        self._is_forced = settings.force_autotune and self._effort != "none"
        self._tuning_files = tuning_files(settings, self._source.path) if is_tuned else []
        logs = log_level()
        self._siblings.clear()
        self._renumber()
        self._configure(
            configs=self._configs,
            unlisted=Config(overrides),
            effort=EFFORTS.index(self._effort),
            force=self._is_forced,
            uses_stored_tunings=is_tuned,
            has_tuning_files=bool(self._tuning_files),
            accuracy=unusual_accuracy(settings),
            interpret=_INTERPRETS[settings.to_dict()["ref_mode"]],
            log=logs > 0,
            print_code=settings.print_output_code or logs > 1,
            reserved_sms=settings.persistent_reserved_sms,
            static_shapes=settings.static_shapes,
            index_dtype=_IR_DTYPES[settings.index_dtype],
            dot_precision=settings.dot_precision,
            fast_math=settings.fast_math,
        )

    def __repr__(self) -> str:
        return f"<deuteron kernel {self.__qualname__}>"

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self.__qualname__

    def _with_config(self, config: Mapping[str, Any]) -> Kernel:
        """The same kernel, but for its config."""
        config = Config(config)
        if config not in self._siblings:
            self._siblings[config] = self._twin(config)
        return self._siblings[config]

    def _twin(self, config: Config | None = None) -> Kernel:
        """A new kernel like this one. If it is given a config, it keeps to that."""
        settings = Settings(
            **self.settings.to_dict() | ({} if config is None else {"force_autotune": False})
        )
        configs = self._configs if config is None else [config]
        twin = Kernel(
            self.fn, configs=configs, settings=settings, key=self._key, _source=self._source
        )
        if self._custom_backward:
            twin._take_backward(self._custom_backward)
        return twin

    def _filed_config(self, values: tuple[Any, ...], target: str, device: str) -> Config | None:
        from ._tuning_file import find

        config = find(self._tuning_files, self, values, target, device)
        return config and Config({**config, **self.settings.autotune_config_overrides})

    def _tuner_for_call(self, values: tuple[Any, ...]) -> Tuner:
        goes_beyond_configs = self._is_forced or not self._configs
        return Tuner(self, values, self._effort if goes_beyond_configs else "none")

    def _tuner_for_backward(self, level_found: int) -> Tuner | None:
        is_due = self._is_forced or (
            not self._configs and EFFORTS.index(self._effort) > level_found
        )
        return self._backward_tuner or (Tuner(self, None, self._effort) if is_due else None)

    def _renumber(self) -> None:
        self._number = next(_unused_kernel_numbers)
        _kernels[self._number] = self

    def _take_backward(self, custom: CustomBackward) -> None:
        self._custom_backward = custom
        self._replace_backward()
        self._renumber()
        for sibling in self._siblings.values():
            sibling._take_backward(custom)

    def _call_for_custom_backward(self, values: Any, sources: Any, written: Any) -> Any:
        import deuteron._custom_backward as custom_backward

        return custom_backward.call_for_autograd(self, values, sources, written)

    def _key_number(self, *args: Any) -> int:
        assert self._key is not None
        value = self._key(*args)
        try:
            return self._key_numbers.setdefault(value, next(self._unused_numbers))
        except TypeError:
            problem = f"key= gave {value!r}, which cannot be hashed"
            raise error_at(self.fn, "config", problem, "make it give a tuple") from None

    def _warn(self, name: str, text: str) -> None:
        category = exc._warning_class(name)
        names = {name, "BaseWarning", *(base.__name__ for base in category.__mro__)}
        if names.isdisjoint(self.settings.ignore_warnings):
            warnings.warn(text, category, stacklevel=2)


_core.call_directly(Kernel)


def kernel_numbered(number: int) -> Kernel:
    return _kernels[number]


@overload
def kernel(fn: Callable[..., Any], **options: Any) -> Kernel: ...
@overload
def kernel(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    fn: Callable[..., Any] | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    key: Callable[..., Hashable] | None = None,
    settings: Settings | None = None,
    **keywords: Any,
) -> Any:
    """Makes a function a kernel, which is compiled for each new kind of arguments that it meets.

    `config` fixes parts of the schedule, and of `configs` the fastest does; the cost model
    picks the rest. `key(*args)` adds to what selects a compiled kernel. Other keywords are
    `Settings`.
    """
    if settings is None:
        settings = Settings(**keywords)
    elif keywords or not isinstance(settings, Settings):
        advice = "pass either one deuteron.Settings, or each setting as a keyword"
        raise make_error("config", "settings= is misused", advice)
    if key is not None and not callable(key):
        raise make_error("config", f"key= is {key!r}", "pass a function of the kernel's arguments")
    listed = _list_configs(config, configs)
    decorate = functools.partial(Kernel, configs=listed, settings=settings, key=key)
    return decorate if fn is None else decorate(fn)


jit = kernel


def aot_kernel(
    fn: Callable[..., Any] | None = None,
    *,
    batched: Any = None,
    collect_fn: Callable[..., Any] | None = None,
    measure_fn: Callable[..., Any] | None = None,
    **options: Any,
) -> Any:
    """`kernel`, with `static_shapes` off unless it is given.

    `batched`, `collect_fn` and `measure_fn` steer Helion's tuning ahead of time, as `key` does
    here. They have no effect: `deuteron tune` takes its shapes from the command line.
    """
    options.pop("key", None)
    if "settings" not in options:
        options.setdefault("static_shapes", False)
    return kernel(fn, **options)


def _arguments(args: Any, method: str) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        problem = f"{method} takes a tuple of arguments, not a {type(args).__name__}"
        raise make_error("argument", problem, f"write kernel.{method}((x,))")
    return tuple(args)


def _list_configs(config: Any, configs: Any) -> list[Config]:
    if configs is None:
        return [] if config is None else [Config(config)]
    if config is not None or not isinstance(configs, list | tuple):
        advice = "pass either config=Config(...) or configs=[Config(...), ...]"
        raise make_error("config", "configs= is misused", advice)
    return [Config(each) for each in configs]


def _kernel_source(fn: FunctionType) -> Source:
    """Read at decoration, since the file may be edited before the first call."""
    if fn.__code__.co_flags & _CO_VARARGS_OR_VARKEYWORDS:
        problem = "a kernel cannot take *args or **kwargs"
        raise error_at(fn, "unsupported", problem, "name each parameter, or take a tuple")
    if source := find_source(fn):
        return source
    problem = f"the source of {fn.__name__} cannot be found"
    advice = "define the kernel in a file or a notebook"
    if linecache.getlines(fn.__code__.co_filename):
        problem += ": its file has changed since it was imported"
        advice = "reload the module, or restart Python"
    raise error_at(fn, "unsupported", problem, advice)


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
