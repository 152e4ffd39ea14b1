"""A matrix product with a bias and a GELU, in one kernel.

Run it to check the kernel and, on a GPU, to time it beside torch.compile.
"""

import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl
from deuteron.bench.example import check_and_time
from deuteron.bench.implementations import eager, torch_compile


@deuteron.kernel
def linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    out = x.new_empty([x.size(0), weight.size(0)])
    for i, j in dl.tile(out.size()):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(x.size(1)):
            acc = dl.dot(x[i, k], weight[j, k].T, acc=acc)
        out[i, j] = F.gelu(acc + bias[None, j].float())
    return out


def formula(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight, bias))


def make_inputs(m: int, n: int, k: int, device: str) -> tuple[torch.Tensor, ...]:
    x, weight, bias = (torch.randn(shape, device=device) for shape in ([m, k], [n, k], [n]))
    return x.bfloat16(), (weight / k**0.5).bfloat16(), bias.bfloat16()


def reference(*args: torch.Tensor) -> torch.Tensor:
    return formula(*(tensor.double() for tensor in args))


def main() -> None:
    on_gpu = torch.cuda.is_available()
    args = make_inputs(4096, 4096, 4096, "cuda") if on_gpu else make_inputs(264, 280, 200, "cpu")
    check_and_time(linear_gelu, args, reference(*args), [torch_compile(formula), eager(formula)])


if __name__ == "__main__":
    main()
