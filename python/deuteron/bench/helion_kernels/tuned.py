"""Launches Helion kernels under one choice, which it fits to the sizes of the problem."""

from collections.abc import Callable
from typing import Any

import helion
import torch
from helion import cdiv, next_power_of_2

from .choices import Choice, Config
from .isolation import inductor_restored

# With one tile for each of this many of an H100's 132 SMs, smaller tiles gain nothing.
ENOUGH_TILES = 96
# A loop over a row keeps partial results of its own size beside what it loads.
LONGEST_LOOP_CHUNK = 16384


class Tuned:
    """One candidate for one case. It keeps compiled functions, and no tensors."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, kernel: Any, config: Config, *args: Any) -> Any:
        key = kernel, *[(it.shape, it.stride()) for it in args if isinstance(it, torch.Tensor)]
        if key not in self._compiled:
            self._compiled[key] = _compile(kernel, config, args)
        return self._compiled[key](*args)

    def rows(self, length: int, own_loop: bool = False) -> Config:
        return row_config(self.choice, length, own_loop)

    def product(self, m: int, n: int, itemsize: int, accumulators: int = 1) -> Config:
        """For a tile loop over [m, n] and one over the depth. Accumulators share the columns."""
        tallest, widest, depth_bytes = self.choice.sizes
        rows, columns = min(tallest, max(next_power_of_2(m), 16)), widest
        while cdiv(m, rows) * cdiv(n * accumulators, columns) < ENOUGH_TILES:
            if columns > widest // 4 and (columns >= rows or rows <= tallest // 4):
                columns //= 2
            elif rows > tallest // 4:
                rows //= 2
            else:
                break
        # Small tiles go deeper, in the same shared memory.
        depth_bytes *= next_power_of_2((tallest + widest) // (rows + columns) + 1) // 2
        warps = self.choice.warps if rows * columns >= 128 * 128 else 4
        sizes = rows, columns // accumulators, depth_bytes // itemsize
        return self.choice.config(*sizes, num_warps=warps)


def row_config(choice: Choice, length: int, own_loop: bool = False) -> Config:
    """For a tile loop over rows. Helion loops along a long row, unless the kernel has its own."""
    longest, per_thread = choice.sizes
    whole = next_power_of_2(length)
    chunk = whole if whole <= longest else min(longest, LONGEST_LOOP_CHUNK)
    rows = max(4 * 32 * per_thread // chunk, 1)
    warps = min(rows * chunk // (32 * per_thread), 32)
    if own_loop:
        return choice.config(rows, chunk, num_warps=warps)
    return choice.config(rows, num_warps=warps, reduction_loops=[chunk if chunk < whole else None])


def _compile(kernel: Any, config: Config, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Helion keeps what it binds, so the candidates of a case trace a kernel once between them."""
    settings = kernel.settings
    settings.disable_autotuner_heuristics = True  # They only seed its search.
    settings.ignore_warnings = [helion.exc.TensorOperationInWrapper]
    settings.dot_precision = "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32"
    with inductor_restored():
        return kernel.bind(args).compile_config(helion.Config(**config))
