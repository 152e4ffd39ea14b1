# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from . import _norm_backward
from ._launch import ROW_CONFIGS, whole_row
from ._pullback import Pullback

CONFIGS = ROW_CONFIGS
BACKWARD_CONFIGS = _norm_backward.CONFIGS


@triton.jit
def _rms_norm(x, weight, out, scales, n, eps, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * n
    i = tl.arange(0, BLOCK)
    values = tl.load(x + first + i, i < n, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / n + eps)
    normalized = values * scale
    tl.store(out + first + i, normalized.to(x.dtype.element_ty) * tl.load(weight + i, i < n), i < n)
    if scales is not None:
        tl.store(scales + tl.program_id(0), scale)


def run(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scales: torch.Tensor | None = None,
    *,
    per_thread: int,
) -> torch.Tensor:
    """Saves each row's factor in `scales`, if that is given."""
    m, n = x.shape
    out = torch.empty_like(x)
    _rms_norm[(m,)](x, weight, out, scales, n, eps, **whole_row(n, per_thread))
    return out


def with_pullback(
    x: torch.Tensor, weight: torch.Tensor, eps: float, *, per_thread: int, **config: int
) -> Pullback:
    scales = x.new_empty(len(x), dtype=torch.float32)
    run(x, weight, eps, scales, per_thread=per_thread)
    return lambda g: _norm_backward.gradients(g, x, weight, None, scales, **config)
