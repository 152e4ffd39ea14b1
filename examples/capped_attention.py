"""Attention whose scores get a tanh cap, and then a bias for each key.

Run it to check the kernel and, on a GPU, to time it beside compiled FlexAttention.
"""

import math
from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import flex_attention

import deuteron
import deuteron.language as dl
from deuteron.bench.accuracy import by_rows
from deuteron.bench.attention import approximate_tanh
from deuteron.bench.example import check_and_time
from deuteron.bench.implementations import torch_compile

CAP = 20.0


@deuteron.kernel(fast_math=True)  # Allows the GPU's approximate tanh.
def capped_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, cap: dl.constexpr = CAP
) -> torch.Tensor:
    batch, heads, queries, d = q.size()
    scale = 1 / (math.sqrt(d) * cap)
    out = q.new_empty(q.size())
    for b, h, i in dl.tile([batch, heads, queries], block_size=[1, 1, None]):
        query = q[b.begin, h.begin, i, :]
        top = dl.full([i], float("-inf"))
        total = dl.zeros([i])
        acc = dl.zeros([i, d])
        for j in dl.tile(k.size(2)):
            scores = dl.dot(query, k[b.begin, h.begin, j, :].T)
            scores = cap * torch.tanh(scores * scale) + bias[None, j].float()
            new_top = torch.maximum(top, scores.amax(1))
            alpha = torch.exp(top - new_top)
            weights = torch.exp(scores - new_top[:, None])
            total = total * alpha + weights.sum(1)
            acc = dl.dot(weights.to(v.dtype), v[b.begin, h.begin, j, :], acc=acc * alpha[:, None])
            top = new_top
        out[b.begin, h.begin, i, :] = acc / total[:, None]
    return out


def make_inputs(batch: int, heads: int, s: int, d: int, device: str) -> tuple[torch.Tensor, ...]:
    q, k, v = (torch.randn(batch, heads, s, d, device=device).bfloat16() for _ in range(3))
    return 8 * q, k, v, torch.randn(s, device=device).bfloat16()  # Scores that feel the cap.


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = q @ k.mT / math.sqrt(q.size(-1))
        return (CAP * torch.tanh(scores / CAP) + bias).softmax(-1) @ v

    heads = (tensor.flatten(0, 1) for tensor in (q, k, v))
    return by_rows(attend, *heads, row_elements=q.size(2) * k.size(2)).view(q.shape)


def flex_with(tanh: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    def formula(q, k, v, bias):
        def score_mod(score, b, h, i, j):
            return CAP * tanh(score * (1 / CAP)) + bias[j]

        return flex_attention(q, k, v, score_mod)

    return formula


def main() -> None:
    on_gpu = torch.cuda.is_available()
    args = make_inputs(4, 16, 4096, 128, "cuda") if on_gpu else make_inputs(1, 2, 328, 128, "cpu")
    tanhs = {"exact_tanh": torch.tanh, "approximate_tanh": approximate_tanh()}
    rivals = [torch_compile(flex_with(tanh), f"flex_{name}") for name, tanh in tanhs.items()]
    check_and_time(capped_attention, args, reference(*args), rivals)


if __name__ == "__main__":
    main()
