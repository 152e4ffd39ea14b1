"""Writes random Triton products, which spell their addresses and masks in many ways.

The importer must find the strided tiles in them, or leave them be. Every buffer has a margin that
holds other numbers, so an access beyond a mask shows. The numbers are small and whole.
"""

import random

import torch

MARGIN = 4096
BATCHES = 2


class TritonProduct:
    def __init__(self, seed):
        self.chance = random.Random(f"triton {seed}")
        pick = self.chance.choice
        self.is_tidy = self.chance.random() < 0.7  # So that tiles qualify for TMA.
        sizes = [16, 40, 64, 72, 128, 200] + [1, 33, 100] * (not self.is_tidy)
        self.sizes = {axis: pick(sizes) for axis in "MNK"}
        self.blocks = {"M": pick([16, 64, 128]), "N": pick([16, 64, 128]), "K": pick([16, 32, 64])}
        self.layouts = {
            name: self.layout(*axes) for name, axes in [("a", "MK"), ("b", "KN"), ("c", "MN")]
        }
        self.dtypes = [
            pick([torch.float16] * 3 + [torch.float32]),
            pick([torch.float16, torch.float32]),
        ]
        self.lines, self.depth = [], 1
        self.write_body()
        names = [f"{name}_{it}" for name in "abc" for it in ("start", "batch", "row", "column")]
        self.source = "\n".join(
            [
                "import triton\nimport triton.language as tl\n",
                f"def kernel(a, b, c, bias, sums, M, N, K, {', '.join(names)}):",
                *self.lines,
            ]
        )

    def layout(self, rows, columns):
        """The start, and the strides of a batch, a row and a column."""
        pick, rows, columns = self.chance.choice, self.sizes[rows], self.sizes[columns]
        gaps = [0, 0, 8, 24] + [1, 4] * (not self.is_tidy)
        if self.chance.random() < 0.6:
            strides = columns + pick(gaps), 1
        else:
            strides = 1, rows + pick(gaps)
        return (
            MARGIN + pick(gaps),
            max(rows * strides[0], columns * strides[1]) + pick(gaps),
            *strides,
        )

    def arguments(self, device):
        generator = torch.Generator().manual_seed(0)

        def draw(count, dtype):
            return torch.randint(-1, 2, [count], generator=generator).to(device, dtype)

        dtypes = self.dtypes[0], *self.dtypes
        matrices = [
            draw(2 * it[0] + BATCHES * it[1], dtype)
            for it, dtype in zip(self.layouts.values(), dtypes, strict=True)
        ]
        numbers = [number for layout in self.layouts.values() for number in layout]
        return (
            *matrices,
            draw(512, torch.float32),
            draw(512, torch.float32),
            *self.sizes.values(),
            *numbers,
        )

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def write_grid(self):
        counts = [-(-self.sizes[it] // self.blocks[it]) for it in "MN"]
        rows, columns = (f"tl.cdiv({it}, {self.blocks[it]})" for it in "MN")
        kind = self.chance.choice(["plain", "flat", "persistent"])
        self.write("batch = tl.program_id(2)")
        if kind == "plain":
            self.grid = (*counts, BATCHES)
            self.write("m, n = tl.program_id(0), tl.program_id(1)")
            return
        if kind == "flat":
            self.grid = (counts[0] * counts[1], 1, BATCHES)
            self.write("tile = tl.program_id(0)")
        else:
            self.grid = (self.chance.choice([1, 3]), 1, BATCHES)
            self.write(
                f"for tile in range(tl.program_id(0), {rows} * {columns}, tl.num_programs(0)):"
            )
            self.depth += 1
        self.write(f"m, n = tile // {columns}, tile % {columns}")

    def lanes(self, axis):
        """Writes an operand's index along M or N, and gives its mask, if it needs one."""
        pick, name, block = self.chance.choice, axis.lower(), self.blocks[axis]
        self.write(f"{name}s = {name} * {block} + tl.arange(0, {block})")
        index, mask = pick(
            [
                *[(f"{name}s % {axis}", None)] * 3,
                (f"({name}s + 8) % {axis}", None),
                (f"tl.where({name}s < {axis}, {name}s, 0)", None),
                (f"tl.minimum({name}s, {axis} - 1)", None),
                *[(f"{name}s", f"({name}s < {axis})")] * 4,
                (f"{name}s.to(tl.int64)", f"({axis} > {name}s)"),
                (f"{name}s", f"({name}s <= {axis} - 9)"),
                (f"{name}s", f"(tl.arange(0, {block}) < {axis} - {name} * {block})"),
                (f"{name}s - 8", f"(({name}s >= 8) & ({name}s < {axis}))"),
                (f"{name}s + 8", f"({name}s + 8 < {axis})"),
                (f"{axis} - 1 - {name}s", f"({name}s < {axis})"),
            ]
        )
        self.write(f"{name}_at = {index}")
        return mask

    def place(self, name, rows, columns):
        start = f"{name} + {name}_start + batch * {name}_batch"
        return f"{start} + ({rows})[:, None] * {name}_row + ({columns})[None, :] * {name}_column"

    def load(self, pointers, rows, columns):
        masks = [
            f"{mask}{spread}"
            for mask, spread in [(rows, "[:, None]"), (columns, "[None, :]")]
            if mask
        ]
        other = self.chance.choice([0.0] * 5 + [1.0])
        return f"tl.load({pointers}, mask={' & '.join(masks)}, other={other})"

    def write_loop(self, rows, columns):
        pick, block = self.chance.choice, self.blocks["K"]
        count = f"tl.cdiv(K, {block})"
        first, end = pick(
            [("0", count)] * 4 + [("1", count), ("0", f"tl.minimum(m + 1, {count})"), ("m", count)]
        )
        kind = pick(["advanced", "advanced", "early", "computed", "falling", "elements"])
        self.write(f"ks = tl.arange(0, {block})")
        if kind in ("advanced", "early"):
            start = f"({first} - {int(kind == 'early')}) * {block} + ks"
            self.write(f"left = {self.place('a', 'm_at', start)}")
            self.write(f"right = {self.place('b', start, 'n_at')}")
        heads = {
            "falling": f"for step in range({end} - 1, {first} - 1, -1):",
            "elements": f"for k in range({first} * {block}, {end} * {block}, {block}):",
        }
        self.write(heads.get(kind, f"for step in range({first}, {end}):"))
        self.depth += 1
        if kind != "elements":
            self.write(f"k = step * {block}")
        advance = f"left, right = left + {block} * a_column, right + {block} * b_row"
        if kind == "early":
            self.write(advance)
        elif kind != "advanced":
            self.write(f"left = {self.place('a', 'm_at', 'k + ks')}")
            self.write(f"right = {self.place('b', 'k + ks', 'n_at')}")
        masks = ["(ks < K - k)", "(k + ks < K)"] * 3 + [
            "(k + ks < K - 8)",
            "((k + ks < K) & (k + ks >= 8))",
            f"((k + ks < K) & (ks < {block - 8}))",
        ]
        self.write(f"x = {self.load('left', rows, pick(masks))}")
        self.write(f"y = {self.load('right', pick(masks), columns)}")
        self.write(pick(["acc = tl.dot(x, y, acc)", "acc += tl.dot(x, y)"]))
        if kind == "advanced":
            self.write(advance)
        self.depth -= 1

    def write_results(self):
        pick = self.chance.choice
        steps = [
            "acc += tl.load(bias + 8 + n_at, mask=ns < N - 8, other=2.0)[None, :]",
            "acc += m_at[:, None] & 3",
            "acc -= tl.max(acc, 1)[:, None]",
            "acc -= tl.min(acc, 0)[None, :]",
            "tl.atomic_add(sums + ms, tl.sum(acc, 1), mask=ms < M)",
            "tl.atomic_add(sums + ns, tl.sum(tl.where(ms[:, None] < M, acc, 0.0), 0), mask=ns < N)",
        ]
        for step in self.chance.sample(steps, pick([0, 0, 0, 1, 1, 2])):
            self.write(step)
        more = pick(
            [""] * 5
            + [
                " & (ms[:, None] >= ns[None, :])",
                " & (ms[:, None] >= 8)",
                " & (ns[None, :] >= 8)",
                " & (ns[None, :] < N - 3)",
            ]
        )
        mask = f"(ms[:, None] < M) & (ns[None, :] < N){more}"
        self.write(f"out = {self.place('c', 'ms', 'ns')}")
        if self.chance.random() < 0.15:
            self.write(f"acc += tl.load(out, mask={mask}, other=0.0)")
        verb = (
            "atomic_add"
            if self.dtypes[1] == torch.float32 and self.chance.random() < 0.2
            else "store"
        )
        self.write(f"tl.{verb}(out, acc.to(c.dtype.element_ty), mask={mask})")

    def write_body(self):
        self.write_grid()
        rows, columns = self.lanes("M"), self.lanes("N")
        self.write(f"acc = tl.zeros(({self.blocks['M']}, {self.blocks['N']}), tl.float32)")
        self.write_loop(rows, columns)
        self.write_results()
