"""Writes random kernels that work on the results of dots, at sizes that fill the tensor cores.

The numbers are small and whole, so sums are exact in any order.
"""

import random

import torch

SIZES = [8, 16, 24, 48, 64, 72, 96, 130, 150, 192, 200, 256]
STEPS = [
    "x + rows[h, {i}][{batch}:, None]",
    "x * columns[h, {j}][{batch}None, :]",
    "x + addend[h, {i}, {j}]",
    "x - x.amax(-1, keepdim=True)",
    "x + x.amin(-2, keepdim=True)",
    "x + x.clamp(-1, 1).sum(-2, keepdim=True)",
    "x + x.clamp(-1, 1).sum(-1, keepdim=True)",
    "x + x.amax(-1).amax(-1, keepdim=True)[..., None]",
    "x.clamp(-1, 1).cumsum(-1)",
    "x.clamp(-1, 1).cumsum(-2)",
    "torch.where({row}[{new}:, None] >= {column}[{new}None, :], x, 1.0)",
    "torch.where(x > 0, x, x.argmax(-1, keepdim=True).float())",
]


class ProductKernel:
    """`a` [I, K] times `b` [K, J], and perhaps that times `c` [J, N], with steps in between."""

    def __init__(self, seed):
        self.chance = chance = random.Random(f"products {seed}")
        self.sizes = {axis: chance.choice(SIZES) for axis in "ijkn"}
        self.dtype = chance.choice([torch.float16, torch.bfloat16, torch.bfloat16, torch.float32])
        self.is_batched = chance.random() < 0.25
        self.is_chained = chance.random() < 0.4
        self.is_tiled = {axis: chance.random() < 0.7 for axis in "ijk"}
        self.lines, self.depth, self.block_axes = [], 1, []
        self.write_body()
        head = "import torch\nimport deuteron.language as dl\n\n"
        self.source = f"{head}def kernel(a, b, c, rows, columns, addend):\n" + "\n".join(self.lines)

    def arguments(self, device):
        generator = torch.Generator().manual_seed(0)
        chance = random.Random(str(self.sizes))

        def draw(axes, dtype=torch.float32):
            shape = [2, *(self.sizes[it] for it in axes)]
            x = torch.randint(-1, 2, shape, generator=generator).to(device, dtype)
            return x.mT.contiguous().mT if len(axes) == 2 and chance.random() < 0.3 else x

        operands = [draw(axes, self.dtype) for axes in ("ik", "kj", "jn")]
        return *operands, draw("i"), draw("j"), draw("ij")

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def index(self, axis):
        return axis if self.is_tiled[axis] else ":"

    def open_loop(self, axis):
        if self.is_tiled[axis]:
            self.write(f"for {axis} in dl.tile({self.sizes[axis]}):")
            self.block_axes.append(axis)
            self.depth += 1

    def zeros(self, *axes):
        sizes = [it if self.is_tiled.get(it) else str(self.sizes[it]) for it in axes]
        return f"dl.zeros([{', '.join(['h'] * self.is_batched + sizes)}])"

    def lanes(self, axis):
        return f"{axis}.index" if self.is_tiled[axis] else f"dl.arange({self.sizes[axis]})"

    def write_steps(self):
        places = {
            "i": self.index("i"),
            "j": self.index("j"),
            "row": self.lanes("i"),
            "column": self.lanes("j"),
            "batch": ":, " * self.is_batched,
            "new": "None, " * self.is_batched,
        }
        for step in self.chance.sample(STEPS, self.chance.choice([0, 1, 1, 2, 3])):
            self.write(f"x = {step.format(**places)}")

    def write_result(self, name, columns):
        place = f"h, {self.index('i')}, {columns}"
        if self.chance.random() < 0.2:
            self.write(f"dl.atomic_add(out, [{place.replace(':', 'slice(None)')}], {name})")
        else:
            self.write(f"out[{place}] = {name}")

    def write_body(self):
        i, j, k = map(self.index, "ijk")
        shape = f"[2, {self.sizes['i']}, {self.sizes['n' if self.is_chained else 'j']}]"
        self.write(f"out = rows.new_zeros({shape})")
        is_turned = self.chance.random() < 0.2
        if is_turned:
            self.write("out = out.mT.contiguous().mT")
        roots = [it for it in "ij"[: 2 - self.is_chained] if self.is_tiled[it]]
        names, sizes = ", ".join(["h", *roots]), [2, *(self.sizes[it] for it in roots)]
        blocks = [None if self.is_batched else 1, *[None] * len(roots)]
        self.write(f"for {names}, in dl.tile({sizes}, block_size={blocks}):")
        self.block_axes += ["h"] * self.is_batched + roots
        self.depth += 1
        if not self.is_batched:
            self.write("h = h.begin")
        if self.is_chained:
            self.write(f"total = {self.zeros('i', 'n')}")
            self.open_loop("j")
        self.write(f"x = {self.zeros('i', 'j')}")
        self.open_loop("k")
        self.write(f"x = dl.dot(a[h, {i}, {k}], b[h, {k}, {j}], acc=x)")
        self.depth -= self.is_tiled["k"]
        self.write_steps()
        if self.is_chained:
            self.write(f"total = dl.dot(x.clamp(-9, 9).to(c.dtype), c[h, {j}, :], acc=total)")
            self.depth -= self.is_tiled["j"]
        self.write_result(*(("total", ":") if self.is_chained else ("x", j)))
        self.depth = 1
        self.write("return out")
