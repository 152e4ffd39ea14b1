"""The most that the device moves and computes, as measured, and how near a row comes to that."""

import functools
from collections.abc import Mapping
from functools import partial

import torch

from .conditions import has_fp8, input_dtypes
from .model import Case
from .timing import Budget, Timed, time_together

BANDWIDTH = "gbps"
SIZES = {"cuda": (2**30, 8192), "cpu": (2**26, 512)}  # Bytes of the copy; the side of the products.


def _products(side: int, device: str) -> dict[str, Timed]:
    def operands(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = torch.randn(2, side, side, device=device).to(dtype)
        return a, b.T

    calls: dict[str, Timed] = {"fp32": partial(torch.mm, *operands(torch.float32))}
    if device == "cuda":
        calls["half"] = partial(torch.mm, *operands(torch.bfloat16))
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        one = torch.ones((), device=device)
        calls["fp8"] = partial(
            torch._scaled_mm,
            *operands(torch.float8_e4m3fn),
            one,
            one,
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
    return calls


@functools.cache
def ceilings(device: str) -> dict[str, float]:
    """GB/s of a large copy, and TFLOP/s of the library's large product for each kind of operand."""

    def best_us(call: Timed) -> float:
        call()
        return time_together({"": call}, device, Budget(0, 0, min_rounds=5))[""].median_us

    moved_bytes, side = SIZES[device]
    source = torch.rand(moved_bytes // 8, device=device)
    found = {
        BANDWIDTH: moved_bytes / 1e3 / best_us(partial(torch.empty_like(source).copy_, source))
    }
    found |= {unit: 2 * side**3 / 1e6 / best_us(it) for unit, it in _products(side, device).items()}
    del source
    torch.cuda.empty_cache()
    return {name: float(f"{value:.4g}") for name, value in found.items()}


def unit_of(case: Case) -> str:
    """The ceiling of its arithmetic. Quantised operands are widened for a backward."""
    dtypes = input_dtypes(case.operator, case.variant)
    if has_fp8(dtypes) and case.operator.mode == "fwd":
        return "fp8"
    is_narrow = any(dtype.itemsize <= 2 for dtype in dtypes)
    return "half" if is_narrow or case.variant.precision not in ("", "fp32") else "fp32"


def floor_us(case: Case, found: Mapping[str, float]) -> float:
    """The longer of the times that its least bytes and its least arithmetic take."""
    cost = case.cost()
    tflops = found.get(unit_of(case), found["fp32"])
    arithmetic_us = 0 if case.operator.memory_bound else cost.flops / 1e6 / tflops
    return max(cost.bytes / 1e3 / found[BANDWIDTH], arithmetic_us)
