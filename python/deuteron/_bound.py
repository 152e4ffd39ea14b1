"""A kernel with example arguments: its code, its config and its tuning."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._config import Config
from ._errors import make_error
from ._settings import Settings, autotuning_is_disallowed
from ._tuning import Tuner, Tuning

if TYPE_CHECKING:
    from ._kernel import Kernel, Names


class CompileTimes(NamedTuple):
    """How long one specialization took to compile."""

    passes_seconds: float
    """Deuteron's own work, from parsing to emission."""
    native_seconds: float
    """NVRTC or the C++ compiler, or else reading the disk cache; and loading the code."""


class ConfigSpec(NamedTuple):
    """What a kernel's config may hold, for some arguments."""

    default_config: Callable[[], Config]
    """Gives the cost model's choice."""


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

    @property
    def settings(self) -> Settings:
        return self.kernel.settings

    @property
    def configs(self) -> list[Config]:
        return self.kernel.configs

    @property
    def config_spec(self) -> ConfigSpec:
        return ConfigSpec(lambda: self._under({})._config_in_use())

    def to_code(
        self,
        emit: str | Mapping[str, Any] | None = None,
        target: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        backward: bool = False,
        wrt: Names | None = None,
        emit_repro_caller: bool = False,
        output_origin_lines: bool | None = None,
    ) -> str:
        """The text of each launch in turn: "ir", "cuda", "ptx", "cpp", or else what a call runs.

        "mlir" gives one module, with the host code too. `backward` asks for the derived backward,
        and `wrt` alone for the forward that goes with it; see `Kernel.vjp`. A config may stand
        first, as in Helion, whose last two keywords have no effect.
        """
        if isinstance(emit, Mapping):
            emit, config = None, emit
        if not isinstance(emit, str | None):
            advice = "choose ir, cuda, ptx, cpp or mlir, or pass a Config"
            raise make_error("argument", f"there is no kind of code called {emit!r}", advice)
        args, wanted = self._select(backward, wrt)
        return self._under(config).kernel._to_code(args, emit, target, wanted, backward)

    def to_triton_code(self, config: Mapping[str, Any] | None = None, **options: Any) -> str:
        """Helion's name for `to_code`. The text is Deuteron's own CUDA or C++, never Triton."""
        return self.to_code(config=config, **options)

    def compile(
        self, target: str | None = None, *, backward: bool = False, wrt: Names | None = None
    ) -> CompileTimes:
        """Compiles what a call would, or else for `target`, into the disk cache. Runs nothing.

        If that has been done, as by a call, it only reports how long it took then. `backward`
        and `wrt` are as in `to_code`.
        """
        args, wanted = self._select(backward, wrt)
        return CompileTimes(*self.kernel._compile(args, target, wanted, backward))

    def compile_config(
        self, config: Mapping[str, Any] | None = None, *, allow_print: bool = True
    ) -> Kernel:
        """A kernel that runs with `config`, compiled for these arguments. This one stays."""
        bound = self._under(config)
        bound.compile()
        return bound.kernel

    def set_config(self, config: Mapping[str, Any]) -> None:
        """Pins `config` for the kernel's calls with arguments of this kind, if it is legal."""
        self.kernel._pin(self._args, Config(config))

    def autotune(
        self, args: Sequence[Any] | None = None, *, force: bool = True, **options: Any
    ) -> Config:
        """Tunes with the kernel's `autotune_effort`, pins the result, and gives it in full.

        Without `force`, it only picks among the kernel's configs, if it has any. The arguments stay
        as they are. Where nothing can be timed, as in the interpreter, it gives the config in use.
        """
        bound = self if args is None else self.kernel.bind(args)
        is_free = force or not self.configs
        if is_free:
            _check_allowed()
        effort = self.settings.autotune_effort if is_free else "none"
        tuner = Tuner(self.kernel, bound.values, effort)
        if effort != "none" or len(self.configs) > 1:
            self.kernel._tune(bound._args, tuner)
        bound.set_config(tuner.result.config if tuner.result else bound._config_in_use())
        return bound._config_in_use()

    def tune(
        self,
        effort: str = "quick",
        budget_seconds: float | None = None,
        *,
        backward: bool = False,
        wrt: Names | None = None,
    ) -> Tuning:
        """Searches anew, and tells of every candidate. It pins nothing.

        `backward` tunes the derived backward too, for the gradients that `wrt` names.
        """
        from ._search import search, with_backward

        if effort not in ("quick", "full") or not (budget_seconds is None or budget_seconds >= 0):
            problem = f"cannot tune with the effort {effort!r} and the budget {budget_seconds!r}"
            raise make_error("argument", problem, "choose quick or full, and no negative budget")
        _check_allowed()
        _, wanted = self._select(backward, wrt)
        tuning = search(self.kernel, self._args, effort, budget_seconds)
        if tuning is None:
            advice = "pass real tensors, and unset DEUTERON_INTERPRET and DEUTERON_EMULATE"
            raise make_error("config", f"this call of {self.kernel.name} cannot be timed", advice)
        if wanted is None:
            return tuning
        return with_backward(self.kernel, self._args, tuning, effort, budget_seconds, wrt)

    @property
    def values(self) -> tuple[Any, ...]:
        """The arguments, followed by the defaults of the other parameters."""
        rest = list(inspect.signature(self.kernel.fn).parameters.values())[len(self._args) :]
        return (*self._args, *(parameter.default for parameter in rest))

    def _select(self, backward: bool, wrt: Names | None) -> tuple[tuple[Any, ...], Any]:
        """The arguments, and the tensors whose gradients are wanted, or None for the plain code."""
        if not backward and wrt is None:
            return self._args, None
        if self.kernel.has_custom_backward:
            problem = f"the backward of {self.kernel.name} is written by hand"
            raise make_error("argument", problem, "bind the kernels that it calls")
        from ._vjp import select

        return select(self.kernel, self._args, wrt)

    def _under(self, config: Mapping[str, Any] | None) -> BoundKernel:
        return self if config is None else self.kernel._with_config(config).bind(self._args)

    def _config_in_use(self) -> Config:
        given, block_sizes, tunables = self.kernel._choices(self._args)
        return Config({**given, **tunables}, block_sizes=[size or None for size in block_sizes])


def _check_allowed() -> None:
    if autotuning_is_disallowed():
        raise make_error(
            "config",
            "autotuning is disallowed in this environment",
            "give the kernel a config, or unset DEUTERON_DISALLOW_AUTOTUNING and HELION_'s",
        )
