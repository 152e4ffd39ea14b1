"""Writes random kernels whose loops carry values of every rank, over rows long enough for a GPU.

An axis is a letter: r for the rows of the root, k for a loop's tile, and m for a whole slice. The
numbers are small and whole, so sums are exact in any order.
"""

import random
from dataclasses import dataclass

import torch

AXES = "rkm"


@dataclass(frozen=True)
class Value:
    text: str
    axes: str

    def over(self, axes):
        """Spelt so that it broadcasts against a tile of `axes`."""
        if self.axes in ("", axes):
            return self.text
        return f"{self.text}[{', '.join(':' if it in self.axes else 'None' for it in axes)}]"


def ordered(axes):
    return "".join(it for it in AXES if it in axes)


class CarryingKernel:
    def __init__(self, seed):
        self.chance = random.Random(f"carries {seed}")
        pick = self.chance.choice
        self.sizes = {
            "r": pick([1, 3, 9]),
            "k": pick([40, 300, 1024, 2052]),
            "m": pick([3, 32, 72]),
        }
        self.has_row_tiles = pick([False, True])
        self.is_jagged = not self.has_row_tiles and pick([False, True])
        self.lines, self.depth, self.count = [], 1, 0
        self.results, self.block_axes = {}, []
        self.write_root()
        head = [
            f"{name} = x_r.new_zeros([{', '.join(f'x_{it}.size(0)' for it in axes)}])"
            for name, axes in self.results.items()
        ]
        parameters = ", ".join(f"x_{axes}" for axes in self.input_axes())
        self.source = "\n".join(
            [
                "import torch\nimport deuteron.language as dl\n",
                f"def kernel({parameters}, ends):",
                *(f"    {line}" for line in head),
                *self.lines,
                f"    return {', '.join(self.results)},",
            ]
        )

    @staticmethod
    def input_axes():
        return ["r", "k", "m", "rk", "rm", "km", "rkm"]

    def arguments(self, device):
        generator = torch.Generator().manual_seed(0)
        shapes = [[self.sizes[it] for it in axes] for axes in self.input_axes()]
        tensors = [torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes]
        ends = torch.randint(self.sizes["k"] + 1, [self.sizes["r"]], generator=generator)
        return [tensor.to(device) for tensor in (*tensors, ends)]

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def define(self, text, axes, prefix="v"):
        value = Value(self.name(prefix), axes)
        self.write(f"{value.text} = {text}")
        return value

    def tiled(self, axes):
        return axes if self.has_row_tiles else axes.replace("r", "")

    @staticmethod
    def index(axes):
        return ", ".join(":" if it == "m" else it for it in axes)

    def load(self, within, needed=""):
        options = [it for it in self.input_axes() if set(needed) <= set(it) <= set(within)]
        axes = self.chance.choice(options)
        return self.define(f"x_{axes}[{self.index(axes)}]", self.tiled(axes))

    def mixed(self, value, known, within):
        """`value`, changed by another whose axes are `within`. It grows by at most 2."""
        fitting = [it for it in known if set(it.axes) <= set(within)]
        other = self.chance.choice([*fitting, None]) or self.load(within)
        axes = ordered(value.axes + other.axes)
        form = self.chance.choice(
            ["{} + {}.clamp(-2, 2)", "{} * {}.clamp(-1, 1)", "torch.where({1} > 0, {0}, 1.0)"]
        )
        return self.define(form.format(value.over(axes), other.over(axes)), axes)

    def reduced(self, value, axis, kind):
        text = f"{value.text}.{kind}({value.axes.index(axis)})"
        return self.define(text, value.axes.replace(axis, ""))

    def tile(self, known):
        """One that runs along k."""
        value = self.load(AXES, needed="k")
        for _ in range(self.chance.choice([0, 0, 1, 2])):
            value = self.mixed(value, known, AXES)
        if self.chance.random() < 0.1:
            dim = self.chance.choice([n for n, it in enumerate(value.axes) if it != "r"])
            value = self.define(f"{value.text}.cumsum({dim}).clamp(-4, 4)", value.axes)
        if self.chance.random() < 0.15:
            mask = Value(f"(k.index {self.chance.choice(['<', '>='])} 37)", "k").over(value.axes)
            value = self.define(f"torch.where({mask}, {value.text}, 0.0)", value.axes)
        return value

    def term(self, carry, known, kind):
        """Of a tile, without the axes that the carry lacks, and perhaps without more."""
        if kind == "sum" and carry.axes == "rm" and self.chance.random() < 0.4:
            return self.define("dl.dot(x_rk[r, k].half(), x_km[k, :].half())", "rm")
        value = self.tile(known)
        for axis in self.chance.sample(value.axes, len(value.axes)):
            if axis not in carry.axes or (axis == "m" and self.chance.random() < 0.3):
                value = self.reduced(value, axis, kind)
        return value

    def update(self, carry, known):
        kind, form = self.chance.choice(
            [
                ("sum", "{} + {}"),
                ("sum", "{1} + {0}"),
                ("sum", "{} * {factor} + {}"),
                ("sum", "{} - {}"),
                ("amax", "torch.maximum({}, {})"),
                ("amin", "torch.minimum({1}, {0})"),
                ("amax", "{} + {}"),
            ]
        )
        is_guarded = self.chance.random() < 0.15
        if is_guarded:
            self.write("if x_k[k.begin] >= 0:")
        self.depth += is_guarded
        term = self.term(carry, known, kind)
        factor = self.chance.choice([carry, *known, Value("x_k[k.begin]", "")])
        factor = factor if set(factor.axes) <= set(carry.axes) else carry
        sign = f"{factor.over(carry.axes)}.sign()"
        self.write(f"{carry.text} = {form.format(carry.text, term.over(carry.axes), factor=sign)}")
        self.depth -= is_guarded

    def store(self, value):
        axes = ordered("r" + value.axes)
        name = self.name("out")
        self.results[name] = axes
        if self.chance.random() < 0.2:
            place = self.index(axes).replace(":", "slice(None)")
            self.write(f"dl.atomic_add({name}, [{place}], {value.over(self.tiled(axes))})")
        else:
            self.write(f"{name}[{self.index(axes)}] = {value.over(self.tiled(axes))}")

    def write_loop(self, known, shared_block):
        carries = []
        for _ in range(self.chance.choice([0, 1, 1, 2, 3])):
            axes = self.chance.choice(["r", "rm"])
            carries.append(self.define(f"x_{axes}[{self.index(axes)}]", self.tiled(axes), "c"))
        end = "ends[r]" if self.is_jagged else "x_k.size(0)"
        self.write(f"for k in dl.tile(0, {end}{', block_size=block' * shared_block}):")
        self.block_axes += ["k"] * (not shared_block)
        self.depth += 1
        visible = known + carries * (self.chance.random() < 0.3)
        for carry in carries:
            self.update(carry, visible)
        if not carries or self.chance.random() < 0.2:
            self.store(self.tile(visible))
        self.depth -= 1
        return carries

    def write_root(self):
        shared_block = self.chance.choice([False, True])
        if shared_block:
            self.write("block = dl.register_block_size(4096)")
        self.write(f"for r in dl.{'tile' if self.has_row_tiles else 'grid'}(x_r.size(0)):")
        self.block_axes += ["k"] * shared_block + ["r"] * self.has_row_tiles
        self.depth += 1
        known = []
        for _ in range(self.chance.choice([1, 2, 2, 3])):
            for carry in self.write_loop(known, shared_block):
                known.append(carry)
                if "m" in carry.axes and self.chance.random() < 0.3:
                    known.append(self.reduced(carry, "m", "amax"))
        for value in known:
            self.store(value)
