"""Writes random kernels that read back what they have stored, in tiles as wide as a GPU block.

A root iteration owns a row of `row` and a matrix of `square`. Loads must not be moved above the
stores that they depend on, and threads must see each other's. The numbers are small and whole.
"""

import random

import torch

MARGIN = 160


class RewritingKernel:
    def __init__(self, seed):
        self.chance = chance = random.Random(f"rewrites {seed}")
        self.sizes = {
            "r": chance.choice([1, 3, 5]),
            "k": chance.choice([40, 300, 1024, 2048]),
            "m": chance.choice([16, 64, 72, 128]),
        }
        self.is_aliased = chance.random() < 0.4
        self.lines, self.depth, self.block_axes = [], 2, []
        for _ in range(chance.randint(2, 4)):
            self.step()
        self.source = "\n".join(
            [
                "import torch\nimport deuteron.language as dl\n",
                "def kernel(row, other, square, x, w, order):",
                "    out = row.new_zeros([row.size(0)])",
                "    for r in dl.grid(row.size(0)):",
                "        total = dl.zeros([])",
                *self.lines,
                "        out[r] = total",
                "    return out, row, square",
            ]
        )

    def arguments(self, device):
        generator = torch.Generator().manual_seed(0)
        r, k, m = self.sizes.values()

        def draw(*shape, dtype=torch.float32):
            return torch.randint(-2, 3, shape, generator=generator).to(device, dtype)

        row, other = draw(r, k + MARGIN), draw(r, k + MARGIN)
        square, w = draw(r, m, m, dtype=torch.float16), draw(3, m, m, dtype=torch.float16)
        order = torch.randperm(k, generator=generator).to(device)
        return row, row if self.is_aliased else other, square, draw(r, k + MARGIN), w, order

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def inside(self, head, body):
        self.write(head)
        self.depth += 1
        body()
        self.depth -= 1

    def step(self):
        steps = [self.tile_loop] * 3 + [self.whole_row, self.element, self.repeat, self.branch]
        steps += [self.product] * 2 + [self.matrix]
        self.chance.choice(steps if self.depth < 4 else [self.element, self.whole_row])()

    def shift(self):
        return self.chance.choice([0, 0, 0, 1, 4, 32, 128, MARGIN])

    def source_name(self):
        return self.chance.choice(["row", "row", "other", "x"])

    def scalar(self):
        last = self.sizes["k"] - 1
        place = self.chance.choice([0, last, last // 2, "order[3]"])
        return self.chance.choice(["total", "1.0", f"{self.source_name()}[r, {place}]"])

    def lanes(self, tile):
        n, shift = self.sizes["k"], self.shift()
        if self.chance.random() < 0.2:
            return f"order[{tile or ':'}]"
        if self.chance.random() < 0.1:
            return f"{n - 1} - {f'{tile}.index' if tile else f'dl.arange({n})'}"
        return f"{tile} + {shift}" if tile else f"slice({shift}, {shift + n})"

    def load(self, tile):
        return f"{self.source_name()}[r, {self.lanes(tile)}]"

    def update(self, tile):
        pick = self.chance.choice
        value = f"({self.load(tile)} + {pick([self.scalar(), self.load(tile)])})"
        kind = pick(["store", "store", "store", "add", "sum", "sum", "scan", "centre"])
        if kind == "sum":
            self.write(f"total = (total + {value}.sum(0)) % 7")
        elif kind == "add":
            self.write(f"dl.atomic_add(row, [r, {self.lanes(tile)}], {value} % 3)")
        else:
            suffix = {"store": "", "scan": ".cumsum(0)", "centre": f" - {value}.sum(0)"}[kind]
            self.write(f"row[r, {self.lanes(tile)}] = ({value}{suffix}) % 5")

    def tile_loop(self):
        def body():
            for _ in range(self.chance.randint(1, 3)):
                if self.chance.random() < 0.85:
                    self.update("k")
                else:
                    self.element()

        self.block_axes.append("k")
        self.inside(f"for k in dl.tile({self.sizes['k']}):", body)

    def whole_row(self):
        self.update(None)

    def element(self):
        place = self.chance.choice([0, self.sizes["k"] - 1, "order[3]", "order[5]"])
        self.write(f"row[r, {place}] = ({self.scalar()} + 1) % 5")

    def repeat(self):
        self.inside("for _ in dl.grid(3):", lambda: (self.step(), self.step()))

    def branch(self):
        self.inside(f"if {self.scalar()} + x[r, 7] > 0:", self.step)

    def square(self):
        return self.chance.choice(["square[r, :, :]", "square[r, :, :].T"])

    def product(self):
        def body():
            operands = [
                self.square(),
                self.chance.choice(["w[t, :, :]", "w[t, :, :]", self.square()]),
            ]
            self.chance.shuffle(operands)
            self.write(f"product = dl.dot({', '.join(operands)}, out_dtype=torch.float32)")
            self.write(
                self.chance.choice(
                    [
                        *["square[r, :, :] = product % 3"] * 3,
                        "total = (total + (product % 3).sum(1).sum(0)) % 7",
                    ]
                )
            )

        self.inside(f"for t in dl.grid({self.chance.choice([1, 3])}):", body)

    def matrix(self):
        m = self.sizes["m"]
        self.write(
            self.chance.choice(
                [
                    f"square[r, :, :] = ({self.square()} + row[r, :{m}][None, :]) % 3",
                    f"square[r, 1, :] = ({self.square()}.float().sum(0) + total) % 3",
                    f"row[r, :{m}] = {self.square()}.float().sum(1) % 5",
                ]
            )
        )
