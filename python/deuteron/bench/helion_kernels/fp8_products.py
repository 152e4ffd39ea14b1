"""Products of 8-bit floats. As ours do, they leave the sum over K in the tensor cores."""

import helion
import helion.language as hl
import torch
from torch import Tensor

from .choices import ROWS
from .ported import ported
from .tuned import Tuned, row_config


@helion.kernel
def _scaled_product(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ w.T + bias`, with a scale for each row of each, or with one for all."""
    out = x.new_empty([x.size(0), w.size(0)], dtype=dtype)
    for i, j in hl.tile(out.shape):
        acc = hl.zeros([i, j])
        for k in hl.tile(x.size(1)):
            acc = hl.dot(x[i, k], w[j, k].T, acc=acc)
        if w_scale.size(0) == 1:
            acc = acc * (x_scale[0] * w_scale[0])
        else:
            acc = acc * x_scale[i][:, None] * w_scale[j][None, :]
        if bias is not None:
            acc = acc + bias[j].float()[None, :]
        out[i, j] = acc
    return out


def fp8_gemm(run: Tuned, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    dtype = torch.bfloat16 if scale_a.dim() else torch.float16
    config = run.product(len(a), b.size(1), 1)
    return run(_scaled_product, config, a, b.T, scale_a.view(-1), scale_b.view(-1), None, dtype)


def fp8_gemm_rowwise(
    run: Tuned, xq: Tensor, wq: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None
) -> Tensor:
    config = run.product(len(xq), len(wq), 1)
    return run(_scaled_product, config, xq, wq, x_scale, w_scale, bias, torch.bfloat16)


def fp8_gemm_blockwise(
    run: Tuned, xq: Tensor, wq: Tensor, x_scale: Tensor, w_scale: Tensor
) -> Tensor:
    rows = min(run.choice.sizes[0], max(helion.next_power_of_2(len(xq)), 16))
    return run(ported("fp8_gemm_blockwise"), run.choice.config(rows), xq, wq, x_scale, w_scale)


@helion.kernel
def _grouped_product(
    a: Tensor, weights: Tensor, m_sizes: Tensor, a_scale: Tensor, scales: Tensor
) -> Tensor:
    m, (groups, n, depth) = a.size(0), weights.size()
    out = a.new_empty([m, n], dtype=torch.bfloat16)
    for i, j, g in hl.tile([m, n, groups], block_size=[None, None, 1]):
        count = m_sizes[g.begin]
        if i.begin < count:
            start = torch.where(hl.arange(groups) < g.begin, m_sizes[:], 0).sum(0).int()
            rows, inside = start + i.index, i.index < count
            acc = hl.zeros([i, j])
            for k in hl.tile(depth):
                left = hl.load(a, [rows, k], extra_mask=inside[:, None])
                acc = hl.dot(left, weights[g.begin, j, k].T, acc=acc)
            row_scale = hl.load(a_scale, [rows], extra_mask=inside)
            acc = acc * row_scale[:, None] * scales[g.begin, j][None, :]
            hl.store(out, [rows, j], acc, extra_mask=inside[:, None])
    return out


def fp8_gemm_rowwise_grouped(
    run: Tuned, a: Tensor, b: Tensor, m_sizes: Tensor, a_scale: Tensor, b_scale: Tensor
) -> Tensor:
    weights, scales = b.unflatten(0, (len(m_sizes), -1)), b_scale.view(len(m_sizes), -1)
    config = run.product(len(a), weights.size(1), 1)
    return run(_grouped_product, config, a, weights, m_sizes, a_scale, scales)


@helion.kernel(fast_math=True)
def _quantised(x1: Tensor, x2: Tensor, is_norm: hl.constexpr) -> tuple[Tensor, Tensor]:
    hq = x1.new_empty(x1.shape, dtype=torch.float8_e4m3fn)
    h_scale = x1.new_empty([x1.size(0)], dtype=torch.float32)
    for i in hl.tile(x1.size(0)):
        x = x1[i, :].float()
        if is_norm:
            h = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * x2[None, :].float()
        else:
            h = x * torch.sigmoid(x) * x2[i, :].float()
        largest = h.abs().amax(-1).clamp(min=1e-12)
        hq[i, :] = h * (448.0 / largest)[:, None]
        h_scale[i] = largest / 448.0
    return hq, h_scale


def fp8_fused_quant_gemm_rowwise(
    run: Tuned, x1: Tensor, x2: Tensor, wq: Tensor, w_scale: Tensor
) -> Tensor:
    config = row_config(ROWS[0 if len(x1) > 128 else 2], x1.size(1))
    hq, h_scale = run(_quantised, config, x1, x2, x2.dim() == 1)
    return fp8_gemm_rowwise(run, hq, wq, h_scale, w_scale, None)
