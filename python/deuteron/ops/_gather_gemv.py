from collections.abc import Sequence

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

# Rows are read in runs that are long enough for memory to stream, even if they are of bytes.
RUN = 1024
# The gradient of x is summed over this many parts of each matrix at once, and then over the parts.
PARTS = 64


def _resolved(index: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix that is safe to read, and whether `index` names it."""
    exists = (index >= -count) & (index < count)
    return torch.where(exists, index, 0).int() % count, exists


@deuteron.kernel
def gather_gemv(w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Returns `w[idx] @ x` [J, R] for `w` [E, R, C], `idx` [J] and `x` [C], in the dtype of `x`.

    `w` is int8 or like `x`. A negative index counts from the end; one out of range gives NaN.
    The straight-through gradient of an int8 `w` is that of `w[idx]`, [J, R, C].
    """
    assert w.dim() == 3, f"w must have three axes, not the shape {w.shape}"
    count, r, c = w.size()
    assert idx.dim() == 1, f"idx must be a vector, not of shape {idx.shape}"
    assert idx.dtype in (torch.int64, torch.int32), f"idx must be int64 or int32, not {idx.dtype}"
    assert x.shape == (c,), f"x must be [{c}], not {x.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    assert w.dtype in (torch.int8, x.dtype), f"w must be int8 or, like x, {x.dtype}, not {w.dtype}"
    assert count > 0, "w has no matrix to choose"
    out = x.new_empty([idx.size(0), r])
    for j, rows in dl.tile(out.size(), block_size=[1, None]):
        matrix, exists = _resolved(idx[j.begin], count)
        total = dl.zeros([rows], dtype=torch.float32)
        for k in dl.tile(c, block_size=max(1, min(c, RUN))):
            total = total + (w[matrix, rows, k].float() * x[None, k].float()).sum(1)
        out[j.begin, rows] = torch.where(exists, total, float("nan"))
    return out


@deuteron.kernel
def _gathered_gradients(
    grad: torch.Tensor,
    w: torch.Tensor,
    idx: torch.Tensor,
    x: torch.Tensor,
    of_matrices: dl.constexpr,
    of_x: dl.constexpr,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Those of `w[idx]` and of `x`, in one pass over the matrices."""
    count, r, c = w.size()
    gathered = idx.size(0)
    height = deuteron.next_power_of_2(max(dl.cdiv(r, PARTS), 32))
    parts = dl.cdiv(r, height)
    dw = x.new_empty([gathered, r, c] if of_matrices else [0, 0, 0])
    sums = x.new_empty([gathered * parts * of_x, c], dtype=torch.float32)
    for j, part, columns in dl.tile([gathered, r, c], block_size=[1, height, None]):
        matrix, exists = _resolved(idx[j.begin], count)
        total = dl.zeros([columns], dtype=torch.float32)
        for rows in dl.tile(part.begin, part.end):
            g = torch.where(exists, grad[j.begin, rows].float(), 0.0)[:, None]
            if of_x:
                total = total + (g * w[matrix, rows, columns].float()).sum(0)
            if of_matrices:
                dw[j.begin, rows, columns] = g * x[None, columns].float()
        if of_x:
            sums[j.begin * parts + part.id, columns] = total
    dx = x.new_empty([c])
    if of_x:
        for columns in dl.tile(c):
            dx[columns] = sums[:, columns].sum(0)
    return dw if of_matrices else None, dx if of_x else None


@deuteron.kernel
def _table_gradient(
    grad: torch.Tensor, w: torch.Tensor, idx: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    """That of all of `w`, in which a matrix sums over the indices that name it."""
    dw = w.new_empty(w.size())
    for e, rows, columns in dl.tile(w.size(), block_size=[1, None, None]):
        g = dl.zeros([rows], dtype=torch.float32)
        for j in range(idx.size(0)):
            matrix, exists = _resolved(idx[j], w.size(0))
            g = g + torch.where(exists & (matrix == e.begin), grad[j, rows].float(), 0.0)
        dw[e.begin, rows, columns] = g[:, None] * x[None, columns].float()
    return dw


@gather_gemv.backward
def _backward(
    grad: torch.Tensor,
    w: torch.Tensor,
    idx: torch.Tensor,
    x: torch.Tensor,
    *,
    needs: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    of_table = needs[0] and w.is_floating_point()
    of_matrices = needs[0] and not of_table
    dw = dx = None
    if of_matrices or needs[2]:
        dw, dx = _gathered_gradients(grad, w, idx, x, of_matrices, needs[2])
    return _table_gradient(grad, w, idx, x) if of_table else dw, None, dx
