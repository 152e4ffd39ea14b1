"""`deuteron.from_triton`: a Triton kernel, launched on Deuteron's back ends."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._bound import BoundKernel
from .._errors import Error, classified, make_error
from .._kernel import Kernel
from .._settings import Settings
from ..language import constexpr
from .protocol import Constant, Refusal
from .ttir_file import TtirFile

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


class _Descriptor(NamedTuple):
    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: Any
    padding: str


class _Unsigned(NamedTuple):
    """An integer from 2**63 on, which a kernel cannot take as it is."""

    uint64_bits: int


def launch(function: Any, grid: Any, arguments: Any, debug: Any, pins: Any) -> None:
    """The front end knows this; see src/frontend/triton_calls.cpp."""


def _host_code(function: Any, grid: Any, arguments: Any, debug: constexpr, pins: constexpr) -> None:
    launch(function, grid, arguments, debug, pins)


def from_triton(kernel: Any, *, static_shapes: bool = True) -> TritonKernel:
    """Runs a Triton kernel on Deuteron's back ends: `from_triton(kernel)[grid](arguments)`.

    `kernel` is what `@triton.jit`, `@triton.autotune` or `@triton.heuristics` made, or the path of
    a `.ttir` file. With `static_shapes`, a kernel that has a `tl.dot` is compiled for each set of
    the integers that shape its addresses, which lets it use TMA.
    """
    if isinstance(kernel, str | os.PathLike):
        kernel = TtirFile(kernel)
    if not hasattr(type(kernel), "warmup"):
        raise _not_triton(kernel)
    made = vars(kernel).setdefault("_deuteron_kernels", {})
    if static_shapes not in made:
        made[static_shapes] = TritonKernel(kernel, static_shapes)
    found: TritonKernel = made[static_shapes]
    return found


def _not_triton(kernel: object) -> Error:
    problem = f"from_triton takes a Triton kernel, not a {type(kernel).__name__}"
    return make_error("argument", problem, "decorate the function with @triton.jit")


class _BoundLaunch(BoundKernel):
    def __init__(self, kernel: Kernel, args: Any, restated: Callable[[Error], Error]) -> None:
        super().__init__(kernel, args)
        self._restated = restated

    def to_code(self, *args: Any, **kwargs: Any) -> str:
        try:
            return super().to_code(*args, **kwargs)
        except Error as error:
            raise self._restated(error) from None


class TritonKernel:
    """What `from_triton` gives. Index it with a grid, and call that."""

    def __init__(self, kernel: Any, static_shapes: bool) -> None:
        from . import bridge

        try:
            signature = bridge.signature(kernel)
        except Refusal as refusal:
            raise make_error(*refusal.args[:3]) from None
        if signature is None:
            raise _not_triton(kernel)
        self.fn = kernel
        self._signature = signature
        self._names = [parameter.name for parameter in signature.parameters]
        self._static_shapes = static_shapes
        self._best_configs: dict[Hashable, Any] = {}
        if signature.kind == "jit":
            self._kernel = Kernel(_host_code, settings=Settings(static_shapes=False))
        else:
            self._inner = from_triton(kernel.fn, static_shapes=static_shapes)

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return functools.partial(self._run, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise self._error("argument", "needs a grid", "write from_triton(kernel)[grid](...)")

    def __repr__(self) -> str:
        return f"<deuteron kernel {self._signature.name}, from Triton>"

    def bind(self, grid: Grid, /, *args: Any, **kwargs: Any) -> BoundKernel:
        """The launch, to compile or to read without running it. It tunes nothing."""
        kernel, values = self._prepare(grid, args, kwargs, tunes=False)
        return _BoundLaunch(kernel, values, self.restated)

    def written(self, grid: Grid, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Those of the PyTorch tensors among the arguments that the launch may write."""
        kernel, values = self._prepare(grid, args, kwargs, tunes=False)
        try:
            addresses = {x.data_ptr() for x in kernel._footprint(values, {})[1]}
        except Error as error:
            raise self.restated(error) from None
        tensors = (x for x in (*args, *kwargs.values()) if hasattr(x, "data_ptr"))
        return tuple(x for x in tensors if x.data_ptr() in addresses)

    def _run(self, grid: Grid, /, *args: Any, **kwargs: Any) -> None:
        kernel, values = self._prepare(grid, args, kwargs, tunes=True)
        try:
            kernel(*values)
        except Error as error:
            raise self.restated(error) from None

    def restated(self, error: Error) -> Error:
        """The error at the Triton kernel's own line, if it has none but that of `_host_code`."""
        if error.file != __file__:
            return error
        headline, _, _, *rest = str(error).split("\n")
        return self._placed(str(error.code), "\n".join([headline.partition("]: ")[2], *rest]))

    def _prepare(
        self, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any], tunes: bool
    ) -> tuple[Kernel, tuple[Any, ...]]:
        if self._signature.kind == "heuristics":
            for name, heuristic in self.fn.values.items():
                kwargs[name] = heuristic(dict(zip(self._names, args, strict=False)) | kwargs)
        elif self._signature.kind == "autotune":
            kwargs = self._configured(self._config_for(grid, args, kwargs, tunes), args, kwargs)
        else:
            return self._kernel, self._values(grid, args, kwargs)
        return self._inner._prepare(grid, args, kwargs, tunes)

    def _configured(self, config: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in config.kwargs.keys() & {*kwargs, *self._names[: len(args)]}:
            raise self._error("argument", f"is given '{name}', which it tunes", "leave it out")
        kwargs = config.all_kwargs() | kwargs
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(self._names, args, strict=False)) | kwargs)
        return kwargs

    def _config_for(self, grid: Grid, args: Any, kwargs: dict[str, Any], tunes: bool) -> Any:
        from . import tuning

        positional = dict(zip(self._names, args, strict=False))
        key = tuning.key_of(self.fn, positional | kwargs)
        if key not in self._best_configs:
            configs = tuning.candidates(self.fn, positional, kwargs)
            if not configs:
                raise self._error("config", "has no config left", "prune fewer of them")
            if not tunes:
                return configs[0]

            def prepare(config: Any) -> tuple[Kernel, tuple[Any, ...]]:
                return self._inner._prepare(
                    grid, args, self._configured(config, args, kwargs), True
                )

            try:
                self._best_configs[key] = tuning.tune(
                    self.fn, configs, positional | kwargs, prepare
                )
            except Error as error:
                raise self.restated(error) from None
        self.fn.best_config = self._best_configs[key]
        return self.fn.best_config

    def _values(self, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        for hook in getattr(self.fn, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        bound = self._bind(args, kwargs)
        if callable(grid):
            grid = grid(bound)
        if isinstance(self.fn, TtirFile):
            for port in self.fn.ports:
                x = bound[port.name]
                if port.kind == "descriptor" and hasattr(x, "ndim"):
                    strides = (
                        x.stride() if hasattr(x, "stride") else [n // x.itemsize for n in x.strides]
                    )
                    bound[port.name] = _Descriptor(
                        x, tuple(x.shape), tuple(strides), port.shape, "zero"
                    )
        arguments = tuple(
            constexpr(_constant(value)) if parameter.is_constexpr else _plain(value)
            for parameter, value in zip(self._signature.parameters, bound.values(), strict=True)
        )
        debug = "debug" not in bound and bool(kwargs.get("debug"))
        return self.fn, grid, arguments, debug, self._static_shapes

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        def misuse(problem: str) -> Error:
            return self._error(
                "argument", problem, f"its parameters are ({', '.join(self._names)})"
            )

        if len(args) > len(self._names):
            raise misuse(f"takes {len(self._names)} arguments, but is given {len(args)}")
        bound = dict(zip(self._names, args, strict=False))
        for name in kwargs:
            if name in bound:
                raise misuse(f"is given two values for '{name}'")
            if name not in self._names and name not in self._signature.options:
                raise misuse(f"has no parameter named '{name}'")
        for parameter in self._signature.parameters[len(args) :]:
            if parameter.name not in kwargs and not parameter.has_default:
                raise misuse(f"is given no value for '{parameter.name}'")
            bound[parameter.name] = kwargs.get(parameter.name, parameter.default)
        return bound

    def _error(self, code: str, problem: str, advice: str) -> Error:
        return self._placed(code, f"{self._signature.name} {problem}\nhelp: {advice}")

    def _placed(self, code: str, text: str) -> Error:
        function = self.fn
        while hasattr(function, "fn"):
            function = function.fn
        if isinstance(function, TtirFile):
            path, line = function.path, function.line
        else:
            lines, line = inspect.getsourcelines(function)
            path = function.__code__.co_filename
            line += next((i for i, it in enumerate(lines) if it.lstrip().startswith("def ")), 0)
        source = linecache.getline(path, line).rstrip()
        headline, _, rest = text.partition("\n")
        error = classified(f"{path}:{line}:1: error[{code}]: {headline}\n{source}\n{rest}", code)
        error.file, error.line, error.source = path, line, source
        return error


def _constant(value: Any) -> Any:
    """A constexpr in a form that a kernel takes."""
    kind = type(value)
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 63 else Constant(value)
    if kind is tuple:
        return tuple(map(_constant, value))
    return _constant(value.value) if kind.__name__ == "constexpr" else value


def _plain(value: Any) -> Any:
    """An argument in a form that a kernel takes."""
    if type(value) is int:
        return _Unsigned(value - (1 << 64)) if 1 << 63 <= value < 1 << 64 else value
    if hasattr(value, "requires_grad"):
        return value.data  # As under Triton, autograd sees nothing of the launch.
    if hasattr(value, "block_shape"):
        block = constexpr(tuple(value.block_shape))
        shape, strides = tuple(value.shape), tuple(value.strides)
        return _Descriptor(_plain(value.base), shape, strides, block, value.padding)
    if type(value).__name__ == "TensorWrapper":  # What `triton.reinterpret` gives.
        from . import adapter

        return value.base.data.view(getattr(sys.modules["torch"], adapter.torch_name(value.dtype)))
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_plain, value))
    return value
