"""What a module's `with_pullback` returns."""

from collections.abc import Callable

import torch

Pullback = Callable[[torch.Tensor], list[torch.Tensor]]
"""From the gradient of the result, those of the inputs."""
