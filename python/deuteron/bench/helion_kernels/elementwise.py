"""Operators that reduce nothing."""

from collections.abc import Callable

import helion
import helion.language as hl
import torch
from torch import Tensor

from .ported import ported
from .tuned import Tuned

Pullback = Callable[[Tensor], list[Tensor]]


def vector_add(run: Tuned, x: Tensor, y: Tensor) -> Tensor:
    return run(ported("vector_add"), run.choice.config(*run.choice.sizes), x, y)


def vector_exp(run: Tuned, x: Tensor) -> Tensor:
    return run(ported("vector_exp"), run.choice.config(*run.choice.sizes), x)


@helion.kernel
def _exp_gradient(grad: Tensor, y: Tensor) -> Tensor:
    dx = torch.empty_like(y)
    for i in hl.tile(y.size(0)):
        dx[i] = grad[i] * y[i]
    return dx


def vector_exp_with_pullback(run: Tuned, x: Tensor) -> Pullback:
    y = vector_exp(run, x)
    return lambda grad: [run(_exp_gradient, run.choice.config(*run.choice.sizes), grad, y)]


def swiglu(run: Tuned, a: Tensor, b: Tensor) -> Tensor:
    return run(ported("swiglu"), run.choice.config(1, *run.choice.sizes), a, b)


def geglu(run: Tuned, a: Tensor, b: Tensor) -> Tensor:
    return run(ported("geglu"), run.choice.config(1, *run.choice.sizes), a, b)


@helion.kernel(fast_math=True)
def swiglu_gradients(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    incoming, gate, up = grad.view(-1), a.view(-1), b.view(-1)
    da, db = torch.empty_like(gate), torch.empty_like(up)
    for i in hl.tile(gate.size(0)):
        x = gate[i].float()
        sigmoid = torch.sigmoid(x)
        weighted = incoming[i].float() * sigmoid
        da[i] = weighted * up[i].float() * (1 + x * (1 - sigmoid))
        db[i] = weighted * x
    return da.view(a.shape), db.view(b.shape)


def swiglu_with_pullback(run: Tuned, a: Tensor, b: Tensor) -> Pullback:
    swiglu(run, a, b)
    return lambda grad: [*run(swiglu_gradients, run.choice.config(*run.choice.sizes), grad, a, b)]


@helion.kernel
def _dropout(x: Tensor, p: float, seed: int) -> Tensor:
    """With Triton's Philox, since Helion's own emulates each product in 16-bit pieces."""
    n = x.size(0)
    quarter, scale = (n + 63) // 64 * 16, 1 / (1 - p)
    out = torch.empty_like(x)
    for quad in hl.tile(quarter):
        like = hl.zeros([quad])
        chances = hl.inline_triton(
            "tl.rand4x({0}, {1})", (seed, quad.index), (like, like, like, like)
        )
        for k in hl.static_range(4):
            i = quad.index + k * quarter
            kept = hl.load(x, [i], extra_mask=i < n).float() * scale
            hl.store(out, [i], torch.where(chances[k] >= p, kept, 0.0), extra_mask=i < n)
    return out


def low_mem_dropout(run: Tuned, x: Tensor, p: float, seed: int) -> Tensor:
    return run(_dropout, run.choice.config(*run.choice.sizes), x, p, seed)


def embedding(run: Tuned, idx: Tensor, weight: Tensor) -> Tensor:
    # If rows repeat, all tokens take one run of columns before the next, while it is in the cache.
    order = [1, 0] if idx.numel() > weight.size(0) else [0, 1]
    config = run.choice.config(run.choice.sizes[0] // 256, loop_orders=[order])
    return run(ported("embedding"), config, idx, weight)


@helion.kernel
def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    batch, _, length, d = q.size()
    half = d // 2
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    for i, t, n in hl.tile([half, length, batch], block_size=[None, None, 1]):
        cos_a = cos[n.begin, t, i].float()[None, :, :]
        cos_b = cos[n.begin, t, i + half].float()[None, :, :]
        sin_a = sin[n.begin, t, i].float()[None, :, :]
        sin_b = sin[n.begin, t, i + half].float()[None, :, :]
        for h in hl.tile(q.size(1)):
            qa, qb = q[n.begin, h, t, i].float(), q[n.begin, h, t, i + half].float()
            q_out[n.begin, h, t, i] = qa * cos_a - qb * sin_a
            q_out[n.begin, h, t, i + half] = qb * cos_b + qa * sin_b
        for g in hl.tile(k.size(1)):
            ka, kb = k[n.begin, g, t, i].float(), k[n.begin, g, t, i + half].float()
            k_out[n.begin, g, t, i] = ka * cos_a - kb * sin_a
            k_out[n.begin, g, t, i + half] = kb * cos_b + ka * sin_b
    return q_out, k_out


def rope(run: Tuned, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    heads, half = 8, helion.next_power_of_2(q.size(3) // 2)
    tokens = max(run.choice.sizes[0] // (heads * half), 1)
    config = run.choice.config(min(half, run.choice.sizes[0] // heads), tokens, heads, heads)
    tables = (table.expand(q.size(0), -1, -1) for table in (cos, sin))
    return run(_rope, config, q, k, *tables)
