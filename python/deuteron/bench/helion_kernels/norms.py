"""RMS norm and layer norm. Their backwards share kernels, in which RMS norm has no means."""

import helion
import helion.language as hl
import torch
from torch import Tensor

from .elementwise import Pullback
from .ported import ported
from .tuned import Tuned

# Of a longer row, the input and the gradients do not fit in an SM's registers. Twice as much does
# if the loads are staged in shared memory.
LONGEST_FUSED_ROW = 8192


def rms_norm(run: Tuned, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return run(ported("rms_norm"), run.rows(x.size(1)), x, weight, eps)


def layer_norm(run: Tuned, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return run(ported("layer_norm"), run.rows(x.size(1)), x, weight, bias, eps)


def welford(run: Tuned, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return run(ported("welford"), run.rows(x.size(1)), weight, bias, x)


@helion.kernel
def _norm_and_statistics(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    out = torch.empty_like(x)
    means = x.new_empty([x.size(0)], dtype=torch.float32)
    scales = torch.empty_like(means)
    for rows in hl.tile(x.size(0)):
        values = x[rows, :].float()
        if bias is not None:
            mean = values.mean(1)
            means[rows] = mean
            values = values - mean[:, None]
        scale = torch.rsqrt((values * values).mean(1) + eps)
        scales[rows] = scale
        result = values * scale[:, None] * weight[None, :].float()
        if bias is not None:
            result = result + bias[None, :].float()
        out[rows, :] = result
    return out, means, scales


@helion.kernel
def _fused_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    means: Tensor | None,
    scales: Tensor,
    span: hl.constexpr,
) -> tuple[Tensor, Tensor]:
    """That of `x`, and those of the weight and the bias over each `span` of rows."""
    m, n = x.size()
    sums = scales.new_empty([1 + (means is not None), (m + span - 1) // span, n])
    dx = torch.empty_like(x)
    for part in hl.tile(m, block_size=span):
        dw = torch.zeros_like(weight[:], dtype=torch.float32)
        db = torch.zeros_like(dw)
        for rows in hl.tile(part.begin, part.end):
            g, values = grad[rows, :].float(), x[rows, :].float()
            scale = scales[rows][:, None]
            if means is not None:
                values = values - means[rows][:, None]
                db = db + g.sum(0)
            normal = values * scale
            dw = dw + (g * normal).sum(0)
            weighted = g * weight[None, :].float()
            rest = weighted - normal * ((weighted * normal).sum(1, keepdim=True) / n)
            if means is not None:
                rest = rest - weighted.sum(1, keepdim=True) / n
            dx[rows, :] = rest * scale
        sums[0, part.id, :] = dw
        if means is not None:
            sums[1, part.id, :] = db
    return dx, sums


@helion.kernel
def _input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, means: Tensor | None, scales: Tensor
) -> Tensor:
    dx = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        values, scale = x[rows, :].float(), scales[rows][:, None]
        if means is not None:
            values = values - means[rows][:, None]
        normal, weighted = values * scale, grad[rows, :].float() * weight[None, :].float()
        along = (weighted * normal).mean(1, keepdim=True)
        if means is not None:
            weighted = weighted - weighted.mean(1, keepdim=True)
        dx[rows, :] = (weighted - normal * along) * scale
    return dx


@helion.kernel
def _parameter_sums(
    grad: Tensor, x: Tensor, means: Tensor | None, scales: Tensor, span: hl.constexpr
) -> Tensor:
    m, n = x.size()
    sums = scales.new_empty([1 + (means is not None), (m + span - 1) // span, n])
    for j, part in hl.tile([n, m], block_size=[None, span]):
        dw, db = hl.zeros([j]), hl.zeros([j])
        for rows in hl.tile(part.begin, part.end):
            g, values = grad[rows, j].float(), x[rows, j].float()
            if means is not None:
                values = values - means[rows][:, None]
                db = db + g.sum(0)
            dw = dw + (g * values * scales[rows][:, None]).sum(0)
        sums[0, part.id, j] = dw
        if means is not None:
            sums[1, part.id, j] = db
    return sums


@helion.kernel
def _merged_sums(sums: Tensor, dtype: torch.dtype) -> Tensor:
    out = sums.new_empty([sums.size(0), sums.size(2)], dtype=dtype)
    for j, which in hl.tile([sums.size(2), sums.size(0)], block_size=[None, 1]):
        out[which.begin, j] = sums[which.begin, :, j].sum(0)
    return out


def _with_pullback(
    run: Tuned, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Pullback:
    m, n = x.size()
    by_rows = run.rows(n)
    _, means, scales = run(_norm_and_statistics, by_rows, x, weight, bias, eps)
    statistics = None if bias is None else means, scales
    is_fused = n <= min(run.choice.sizes[0], LONGEST_FUSED_ROW * run.choice.stages)
    # An SM has room for one program with long rows, or for several with short ones.
    programs = (128 if n > 4096 else 256 if n > 1024 else 512) if is_fused else 32
    span = helion.next_power_of_2(helion.cdiv(m, programs))

    def pullback(grad: Tensor) -> list[Tensor]:
        if is_fused:
            rows = min(by_rows["block_sizes"][0], span)
            config = run.choice.config(
                rows, num_warps=by_rows["num_warps"], range_num_stages=[0, run.choice.stages]
            )
            dx, sums = run(_fused_gradients, config, grad, x, weight, *statistics, span)
        else:
            dx = run(_input_gradient, by_rows, grad, x, weight, *statistics)
            sums = run(_parameter_sums, {"block_sizes": [512, 8]}, grad, x, *statistics, span)
        config = {"block_sizes": [16 if is_fused else 128], "num_warps": 8}
        return [dx, *run(_merged_sums, config, sums, weight.dtype)]

    return pullback


def rms_norm_with_pullback(run: Tuned, x: Tensor, weight: Tensor, eps: float) -> Pullback:
    return _with_pullback(run, x, weight, None, eps)


layer_norm_with_pullback = _with_pullback
