"""Each way to run Triton code with Deuteron, on a GPU if there is one. See docs/triton.md."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import deuteron
import deuteron.language as dl


@triton.jit
def double(x: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)


@triton.jit
def times(v: tl.tensor, factor: float = 2.0) -> tl.tensor:
    return v * factor


def plain(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    deuteron.from_triton(double)[(triton.cdiv(len(x), 256),)](x, out, len(x), BLOCK=256)
    return out


@deuteron.kernel
def launch(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    double[(dl.cdiv(x.size(0), 256),)](x, out, x.size(0), BLOCK=256)
    return out


@deuteron.kernel
def one_program(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for i in dl.tile(x.size(0), block_size=256):
        double[i.id](x, out, x.size(0), BLOCK=256)
    return out


@deuteron.kernel
def function(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for i in dl.tile(x.size(0)):
        out[i] = times(x[i])
    return out


@deuteron.kernel
def triton_kernel(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for i in dl.tile(x.size(0)):
        out[i] = dl.triton_kernel(times, {"v": x[i], "factor": 2.0}, output_like=x[i])
    return out


@deuteron.kernel
def inline_triton(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for i in dl.tile(x.size(0)):
        out[i] = dl.inline_triton("tl.fma({0}, 1.0, {0})", (x[i],), output_like=x[i])
    return out


def command_line(x: torch.Tensor) -> torch.Tensor:
    types = {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    compiled = triton.compile(ASTSource(double, types, {"BLOCK": 256}), GPUTarget("cuda", 90, 32))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "double.ttir").write_text(compiled.asm["ttir"])
        np.save(Path(folder, "x.npy"), x.cpu().numpy())
        words = f"run double.ttir --grid {triton.cdiv(len(x), 256)} --out . "
        words += f"--arg x.npy --arg f32[{len(x)}] --arg {len(x)}"
        subprocess.run([sys.executable, "-m", "deuteron", *words.split()], cwd=folder, check=True)
        return torch.from_numpy(np.load(Path(folder, "out.npy"))).to(x.device)


def main() -> None:
    x = torch.randn(1000, device="cuda" if torch.cuda.is_available() else "cpu")
    for form in (plain, launch, one_program, function, triton_kernel, inline_triton, command_line):
        torch.testing.assert_close(form(x), 2 * x)
        print(f"{form.__name__} doubles on {x.device.type}")


if __name__ == "__main__":
    main()
