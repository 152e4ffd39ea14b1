"""Scales each row of a matrix to unit length, reading it once.

Run it to check the kernel and, on a GPU, to time it beside torch.compile.
"""

import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl
from deuteron.bench.example import check_and_time
from deuteron.bench.implementations import eager, torch_compile


@deuteron.kernel
def l2_normalize(x: torch.Tensor, eps: float = 1e-12) -> torch.Tensor:
    out = x.new_empty(x.size())
    for rows in dl.tile(x.size(0)):
        values = x[rows, :].float()
        length = torch.sqrt((values * values).sum(1, keepdim=True))
        out[rows, :] = values / length.clamp(min=eps)
    return out


def make_inputs(m: int, n: int, device: str) -> tuple[torch.Tensor]:
    return (torch.randn(m, n, dtype=torch.bfloat16, device=device),)


def reference(x: torch.Tensor) -> torch.Tensor:
    return F.normalize(x.double())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    args = make_inputs(16384, 6144, "cuda") if on_gpu else make_inputs(70, 6144, "cpu")
    rivals = [torch_compile(F.normalize), eager(F.normalize)]
    check_and_time(l2_normalize, args, reference(*args), rivals)


if __name__ == "__main__":
    main()
