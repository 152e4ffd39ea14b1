"""Trains a small Llama-style model on Deuteron's operators, and on PyTorch's to compare.

    python examples/train_llama.py                  # on a GPU if there is one
    python examples/train_llama.py --ops deuteron   # without the comparison
    torchrun --nproc-per-node 2 examples/train_llama.py

The linear layers and the optimiser are PyTorch's in both runs.
"""

import argparse
import json
import os
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist

# PyTorch would import this later. Its default arguments would then keep the process group alive,
# whose threads can abort the exit.
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import deuteron.ops

EPS = 1e-6


@dataclass(frozen=True)
class Size:
    vocabulary: int
    width: int
    layers: int
    heads: int
    hidden: int
    length: int
    batch: int  # Of all processes together.
    learning_rate: float


SIZES = {
    "tiny": Size(256, 32, 2, 2, 64, length=32, batch=4, learning_rate=3e-3),
    "small": Size(32000, 768, 12, 12, 2048, length=1024, batch=16, learning_rate=3e-4),
}


class TorchOps:
    """What `deuteron.ops` replaces, as one would write it for eager PyTorch."""

    embedding = staticmethod(F.embedding)

    @staticmethod
    def rms_norm(x, weight, eps):
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def rope(q, k, cos, sin):
        def rotate(x):
            a, b = x.chunk(2, dim=-1)
            return x * cos + torch.cat([-b, a], dim=-1) * sin

        return rotate(q), rotate(k)

    @staticmethod
    def flash_attention(q, k, v, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    @staticmethod
    def swiglu(gate, up):
        return F.silu(gate) * up

    @staticmethod
    def fused_linear_cross_entropy(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).float(), target)


OPS = {"deuteron": deuteron.ops, "torch": TorchOps}


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) * 0.02)


class Block(nn.Module):
    def __init__(self, size, ops):
        super().__init__()
        self.size, self.ops = size, ops
        self.attention_norm = nn.Parameter(torch.ones(size.width))
        self.q, self.k, self.v, self.o = (matrix(size.width, size.width) for _ in range(4))
        self.mlp_norm = nn.Parameter(torch.ones(size.width))
        self.gate, self.up = (matrix(size.hidden, size.width) for _ in range(2))
        self.down = matrix(size.width, size.hidden)

    def forward(self, x, cos, sin):
        """`x` is [batch * length, width]."""
        size, ops = self.size, self.ops
        y = ops.rms_norm(x, self.attention_norm, EPS)
        shape = (-1, size.length, size.heads, size.width // size.heads)
        q, k, v = (F.linear(y, w).view(shape).transpose(1, 2) for w in (self.q, self.k, self.v))
        q, k = ops.rope(q, k, cos, sin)
        y = ops.flash_attention(q, k, v, causal=True)
        x = x + F.linear(y.transpose(1, 2).reshape(x.shape), self.o)
        y = ops.rms_norm(x, self.mlp_norm, EPS)
        return x + F.linear(ops.swiglu(F.linear(y, self.gate), F.linear(y, self.up)), self.down)


class Llama(nn.Module):
    def __init__(self, size, ops):
        super().__init__()
        self.ops = ops
        self.embedding = matrix(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size, ops) for _ in range(size.layers))
        self.norm = nn.Parameter(torch.ones(size.width))
        self.head = matrix(size.vocabulary, size.width)
        frequencies = 10000 ** -torch.arange(0, 1, 2 * size.heads / size.width)
        angles = torch.outer(torch.arange(size.length), frequencies).repeat(1, 1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens, targets):
        x = self.ops.embedding(tokens.flatten(), self.embedding)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        x = self.ops.rms_norm(x, self.norm, EPS)
        return self.ops.fused_linear_cross_entropy(x, self.head, targets.flatten())


def make_text(size, steps):
    """Tokens [steps, batch, length + 1]: two words drawn by Zipf's law, then their translations."""
    generator = torch.Generator().manual_seed(1)
    groups = size.length // 4 + 1
    odds = 1 / torch.arange(1, size.vocabulary + 1)
    words = torch.multinomial(odds, steps * size.batch * groups * 2, True, generator=generator)
    words = words.view(steps, size.batch, groups, 2)
    translation = torch.randperm(size.vocabulary, generator=generator)
    return torch.cat([words, translation[words]], dim=-1).flatten(2)[..., : size.length + 1]


@dataclass
class Run:
    losses: list[float]
    step_ms: float  # The median.
    peak_mib: float | None  # On a GPU.


def train(ops, size, steps, device):
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if size.batch % processes:
        raise SystemExit(f"{processes} processes cannot share a batch of {size.batch}")
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    with device:
        model = Llama(size, ops).to(torch.bfloat16 if on_gpu else torch.float32)
    if processes > 1:
        model = DistributedDataParallel(model, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=size.learning_rate, fused=True)
    text = make_text(size, steps)[:, rank::processes].to(device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for batch in text:
        start = time.perf_counter()
        loss = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / processes
        if processes > 1:
            dist.all_reduce(loss)
        losses.append(loss.item())  # This waits for the step.
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    return Run(losses, statistics.median(seconds) * 1e3, peak)


def report(runs):
    print("step", *(f"{name:>9}" for name in runs))
    for step, losses in enumerate(zip(*(run.losses for run in runs.values()), strict=True), 1):
        if step == 1 or step % 5 == 0:
            print(f"{step:4}", *(f"{loss:9.4f}" for loss in losses))
    for name, run in runs.items():
        memory = f", at most {run.peak_mib:.0f} MiB" if run.peak_mib else ""
        print(f"{name}: {run.step_ms:.1f} ms a step{memory}")
    if len(runs) == 2:
        pairs = zip(runs["deuteron"].losses, runs["torch"].losses, strict=True)
        print(f"the losses differ by at most {max(abs(a / b - 1) for a, b in pairs):.3%}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--size", choices=SIZES, help="by default small on a GPU, and else tiny")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--ops", choices=OPS, help="train with only these")
    parser.add_argument("--json", type=Path, help="write the losses and the times there")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be positive")
    size = SIZES[options.size or ("small" if options.device == "cuda" else "tiny")]
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    names = [options.ops] if options.ops else list(OPS)
    runs = {name: train(OPS[name], size, options.steps, device) for name in names}
    if not dist.is_initialized() or dist.get_rank() == 0:
        report(runs)
        if options.json:
            options.json.write_text(json.dumps({name: asdict(run) for name, run in runs.items()}))
    if dist.is_initialized():
        dist.destroy_process_group()
    return runs


if __name__ == "__main__":
    main()
