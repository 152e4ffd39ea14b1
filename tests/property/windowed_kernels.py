"""Writes random products of windows of larger tensors, with integer operands decoded on the way.

What lies round a window must not count, and must stay as it is. The numbers are small and whole.
"""

import random

import torch

MARGIN = 32
DECODERS = [
    "{w}",
    "{w} & 15",
    "({w} & 15) - 8",
    "{w} >> 4",
    "({w} >> 4) & 15",
    "(({w} >> 4) & 15) - 8",
    "({w} << 4) >> 4",
    "(({w} & 15) ^ 8) - 8",
    "({w} >> 2) & 3",
    "(({w} >> 6) & 3) - 2",
    "({w} & 127) - 100",
    "{w} & 0x70",
    "({w} >> 1) & 63",
    "({w}.int() & 255) - 128",
    "({w}.int() >> 3) & 31",
    "{w} % 16",
    "{w} // 16",
    "7 - ({w} & 7)",
    "({w} & 1) * 2 - 1",
    "({w} | 16) & 31",
    "({w} >> (k.index[{along}] % 2 * 4)) & 15",
    "torch.where(({w} & 15) >= 8, ({w} & 15) - 16, {w} & 15)",
]


class WindowedKernel:
    def __init__(self, seed):
        self.chance = chance = random.Random(f"windows {seed}")
        self.is_tidy = chance.random() < 0.7  # So that tiles qualify for TMA.
        sizes = [8, 16, 64, 72, 128, 200] + [1, 3, 100] * (not self.is_tidy)
        self.sizes = {axis: chance.choice(sizes) for axis in "ijk"}
        self.dtype = chance.choice([torch.float16, torch.bfloat16])
        self.coded = chance.choice([None, None, "a", "b", "b"])
        self.code_dtype = chance.choice([torch.int8, torch.int8, torch.uint8])
        self.out_dtype = chance.choice([torch.float32, torch.float32, self.dtype])
        self.views = {name: self.view() for name in ("a", "b", "out")}
        self.block_axes = "ijk"
        nested = chance.random() < 0.15
        span = ", ".join(self.bounds("k", True))
        loop = [f"for k in dl.tile({span}):"]
        if nested:
            loop = [
                f"for part in dl.tile({span}, block_size=96):",
                "    for k in dl.tile(part.begin, part.end):",
            ]
        dot = f"acc = dl.dot({self.operand('a', 'ik')}, {self.operand('b', 'kj')}, acc=acc)"
        begins, ends = zip(*(self.bounds(axis, False) for axis in "ij"), strict=True)
        body = ["acc = dl.zeros([i, j])", *loop, "    " * len(loop) + dot, self.store()]
        self.source = "\n".join(
            [
                "import torch\nimport deuteron.language as dl\n",
                "def kernel(a, b, out, whole, ends, shift):",
                f"    for i, j in dl.tile([{', '.join(begins)}], [{', '.join(ends)}]):",
                *(f"        {line}" for line in body),
                "    return whole",
            ]
        )

    def gap(self):
        return self.chance.choice([0, 0, 0, 16] + [1, 4, 8] * (not self.is_tidy))

    def view(self):
        """Whether it is turned; for each dimension, what lies before it and what it has spare."""
        return self.chance.random() < 0.35, [(self.gap(), 16 + self.gap()) for _ in range(2)]

    def bounds(self, axis, may_load):
        pick, size = self.chance.choice, self.sizes[axis]
        begins, ends = ["0"] * 5 + [str(min(it, size)) for it in (8, 3)], [str(size)] * 4
        if may_load:
            begins += ["ends[0] // 4", "ends[0] // 16 * 8"]
            ends += ["ends[1]", f"min(i.end, {size})"]
        return pick(begins), pick(ends)

    def index(self, axis):
        return self.chance.choice(
            [axis] * 6 + [f"{axis} + {it}" for it in (8, 16, 3, "shift")] + [f"{axis}.index + 8"]
        )

    def mask(self, axes):
        rows, columns = f"{axes[0]}.index[:, None]", f"{axes[1]}.index[None, :]"
        masks = [
            f"{rows} < 40",
            f"{columns} < 40",
            f"{rows} >= {columns}",
            f"{columns} < ends[1]",
            f"{rows} >= 8",
            f"{rows} < {self.sizes[axes[0]]}",
        ]
        return self.chance.choice(masks) if self.chance.random() < 0.2 else None

    def operand(self, name, axes):
        place = ", ".join(map(self.index, axes))
        mask = self.mask(axes)
        tile = f"dl.load({name}, [{place}], extra_mask={mask})" if mask else f"{name}[{place}]"
        if name != self.coded:
            return self.chance.choice([tile] * 5 + [f"({tile} + 1)", f"{tile}.abs()"])
        decoded = self.chance.choice(DECODERS).format(
            w=tile, along="None, :" if name == "a" else ":, None"
        )
        step = self.chance.choice(["", "", " - 8", " * 2", " * 0.5 + 1"])
        return f"(({decoded}).to({self.dtype}){step})"

    def store(self):
        place, mask = ", ".join(map(self.index, "ij")), self.mask("ij")
        if mask:
            return f"dl.store(out, [{place}], acc, extra_mask={mask})"
        return self.chance.choice(
            [f"out[{place}] = acc"] * 4
            + [f"out[{place}] += acc"]
            + [f"dl.atomic_add(out, [{place}], acc)"] * (self.out_dtype == torch.float32)
        )

    def arguments(self, device):
        generator = torch.Generator().manual_seed(0)

        def draw(name, axes, dtype):
            is_turned, margins = self.views[name]
            sizes = [self.sizes[it] + spare for it, (_, spare) in zip(axes, margins, strict=True)]
            shape = [-(-size // 16) * 16 + MARGIN for size in sizes]
            top = 128 if name == self.coded else 1
            whole = torch.randint(
                -top, top + 1, shape[:: -1 if is_turned else 1], generator=generator
            )
            whole = whole.to(device, self.code_dtype if name == self.coded else dtype)
            window = [slice(gap, gap + size) for (gap, _), size in zip(margins, sizes, strict=True)]
            return (whole.T if is_turned else whole)[*window], whole

        a, b = draw("a", "ik", self.dtype)[0], draw("b", "kj", self.dtype)[0]
        ends = torch.randint(self.sizes["k"] + 1, [2], generator=generator)
        return a, b, *draw("out", "ij", self.out_dtype), ends.to(device), 8 if self.is_tidy else 5
