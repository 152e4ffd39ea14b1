"""Reductions along rows."""

import helion
import helion.language as hl
import torch
from torch import Tensor

from .elementwise import Pullback
from .ported import ported
from .tuned import Tuned

PART = 8192


@helion.kernel
def _row_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    out = x.new_empty([x.size(0)], dtype=dtype)
    for rows in hl.tile(x.size(0)):
        out[rows] = x[rows, :].float().sum(1)
    return out


def sum(run: Tuned, x: Tensor, dim: int) -> Tensor:
    if x.dim() == 2:
        return run(_row_sums, run.rows(x.size(dim)), x.movedim(dim, 1), x.dtype)
    parts = x
    if len(x) > 16 * PART and len(x) % PART == 0:
        parts = run(_row_sums, run.rows(PART), x.view(-1, PART), torch.float32)
    config = run.rows(len(parts)) | {"block_sizes": [1]}
    return run(_row_sums, config, parts[None], x.dtype).view([])


def softmax(run: Tuned, x: Tensor) -> Tensor:
    return run(ported("softmax"), run.rows(x.size(1)), x)


@helion.kernel(fast_math=True)
def _online_softmax(x: Tensor) -> Tensor:
    m, n = x.size()
    height, chunk = hl.register_block_size(m), hl.register_block_size(n)
    out = x.new_empty([m, n])
    for rows in hl.tile(m, block_size=height):
        top, total = hl.full([rows], float("-inf")), hl.zeros([rows])
        for j in hl.tile(n, block_size=chunk):
            values = x[rows, j].float()
            new_top = torch.maximum(top, values.amax(1))
            total = total * torch.exp(top - new_top) + torch.exp(values - new_top[:, None]).sum(1)
            top = new_top
        for j in hl.tile(n, block_size=chunk):
            out[rows, j] = torch.exp(x[rows, j].float() - top[:, None]) * (1 / total)[:, None]
    return out


def softmax_long_fp16(run: Tuned, x: Tensor) -> Tensor:
    return run(_online_softmax, run.rows(x.size(1), own_loop=True), x)


@helion.kernel
def _softmax_gradient(grad: Tensor, y: Tensor) -> Tensor:
    dx = torch.empty_like(y)
    for rows in hl.tile(y.size(0)):
        g, p = grad[rows, :].float(), y[rows, :].float()
        dx[rows, :] = p * (g - (g * p).sum(1, keepdim=True))
    return dx


def _softmax_pullback(run: Tuned, y: Tensor) -> Pullback:
    return lambda grad: [run(_softmax_gradient, run.rows(y.size(1)), grad, y)]


def softmax_with_pullback(run: Tuned, x: Tensor) -> Pullback:
    return _softmax_pullback(run, softmax(run, x))


def softmax_long_fp16_with_pullback(run: Tuned, x: Tensor) -> Pullback:
    return _softmax_pullback(run, softmax_long_fp16(run, x))


@helion.kernel
def _gather_gemv(w: Tensor, idx: Tensor, x: Tensor) -> Tensor:
    count, r, c = w.size()
    height, width = hl.register_block_size(r), hl.register_block_size(c)
    out = x.new_empty([idx.size(0), r])
    for rows, j in hl.tile([r, idx.size(0)], block_size=[height, 1]):
        index = idx[j.begin]
        exists = (index >= -count) & (index < count)
        matrix = torch.where(exists, index, 0).int() % count
        total = hl.zeros([rows, width])
        for k in hl.tile(c, block_size=width):
            total = total + w[matrix, rows, k].float() * x[None, k].float()
        out[j.begin, rows] = torch.where(exists, total.sum(1), float("nan"))
    return out


def gather_gemv(run: Tuned, w: Tensor, idx: Tensor, x: Tensor) -> Tensor:
    return run(_gather_gemv, run.choice.config(*run.choice.sizes), w, idx, x)
