from collections.abc import Callable
from typing import Any

from ._source import Source

__version__: str

class Kernel:
    def __init__(
        self,
        function: Callable[..., Any],
        source: Source,
        constexprs: list[bool],
        has_key: bool,
        interpret: bool,
        print_code: bool,
        reserved_sms: int,
        index_dtype: str,
        dot_precision: str,
        fast_math: bool,
        block_sizes: list[int],
        hints: dict[str, int],
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _to_code(self, args: tuple[Any, ...], emit: str, target: str | None) -> str: ...
    def _compile(self, args: tuple[Any, ...], target: str | None) -> tuple[float, float]: ...
    def reset(self) -> None: ...

def cache_directory() -> str: ...

# Each of these raises an Error that says what to do if the thing is missing.
def compiler_info() -> tuple[str, str]: ...  # Command, version.
def nvrtc_info() -> tuple[str, int, int]: ...  # Path, major, minor.
def driver_version() -> int: ...  # 1000 * major + 10 * minor.
def gpus() -> list[tuple[str, str, int]]: ...  # Name, architecture, multiprocessors.
def processor_count(gpu: int) -> int: ...  # -1 stands for the CPU.
