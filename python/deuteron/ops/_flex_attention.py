"""Attention with the user's own scores and masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._attention import Average, check_dtypes, empty_average, group_size

Mod = Callable[..., torch.Tensor]
BLOCK = 128


@dataclass(frozen=True)
class BlockMask:
    """What a mask keeps of the blocks of 128 x 128 pairs, by batch, head and row of blocks."""

    runs: torch.Tensor
    """A row's count of runs, which are stretches of blocks that each keep some pair. Then, for each
    run, its first block and the block after its last."""
    is_full: torch.Tensor
    """Whether each block keeps all its pairs."""
    queries: int
    keys: int


def empty_tables(
    batch: int, heads: int, queries: int, keys: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = [batch, heads, deuteron.cdiv(queries, BLOCK)], deuteron.cdiv(keys, BLOCK)
    # Rows are multiples of 32 bytes, so that the load of a count brings in the first runs.
    return (
        torch.empty([*rows, 8 * deuteron.cdiv(columns + 2, 8)], dtype=torch.int32, device=device),
        torch.empty([*rows, columns], dtype=torch.bool, device=device),
    )


def _indices(b: Any, h: Any, i: Any, j: Any) -> tuple[torch.Tensor, ...]:
    """What a mod is called with. These tensors broadcast to a tile of scores."""
    batch, head = (dl.full([], tile.begin, dtype=i.index.dtype) for tile in (b, h))
    return batch, head, i.index[:, None], j.index[None, :]


@deuteron.kernel
def create_block_mask(
    mask_mod: Mod,
    batch: dl.constexpr,
    heads: dl.constexpr,
    queries: int,
    keys: int,
    device: torch.device,
) -> BlockMask:
    """Finds the blocks that `mask_mod(b, h, i, j)` leaves empty or full, for `flex_attention`.

    If the mask is the same for all the batch or for all heads, pass None or 1 for that size.
    """
    assert queries >= 0 and keys > 0, f"{queries} queries cannot attend to {keys} keys"
    assert min(batch or 1, heads or 1) > 0, f"batch and heads cannot be negative: {batch}, {heads}"
    runs, is_full = empty_tables(batch or 1, heads or 1, queries, keys, device)
    for b, h, i in dl.tile([*runs.shape[:2], queries], block_size=[1, 1, BLOCK]):
        count = 0
        in_run = False
        for j in dl.tile(keys, block_size=BLOCK):
            kept = mask_mod(*_indices(b, h, i, j)) & dl.full([i, j], True, dtype=torch.bool)
            is_full[b.begin, h.begin, i.id, j.id] = kept.all()
            if kept.any():
                if not in_run:
                    runs[b.begin, h.begin, i.id, 2 * count + 1] = j.id
                    count += 1
                runs[b.begin, h.begin, i.id, 2 * count] = j.id + 1
                in_run = True
            else:
                in_run = False
        runs[b.begin, h.begin, i.id, 0] = count
    return BlockMask(runs, is_full, queries, keys)


def _check_block_mask(mask: BlockMask, q: torch.Tensor, keys: int) -> None:
    assert isinstance(mask, BlockMask), "block_mask must come from deuteron.ops.create_block_mask"
    assert mask.queries == q.size(2) and mask.keys == keys, (
        f"block_mask is for {mask.queries} x {mask.keys} pairs, not {q.size(2)} x {keys}"
    )
    batch, heads = mask.runs.shape[:2]
    assert (batch == 1 or batch == q.size(0)) and (heads == 1 or heads == q.size(1)), (
        f"block_mask is for a batch of {batch} with {heads} heads, but q has shape {q.shape}"
    )


@deuteron.kernel(dot_precision="ieee", fast_math=True)
def flex_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: dl.constexpr = None,
) -> torch.Tensor:
    """Attention of `q` [B, Hq, M, D] to `k` [B, Hkv, N, D] and `v` [B, Hkv, N, Dv], with mods.

    As in FlexAttention, `score_mod(score, b, h, i, j)` changes a scaled score, and
    `mask_mod(b, h, i, j)` says whether a pair is kept. Both may read tensors that they capture. On
    a GPU their `tanh` and `log` are approximate. `scale` is `1 / sqrt(D)` by default. Head h reads
    the key head `h // (Hq / Hkv)`, and a query that sees no key gets zeros.

    A mask that compares sums of indices skips its leading and trailing empty tiles by itself. Any
    other skips them if `block_mask` is what `create_block_mask` makes of the same `mask_mod`.
    """
    group = group_size(q, k, v, head_axis=1)
    check_dtypes(q, k, v)
    keys = k.size(2)
    factor = 1 / math.sqrt(dl.specialize(q.size(3))) if scale is None else scale
    assert factor > 0, f"scale must be positive, not {factor}"
    rows = columns = None
    if block_mask is not None:
        assert mask_mod is not None, "a block_mask needs the mask_mod that it was made from"
        _check_block_mask(block_mask, q, keys)
        rows, columns = dl.register_block_size(BLOCK), dl.register_block_size(BLOCK)
        assert rows <= BLOCK and columns <= BLOCK, f"block sizes cannot exceed the mask's {BLOCK}"

    def step(average: Average, query: torch.Tensor, tiles: Any, is_masked: Any) -> Average:
        b, h, i, j = tiles
        scores = dl.dot(query, k[b.begin, h.begin // group, j, :].T)
        if score_mod is not None:
            scores = score_mod(scores * factor, *_indices(*tiles)).float().expand(i, j)
        if mask_mod is not None and is_masked:
            scores = torch.where(mask_mod(*_indices(*tiles)), scores, -math.inf)
        if score_mod is None:
            scores = scores * factor  # Here it joins the exponent's factor, and costs nothing.
        return average.add(scores, v[b.begin, h.begin // group, j, :])

    out = q.new_empty([*q.shape[:3], v.size(3)])
    for b, h, i in dl.tile(q.shape[:3], block_size=[1, 1, rows]):
        query = q[b.begin, h.begin, i, :]
        average = empty_average(i, v.size(3))
        if block_mask is None:
            for j in dl.tile(keys):
                average = step(average, query, (b, h, i, j), True)
        else:
            row = (b.begin, h.begin, i.begin // BLOCK)
            for run in range(block_mask.runs[(*row, 0)]):
                begin, end = (BLOCK * block_mask.runs[(*row, 2 * run + n)] for n in (1, 2))
                for j in dl.tile(begin, min(end, keys), block_size=columns):
                    is_full = block_mask.is_full[(*row, j.begin // BLOCK)]
                    average = step(average, query, (b, h, i, j), not is_full)
        out[b.begin, h.begin, i, :] = average.result_or_zeros()
    return out
