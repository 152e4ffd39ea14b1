"""Products whose depth is split among programs if they have few tiles, as our compiler does.

The weights may be integers, which are expanded in registers.
"""

import helion
import helion.language as hl
import torch
from helion import cdiv, next_power_of_2
from torch import Tensor

from deuteron.ops._integer_gemm import GROUP, MANY_ROWS

from .tuned import ENOUGH_TILES, Tuned

LEAST_SPLIT_DEPTH = 256


@helion.kernel
def _partial_products(
    x: Tensor,
    w: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    out: Tensor,
    packing: hl.constexpr,
) -> None:
    """`out[s] = x[s] @ w[s]`, with `packing` weights along the depth in each element of `w`."""
    splits, m, n = out.size()
    for i, j, s in hl.tile([m, n, splits], block_size=[None, None, 1]):
        acc = hl.zeros([i, j])
        for k in hl.tile(w.size(1)):
            packed = w[s.begin, k, j]
            if packing == 1:
                left, weights = x[s.begin, i, k], packed.to(x.dtype)
            else:
                depth = packing * k.begin + hl.arange(packing * k.block_size)
                left = hl.load(x, [s.begin, i, depth], extra_mask=(depth < x.size(2))[None, :])
                if packing == 2:
                    codes = torch.stack([(packed << 4) >> 4, packed >> 4], dim=1)
                else:
                    crumbs = [packed, packed >> 2, packed >> 4, packed >> 6]
                    codes = (torch.stack(crumbs, dim=1) & 3) - 2
                values = codes.reshape(packing * k.block_size, j.block_size).float()
                if scales is not None:
                    values = values * scales[s.begin, k.begin // 64, j].float()[None, :]
                if zeros is not None:
                    values = values + zeros[s.begin, k.begin // 64, j].float()[None, :]
                weights = values.to(x.dtype)
            acc = hl.dot(left, weights, acc=acc)
        out[s.begin, i, j] = acc


@helion.kernel
def _summed(parts: Tensor, dtype: torch.dtype) -> Tensor:
    out = parts.new_empty([parts.size(1)], dtype=dtype)
    for i in hl.tile(parts.size(1)):
        out[i] = parts[:, i].sum(0)
    return out


def _splits(tiles: int, programs: int, depth: int, unit: int) -> int:
    """A power of two that gives about that many programs, and whole units of depth to each."""
    splits = 1
    while tiles * splits < programs and depth >= 2 * splits * LEAST_SPLIT_DEPTH:
        if depth % (2 * splits * unit):
            break
        splits *= 2
    return splits


def split_product(
    run: Tuned,
    x: Tensor,
    w: Tensor,
    packing: int = 1,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
) -> Tensor:
    (m, depth), n = x.size(), w.size(1)
    rows, columns, depth_bytes = run.choice.sizes
    step, warps = depth_bytes // x.itemsize, run.choice.warps
    programs = ENOUGH_TILES if warps == 8 else 3 * ENOUGH_TILES
    if m <= rows // 2:  # Only the weights count, and many small programs stream them best.
        rows, columns, step, warps = max(next_power_of_2(m), 16), columns // 2, 2 * step, 4
    if scales is not None:
        step = min(step, GROUP)
    tiles = cdiv(m, rows) * cdiv(n, columns)
    splits = _splits(tiles, programs, depth, 8 if packing == 1 else GROUP)
    out = x.new_empty([splits, m, n], dtype=x.dtype if splits == 1 else torch.float32)
    left = x.unflatten(1, (splits, -1)).transpose(0, 1)
    right = [it if it is None else it.unflatten(0, (splits, -1)) for it in (w, scales, zeros)]
    config = run.choice.config(rows, columns, step // packing, num_warps=warps)
    if splits > 1 and run.choice.persistent:  # No room to stage a float32 tile for its store.
        config["indexing"] = [config["indexing"], config["indexing"], "pointer"]
    run(_partial_products, config, left, *right, out, packing)
    if splits > 1:
        config = {"block_sizes": [max(2048 // splits, 64)]}
        out = run(_summed, config, out.view(splits, -1), x.dtype)
    return out.view(m, n)


def bf16xint16_gemm(run: Tuned, x: Tensor, w: Tensor) -> Tensor:
    return split_product(run, x.bfloat16(), w.bfloat16() if len(x) >= MANY_ROWS else w)


def int4_gemm(run: Tuned, x: Tensor, w: Tensor) -> Tensor:
    return split_product(run, x.flatten(0, -2), w, 2).view(*x.shape[:-1], -1)


def mixed_gemm(
    run: Tuned, a: Tensor, w: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
) -> Tensor:
    if scales is None:
        return split_product(run, a, w.T, 4)
    return split_product(run, a, w, 2, scales, zeros)
