"""Counts the compilations of three operators with `static_shapes=False`, and times them on a GPU.

One kernel first serves 50 seeded sizes, each checked against PyTorch. Then that same kernel is
timed on the operator's large shapes, interleaved with one that was compiled for each shape.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import deuteron
from deuteron import ops
from deuteron.bench.report import aligned
from deuteron.bench.timing import Budget, time_together

SIZES = 50
Args = tuple[Any, ...]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def draw_sizes(*most: int) -> Iterator[list[int]]:
    """Spread over all magnitudes; every other draw is of multiples of 8."""
    generator = random.Random(0)
    for i in range(SIZES):
        unit = 8 if i % 2 else 1
        yield [unit * (2 + int((limit / unit) ** generator.random() ** 0.5)) for limit in most]


def rows(m: int, n: int) -> Args:
    return (randn(m, n, dtype=torch.float32),)


def matrices(m: int, n: int, k: int) -> Args:
    return randn(m, k, dtype=torch.float16), randn(n, k, dtype=torch.float16).T


def heads(batch: int, count: int, length: int, *, d: int, causal: bool) -> Args:
    return (*(randn(batch, count, length, d) for _ in range(3)), causal)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def measure(
    name: str,
    static: deuteron.Kernel,
    reference: Callable[..., torch.Tensor],
    make: Callable[..., Args],
    most: tuple[int, ...],
    large: tuple[int, ...],
) -> list[str]:
    dynamic = deuteron.kernel(static.fn, static_shapes=False)
    for sizes in [*draw_sizes(*most), large]:
        args = make(*sizes)
        want = reference(*args).float()
        tolerance = 1e-4 if args[0].dtype == torch.float32 else 2e-2
        if not (dynamic(*args) - want).abs().max() <= tolerance * want.abs().max():
            raise SystemExit(f"{name} is wrong at {sizes}")
    static(*args)
    calls = {"static": partial(static, *args), "dynamic": partial(dynamic, *args)}
    times = {k: t.median_us for k, t in time_together(calls, "cuda", Budget(10, 100, 9)).items()}
    return [
        name,
        str(large),
        str(dynamic.variant_count),
        f"{times['static']:.1f}",
        f"{times['dynamic']:.1f}",
        f"{times['static'] / times['dynamic']:.2f}",
    ]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    table = [
        ["operator", "large shape", "variants", "static us", "dynamic us", "ratio"],
        measure(
            "softmax", ops.softmax, partial(F.softmax, dim=1), rows, (4096, 16384), (4096, 12672)
        ),
        measure("gemm", ops.gemm, torch.mm, matrices, (4096,) * 3, (4096,) * 3),
    ]
    for d in (64, 128):
        for causal in (False, True):
            make = partial(heads, d=d, causal=causal)
            name = f"flash_attention D {d}{' causal' if causal else ''}"
            table.append(
                measure(name, ops.flash_attention, attend, make, (2, 16, 2048), (4, 48, 4096))
            )
    print(aligned(table, 2))


if __name__ == "__main__":
    main()
