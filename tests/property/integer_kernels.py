"""Writes random formulas on integers of every width, which may wrap, and converts their results.

The compiler reasons about their bounds, and has short cuts for those that fit a narrow float.
"""

import random

import torch

ROWS, COLUMNS, FORMULAS = 6, 256, 12
DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
NUMBERS = [1, 2, 3, 4, 7, 8, 12, 15, 16, 31, 63, 64, 100, 127]
STEPS = [
    *(
        f"({{x}} {operator} {{number}})"
        for operator in ["+", "-", "+", "-", "*", "&", "&", "&", "|", "^"]
    ),
    *(f"({{x}} {operator} {{number}})" for operator in ["//", "%"]),
    *(f"({{x}} {operator} {{shift}})" for operator in [">>", ">>", "<<"]),
    *(f"({{x}} {operator} {{y}})" for operator in ["+", "-", "*", "&", "|", "^"]),
    "({number} - {x})",
    "({x} >> ({y} & 7))",
    "({x} // (({y} & 7) + 1))",
    "({x} % (({y} & 15) + 1))",
    "(({x} << {shift}) >> {other_shift})",
    "torch.fmod({x}, {number})",
    "torch.div({x}, {number}, rounding_mode='trunc')",
    "(-{x})",
    "(~{x})",
    "{x}.abs()",
    "{x}.clamp(max={number})",
    "{x}.clamp(min={number})",
    "torch.minimum({x}, {y})",
    "torch.where({x} < {number}, {x}, {y})",
    "torch.where({y} >= {x}, {x}, {number})",
    "torch.where(c % 2 == 0, {x} & 15, {x} >> 4)",
    "({x} > {number}).to({dtype})",
    "{x}.to({dtype})",
    "{x}.to({dtype})",
    "{x}.to({dtype})",
]
ENDINGS = [
    "{x}",
    *["{x}.to({half})"] * 4,
    "{x}.float().to({half})",
    "({x} & 31).to({half}) * 2",
    "(({x} % 16).float() * scale.to({half}).float() + 1).to({half})",
]


class IntegerKernel:
    sizes = ROWS, COLUMNS

    def __init__(self, seed):
        self.chance = chance = random.Random(f"integers {seed}")
        self.formulas = [
            chance.choice(ENDINGS).format(
                x=self.formula(chance.randint(1, 4)), half=chance.choice(HALVES)
            )
            for _ in range(FORMULAS)
        ]
        names = ", ".join(f"in{n}" for n in range(len(DTYPES)))
        lines = [f"def kernel({names}, scales):"]
        for n, expected in enumerate(self.reference()):
            lines += [f"    out{n} = torch.empty_like(in0, dtype={expected.dtype})"]
        blocks = [chance.choice([1, 4]), chance.choice([64, 256])]
        lines += [f"    for i, j in dl.tile(in0.size(), block_size={blocks}):"]
        lines += [f"        x{n} = in{n}[i, j]" for n in range(len(DTYPES))]
        lines += [
            "        r, c = i.index[:, None].int(), j.index[None, :].int()",
            "        first, scale = in0[i, 0][:, None], scales[i][:, None]",
        ]
        lines += [f"        out{n}[i, j] = {formula}" for n, formula in enumerate(self.formulas)]
        lines += [f"    return {', '.join(f'out{n}' for n in range(FORMULAS))}"]
        self.source = "\n".join(["import torch\nimport deuteron.language as dl\n", *lines])

    def formula(self, depth):
        pick = self.chance.choice
        if depth == 0:
            return pick(
                ["x0", "x0", "x0", "x1", "x1", "x1", "x2", "x3", "x4", "r", "c", "c", "first"]
            )
        return pick(STEPS).format(
            x=self.formula(depth - 1),
            y=self.formula(self.chance.randrange(depth)),
            number=pick(NUMBERS),
            shift=self.chance.randint(1, 7),
            other_shift=self.chance.randint(1, 7),
            dtype=pick(DTYPES),
        )

    def arguments(self, device):
        """Each row of a tensor of bytes has every value. The wider numbers are of all sizes."""
        generator = torch.Generator().manual_seed(0)

        def draw(dtype):
            if dtype.itemsize == 1:
                return torch.rand(self.sizes, generator=generator).argsort().to(dtype)
            bits = torch.randint(-(2**62), 2**62, self.sizes, generator=generator).to(dtype)
            return bits >> torch.randint(8 * dtype.itemsize, self.sizes, generator=generator).to(
                dtype
            )

        return [it.to(device) for it in (*map(draw, DTYPES), torch.arange(ROWS) - 2.5)]

    def reference(self):
        *inputs, scales = self.arguments("cpu")
        names = {f"x{n}": it for n, it in enumerate(inputs)} | {
            "torch": torch,
            "r": torch.arange(ROWS).int()[:, None],
            "c": torch.arange(COLUMNS).int()[None, :],
            "first": inputs[0][:, :1],
            "scale": scales[:, None],
        }
        return [eval(formula, names).expand(self.sizes) for formula in self.formulas]
