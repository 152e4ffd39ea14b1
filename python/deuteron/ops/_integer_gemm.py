"""Products of bfloat16 matrices with integer weights, which are expanded in registers."""

from collections.abc import Sequence
from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._products import check_product, check_tensor

GROUP = 128
# With this many, converting a weight once costs less than converting it for each tile of rows.
MANY_ROWS = 8192
MANY_GRADIENT_ROWS = 1024
# Up to this many, a sum of outer products is as fast as memory takes it.
FEW_ROWS = 4
# With few rows, this many weights take long enough to pay for a second launch. Then K is cut into
# parts, which are so many that they load a GPU evenly.
MANY_WEIGHTS = 2**27
PART = 1024
LINE_BYTES = 128


def check_packed(x: torch.Tensor, w: torch.Tensor, w_axis: int, packing: int) -> None:
    check_product(x, w, w_axis, packing)
    assert x.dtype == torch.bfloat16, f"the left operand must be bfloat16, not {x.dtype}"
    assert w.dtype == torch.int8, f"w must be packed in int8, not {w.dtype}"


def halves(packed: torch.Tensor) -> list[torch.Tensor]:
    """The low and the high four bits of each byte, with their signs."""
    return [(packed << 4) >> 4, packed >> 4]


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """From [K / 2, N] to [K, N]."""
    return torch.stack(halves(packed), dim=1).flatten(0, 1).bfloat16()


def crumbs(packed: torch.Tensor) -> torch.Tensor:
    """From [N, K / 4] to [K, N]."""
    codes = packed[:, :, None] >> 2 * dl.arange(4) & 3
    return (codes - 2).flatten(1, 2).bfloat16().T


def scaled(
    codes: torch.Tensor, scales: torch.Tensor | None, zeros: torch.Tensor | None, k: Any, j: Any
) -> torch.Tensor:
    if scales is None:
        return codes
    weights = codes.float() * scales[k.id, j].float()[None, :]
    if zeros is not None:
        weights = weights + zeros[k.id, j].float()[None, :]
    return weights.bfloat16()


def expanded(
    w: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    packing: int,
    k: Any,
    j: Any,
) -> torch.Tensor:
    """The weights of the bytes `k` in the columns `j`. With `scales`, `k` spans one group."""
    if packing == 4:
        return crumbs(w[j, k])
    return scaled(nibbles(w[k, j]), scales, zeros, k, j)


@deuteron.kernel
def int4_gemm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Returns the product of a bfloat16 `x` [..., K] with signed 4-bit weights [K, N].

    Byte (j, n) of the int8 `w` [K / 2, N] has weight (2j, n) in its low half, and weight
    (2j + 1, n) in its high half.
    """
    assert x.dim() >= 2, f"x must have at least two axes, not the shape {x.shape}"
    rows = x.flatten(0, -2)
    check_packed(rows, w, 0, 2)
    out = x.new_empty([rows.size(0), w.size(1)])
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(w.size(0)):
            acc = dl.dot(rows[i, 2 * k.begin : 2 * k.end], nibbles(w[k, j]), acc=acc)
        out[i, j] = acc
    return out.view([*x.shape[:-1], w.size(1)])


@deuteron.kernel
def bf16xint16_gemm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Returns `x @ w` in bfloat16, for `x` [M, K] and `w` [K, N].

    One of them is bfloat16. The other is int16, and is first rounded to bfloat16.
    """
    check_product(x, w)
    assert (x.dtype, w.dtype) in [(torch.bfloat16, torch.int16), (torch.int16, torch.bfloat16)], (
        f"one operand must be bfloat16 and the other int16, not {x.dtype} and {w.dtype}"
    )
    if x.size(0) >= MANY_ROWS:
        w = w.bfloat16()
    out = x.new_empty([x.size(0), w.size(1)], dtype=torch.bfloat16)
    for i, j in dl.tile(out.shape):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(x.size(1)):
            acc = dl.dot(x[i, k].bfloat16(), w[k, j].bfloat16(), acc=acc)
        out[i, j] = acc
    return out


def _mixed_product(
    a: torch.Tensor,
    w: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    tiles: tuple[Any, Any],
    span: tuple[int, int, int | None],
) -> torch.Tensor:
    """One tile of the product. `span` has the first byte along K, the end, and a block size."""
    (i, j), (begin, end, block) = tiles, span
    packing = 4 if scales is None else 2
    acc = dl.zeros([i, j], dtype=torch.float32)
    for k in dl.tile(begin, end, block_size=block if scales is None else GROUP // 2):
        weights = expanded(w, scales, zeros, packing, k, j)
        acc = dl.dot(a[i, packing * k.begin : packing * k.end], weights, acc=acc)
    return acc


@deuteron.kernel
def mixed_gemm(
    a: torch.Tensor,
    w: torch.Tensor,
    scales: torch.Tensor | None = None,
    zeros: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the product of a bfloat16 `a` [M, K] with weights [K, N] of 2 or 4 bits.

    Without `scales`, `w` is int8 [N, K / 4]: bits 2i and 2i + 1 of byte (n, j) hold weight
    (4j + i, n) plus 2. With them, `w` is packed as for `int4_gemm`, and each group of 128 along K
    stands for `w * scales + zeros` in bfloat16. Both are bfloat16 [ceil(K / 128), N].
    """
    assert scales is not None or zeros is None, "zeros need scales"
    k_axis, packing = (1, 4) if scales is None else (0, 2)
    check_packed(a, w, k_axis, packing)
    n = w.size(1 - k_axis)
    for name, tensor in [("scales", scales), ("zeros", zeros)]:
        if tensor is not None:
            check_tensor(name, tensor, [deuteron.cdiv(a.size(1), GROUP), n], torch.bfloat16)
    out = a.new_empty([a.size(0), n])
    m, depth = a.size(0), w.size(k_axis)
    if m > FEW_ROWS or a.size(1) * n < MANY_WEIGHTS:
        for i, j in dl.tile(out.shape):
            out[i, j] = _mixed_product(a, w, scales, zeros, (i, j), (0, depth, None))
        return out
    sums = a.new_empty([deuteron.cdiv(a.size(1), PART), m, n], dtype=torch.float32)
    for part, i, j in dl.tile([depth, m, n], block_size=[PART // packing, None, None]):
        span = part.begin, part.end, LINE_BYTES
        sums[part.id, i, j] = _mixed_product(a, w, scales, zeros, (i, j), span)
    if scales is None:
        dl.register_block_size(1)  # A config has a third size, for K, whichever path is taken.
    for row, columns in dl.tile(out.shape, block_size=[1, 128]):
        out[row, columns] = sums[:, row, columns].sum(0)
    return out


@deuteron.kernel
def _left_gradient(
    grad: torch.Tensor,
    w: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    packing: dl.constexpr,
) -> torch.Tensor:
    """`grad @ weights.T`, for `packing` weights in each byte."""
    m, n = grad.size()
    depth = w.size(1 if packing == 4 else 0)
    group = None if scales is None else GROUP // 2
    out = grad.new_empty([m, packing * depth])
    if m >= MANY_GRADIENT_ROWS:
        weights = grad.new_empty([packing * depth, n])
        for k, j in dl.tile([depth, n], block_size=[group, None]):
            weights[packing * k.begin : packing * k.end, j] = expanded(
                w, scales, zeros, packing, k, j
            )
        for i, k in dl.tile(out.shape):
            acc = dl.zeros([i, k], dtype=torch.float32)
            for j in dl.tile(n):
                acc = dl.dot(grad[i, j], weights[k, j].T, acc=acc)
            out[i, k] = acc
        return out
    if m == 1 and scales is not None:
        # No weight is needed twice, so the scales go to the gradient, and the codes stay integers.
        for k in dl.tile(depth, block_size=4):
            own, totals = 2 * k.begin // GROUP, [dl.zeros([k]), dl.zeros([k])]
            for j in dl.tile(n):
                g = grad[0, j].float()
                factors = (g * scales[own, j].float())[None, :]
                shift = 0.0 if zeros is None else (g * zeros[own, j].float()).sum(0)
                totals = [
                    total + (codes.float() * factors).sum(1) + shift
                    for total, codes in zip(totals, halves(w[k, j]), strict=True)
                ]
            out[0, 2 * k.index], out[0, 2 * k.index + 1] = totals
        return out
    for i, k in dl.tile([m, depth], block_size=[None, group]):
        if packing == 2 and m <= FEW_ROWS:
            # A product for each half of the bytes, or two threads would read each of them.
            even, odd = dl.zeros([i, k]), dl.zeros([i, k])
            for j in dl.tile(n):
                g = grad[i, j]
                low, high = [half.bfloat16() for half in halves(w[k, j])]
                even = dl.dot(g, scaled(low, scales, zeros, k, j).T, acc=even)
                odd = dl.dot(g, scaled(high, scales, zeros, k, j).T, acc=odd)
            acc = torch.stack([even, odd], dim=2).flatten(1, 2)
        else:
            acc = dl.zeros([i, k, packing], dtype=torch.float32).flatten(1, 2)
            for j in dl.tile(n):
                acc = dl.dot(grad[i, j], expanded(w, scales, zeros, packing, k, j).T, acc=acc)
        out[i, packing * k.begin : packing * k.end] = acc
    return out


@deuteron.kernel
def _weight_gradient(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`x.T @ grad`."""
    out = x.new_empty([x.size(1), grad.size(1)])
    for k, j in dl.tile(out.shape):
        acc = dl.zeros([k, j], dtype=torch.float32)
        if x.size(0) <= FEW_ROWS:
            for row in dl.static_range(x.size(0)):
                acc = acc + x[row, k].float()[:, None] * grad[row, j].float()[None, :]
        else:
            for i in dl.tile(x.size(0)):
                acc = dl.dot(x[i, k].T, grad[i, j], acc=acc)
        out[k, j] = acc
    return out


@int4_gemm.backward
def _int4_backward(
    grad: torch.Tensor, x: torch.Tensor, w: torch.Tensor, *, needs: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    rows = grad.flatten(0, -2)
    return (
        _left_gradient(rows, w, None, None, 2).view(x.shape) if needs[0] else None,
        _weight_gradient(rows, x.flatten(0, -2)) if needs[1] else None,
    )


@mixed_gemm.backward
def _mixed_backward(
    grad: torch.Tensor,
    a: torch.Tensor,
    w: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    *,
    needs: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    packing = 4 if scales is None else 2
    da = _left_gradient(grad, w, scales, zeros, packing) if needs[0] else None
    return da, _weight_gradient(grad, a) if needs[1] else None, None, None
