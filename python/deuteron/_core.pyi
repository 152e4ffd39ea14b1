from collections.abc import Callable, Sequence
from typing import Any

from ._config import Config
from ._source import Source
from ._tuning import Tuner

__version__: str

class Kernel:
    def __init__(
        self, function: Callable[..., Any], source: Source, constexprs: list[bool], has_key: bool
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    @property
    def variant_count(self) -> int: ...
    def _configure(
        self,
        configs: list[Config],
        unlisted: Config,
        effort: int,
        force: bool,
        uses_stored_tunings: bool,
        has_tuning_files: bool,
        accuracy: str,
        interpret: bool | None,
        log: bool,
        print_code: bool,
        reserved_sms: int,
        static_shapes: bool,
        index_dtype: str,
        dot_precision: str,
        fast_math: bool,
    ) -> None: ...
    def _pin(self, args: tuple[Any, ...], config: Config) -> None: ...
    def _choices(self, args: tuple[Any, ...]) -> tuple[Config, list[int], dict[str, Any]]: ...
    def _to_code(
        self,
        args: tuple[Any, ...],
        emit: str | None,
        target: str | None,
        wanted: list[Any] | None,
        backward: bool,
    ) -> str: ...
    def _compile(
        self, args: tuple[Any, ...], target: str | None, wanted: list[Any] | None, backward: bool
    ) -> tuple[float, float]: ...
    def _tune(self, args: tuple[Any, ...], tuner: Tuner, /) -> bool: ...
    def _export(
        self, name: str, examples: list[tuple[tuple[Any, ...], Any]], target: str, /
    ) -> tuple[str, bytes]: ...  # The header and the library.
    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: list[Any], /
    ) -> tuple[Any, ...]: ...
    def _footprint(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> tuple[list[Any], tuple[Any, ...]]: ...
    def _replace_backward(self) -> None: ...

class Pullback:
    @property
    def kernel(self) -> Any: ...
    def run(self, saved: tuple[Any, ...], gradients: tuple[Any, ...], /) -> tuple[Any, ...]: ...
    def has_same_tape(self, other: Pullback, /) -> bool: ...

def may_overlap_itself(sizes: Sequence[int], strides: Sequence[int], /) -> bool: ...
def set_rehearsing(is_on: bool, /) -> None: ...  # See python/binding/python_host.h.
def call_directly(kind: type[Kernel], /) -> None: ...
def _syntax_tree(path: str, text: str, first_line: int) -> tuple[Any, ...]: ...  # For the tests.
def count_definition_lines(text: str) -> int: ...  # Of the def that starts it; 0 if malformed.
def ttir_entry(path: str, text: str) -> tuple[str, int, list[Any]]: ...  # Name, line, parameters.
def interpreting() -> bool: ...  # Whether the environment asks for the interpreter.
def cache_directory() -> str: ...
def cache_limit_bytes() -> int: ...
def cache_sizes(tunings: bool, /) -> list[int]: ...  # Of the tunings, or else of the kernels.
def cache_clear(tunings: bool, /) -> int: ...  # How many are left.
def stored_tunings() -> list[tuple[str, str, float, float, Config]]: ...
def serve_tuner() -> None: ...  # The life of a worker process; it never returns.

# Each of these raises an Error that says what to do if the thing is missing.
def compiler_info() -> tuple[str, str]: ...  # Command, version.
def nvrtc_info() -> tuple[str, int, int]: ...  # Path, major, minor.
def driver_version() -> int: ...  # 1000 * major + 10 * minor.
def gpus() -> list[tuple[str, str, int]]: ...  # Name, architecture, multiprocessors.
def processor_count(gpu: int) -> int: ...  # -1 stands for the CPU.
