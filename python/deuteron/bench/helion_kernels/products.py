"""Products of floats of 16 or 32 bits, and the MLPs that are made of them."""

from collections.abc import Callable

import helion
import helion.language as hl
import torch
from torch import Tensor

from .elementwise import Pullback, swiglu_gradients
from .ported import ported
from .split_products import split_product
from .tuned import Tuned

# From this ratio of the depth to the result's longer side, splitting the depth is worth a pass.
DEEP = 8


def gemm(run: Tuned, a: Tensor, b: Tensor) -> Tensor:
    return run(ported("gemm"), run.product(len(a), b.size(1), a.itemsize), a, b)


def addmm(run: Tuned, c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return run(ported("addmm"), run.product(len(a), b.size(1), a.itemsize), c, a, b)


def _operand_gradients(run: Tuned, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    over_rows: Callable[..., Tensor] = split_product if len(a) >= DEEP * max(b.shape) else gemm
    return [gemm(run, grad, b.T), over_rows(run, a.T, grad)]


def gemm_with_pullback(run: Tuned, a: Tensor, b: Tensor) -> Pullback:
    gemm(run, a, b)
    return lambda grad: _operand_gradients(run, grad, a, b)


def addmm_with_pullback(run: Tuned, c: Tensor, a: Tensor, b: Tensor) -> Pullback:
    addmm(run, c, a, b)
    return lambda grad: [grad.clone(), *_operand_gradients(run, grad, a, b)]


@helion.kernel
def _grouped_gemm(
    a: list[Tensor], b: list[Tensor], outs: list[Tensor], tallest: hl.constexpr
) -> None:
    depth, n = b[0].size()
    for i, j, group in hl.tile([tallest, n, len(a)], block_size=[None, None, 1]):
        for g in hl.static_range(len(a)):
            if group.begin == g:
                inside = (i.index < a[g].size(0))[:, None]
                acc = hl.zeros([i, j])
                for k in hl.tile(depth):
                    acc = hl.dot(hl.load(a[g], [i, k], extra_mask=inside), b[g][k, j], acc=acc)
                hl.store(outs[g], [i, j], acc, extra_mask=inside)


def grouped_gemm(run: Tuned, a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    n, tallest = b[0].size(1), max(map(len, a))
    outs = [left.new_empty([len(left), n]) for left in a]
    config = run.product(tallest, n * len(a), a[0].itemsize)
    groups = [[it[g] for g in range(len(a)) if len(a[g])] for it in (a, b, outs)]
    run(_grouped_gemm, config, *groups, tallest)
    return outs


@helion.kernel(fast_math=True)
def _gated_products(
    x: Tensor, w_gate: Tensor, w_up: Tensor, saved: Tensor | None, is_gelu: hl.constexpr
) -> Tensor:
    """`activation(x @ w_gate.T) * (x @ w_up.T)`. For a backward, `saved` gets both products."""
    hidden = x.new_empty([x.size(0), w_up.size(0)])
    for i, j in hl.tile(hidden.shape):
        a, b = hl.zeros([i, j]), hl.zeros([i, j])
        for k in hl.tile(x.size(1)):
            rows = x[i, k]
            a = hl.dot(rows, w_gate[j, k].T, acc=a)
            b = hl.dot(rows, w_up[j, k].T, acc=b)
        if saved is not None:
            hl.store(saved, [0, i.index, j.index], a)
            hl.store(saved, [1, i.index, j.index], b)
        inner = a
        if is_gelu:
            inner = 1.5957691216057308 * a * (1 + 0.044715 * a * a)
        hidden[i, j] = a * torch.sigmoid(inner) * b
    return hidden


def _hidden(
    run: Tuned, x: Tensor, w_gate: Tensor, w_up: Tensor, saved: Tensor | None, is_gelu: bool
) -> Tensor:
    config = run.product(len(x), len(w_up), x.itemsize, accumulators=2)
    return run(_gated_products, config, x, w_gate, w_up, saved, is_gelu)


def swiglu_mlp(run: Tuned, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    hidden = _hidden(run, x.flatten(0, -2), w_gate, w_up, None, is_gelu=False)
    return gemm(run, hidden, w_down.T).view(x.shape)


def geglu_mlp(run: Tuned, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    hidden = _hidden(run, x.flatten(0, -2), w_gate, w_up, None, is_gelu=True)
    return gemm(run, hidden, w_down.T).view(x.shape)


def swiglu_mlp_with_pullback(
    run: Tuned, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor
) -> Pullback:
    rows = x.flatten(0, -2)
    saved = x.new_empty([2, len(rows), len(w_up)])
    hidden = _hidden(run, rows, w_gate, w_up, saved, is_gelu=False)
    gemm(run, hidden, w_down.T)

    def pullback(grad: Tensor) -> list[Tensor]:
        grad = grad.flatten(0, -2)
        da, db = run(swiglu_gradients, {"block_sizes": [1024]}, gemm(run, grad, w_down), *saved)
        config = run.product(len(rows), x.size(-1), x.itemsize)
        config.pop("range_flattens", None)  # As in `choices.ADDMM`.
        dx = run(ported("addmm"), config, gemm(run, da, w_gate), db, w_up).view(x.shape)
        return [dx, gemm(run, da.T, rows), gemm(run, db.T, rows), gemm(run, grad.T, hidden)]

    return pullback
