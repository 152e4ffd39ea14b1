"""A search that the user asks for by name; see `BoundKernel.tune`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._baseline import copies_of, restoring
from ._config import Config
from ._errors import make_error
from ._tuning import Tuner, Tuning

if TYPE_CHECKING:
    from ._kernel import Kernel, Names


def _result_of(tuner: Tuner) -> Tuning:
    if tuner.result is None:
        advice = "check that it runs untuned, and that no tensor holds the addresses of others"
        raise make_error("config", tuner.failure, advice)
    return tuner.result


def search(
    kernel: Kernel, args: tuple[Any, ...], effort: str, budget_seconds: float | None
) -> Tuning | None:
    """None if the back end cannot be timed."""
    tuner = Tuner(kernel, kernel.bind(args).values, effort, budget_seconds, warns=False)
    return _result_of(tuner) if kernel._tune(args, tuner) else None


def with_backward(
    kernel: Kernel,
    args: tuple[Any, ...],
    forward: Tuning,
    effort: str,
    budget_seconds: float | None,
    wrt: Names | None,
) -> Tuning:
    """Tunes the backward on random gradients, and adds its advice to the forward's config."""
    import torch

    from ._nests import mapped

    generator = torch.Generator().manual_seed(0)

    def gradient_of(result: torch.Tensor) -> torch.Tensor:
        dtype = (
            result.dtype if result.is_floating_point() and result.itemsize > 1 else torch.float32
        )
        # Drawing them all would take longer than many a search.
        pool = torch.randn(65521, generator=generator).to(result.device, dtype)
        return pool.repeat(result.numel() // len(pool) + 1)[: result.numel()].view(result.shape)

    fields = {name: it for name, it in forward.config.items() if name != "backward_launches"}
    twin = kernel._twin(Config(fields))
    tuner = twin._backward_tuner = Tuner(twin, None, effort, budget_seconds, warns=False)
    if twin._footprint(args, {})[1]:
        args = copies_of(args)
    with restoring(twin._footprint(args, {})[1]):
        result, pullback = twin.with_pullback(args, wrt=wrt)
        pullback(mapped(gradient_of, result))
    backward = _result_of(tuner)
    config = Config(fields, backward_launches=backward.config.get("launches"))
    return forward._replace(config=config, backward=backward)
