"""Writes random kernels, each beside the same computation on whole tensors in PyTorch.

Inputs hold small whole numbers, so most values are exact whatever the order of summation. Each
value carries a bound on its size and on its rounding error. That gives every output a tolerance of
its own, and keeps comparisons and casts away from values that might fall on either side.
"""

import math
import random
import re
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

EPSILON = 2.0**-21  # A few ulp of float32.
EXACT_BELOW = 2**24
MOST_RANK = 3
MOST_ELEMENTS = 20_000
FLOATS = ["float32", "float32", "float16", "bfloat16", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64"]


@dataclass(frozen=True)
class Dim:
    name: str
    size: int
    is_tile: bool = False

    @property
    def index(self):
        return self.name if self.is_tile else ":"

    @property
    def length(self):
        """As an entry of a shape. In the reference, a tile's name stands for its whole size."""
        return self.name if self.is_tile else str(self.size)


@dataclass(frozen=True)
class Value:
    """A float32 expression that reads the same in the kernel and in the reference."""

    text: str
    dims: tuple
    bound: float
    error: float = 0.0

    def rounded(self, terms=1):
        """After a sum of `terms` terms, or one other operation, that may have rounded."""
        if self.error == 0 and self.bound < EXACT_BELOW:
            return self
        return replace(self, error=self.error + self.bound * EPSILON * math.sqrt(terms))


def listed(items):
    return ", ".join(map(str, items))


def shape(dims):
    return f"[{listed(dim.length for dim in dims)}]"


def without(dims, dim):
    return tuple(other for other in dims if other != dim)


def fits(dims):
    return len(dims) <= MOST_RANK and math.prod(dim.size for dim in dims) <= MOST_ELEMENTS


def aligned(value, dims):
    """The text of `value`, turned and padded to broadcast against `dims`."""
    text = value.text
    order = [value.dims.index(dim) for dim in dims if dim in value.dims]
    if order != sorted(order):
        text += ".T" if len(order) == 2 else f".permute({listed(order)})"
    if 0 < len(order) < len(dims):
        text += f"[{listed(':' if dim in value.dims else None for dim in dims)}]"
    return text


class RandomKernel:
    """`source` defines `kernel` and `reference`, which take `arguments(device)`."""

    def __init__(self, seed, hints):
        self.hints = hints
        self.random = random.Random(seed)
        self.inputs = []  # Contents, the order of dimensions in memory, and the step.
        self.allocations = []
        self.tolerances = []
        self.kernel_lines = []
        self.reference_lines = []
        self.kernel_depth = 1
        self.reference_depth = 1
        self.names = 0
        self.block_sizes = []
        self.flag = self.random.random() < 0.5
        self.static_shapes = self.random.random() < 0.7
        self.dims = [Dim(name, self.pick([1, 2, 3, 6, 8, 17, 24, 50])) for name in "st"]
        self.values = []

        roots = [self.new_tile() for _ in range(self.pick([1, 1, 2]))]
        bounds = [dim.size for dim in roots] if len(roots) > 1 else roots[0].size
        with self.loop(roots, f"dl.tile({bounds})"):
            self.define(self.load((*roots, self.dims[0])))
            self.steps(self.random.randint(5, 12))
            tiles = [value for value in self.values if value.dims]
            for value in [*filter(self.is_unused, tiles[:-1]), tiles[-1]][-5:]:
                self.store(value)

    @property
    def source(self):
        parameters = listed([*(f"x{i}" for i in range(len(self.inputs))), "flag"])
        outputs = f"    return [{listed(f'out{i}' for i in range(len(self.tolerances)))}]"
        config = f"config=deuteron.Config(block_sizes={self.block_sizes}, **{self.hints})"
        settings = f"static_shapes={self.static_shapes}, dot_precision='ieee'"
        return "\n".join(
            [
                "import torch\nimport deuteron\nimport deuteron.language as dl\n",
                f"@deuteron.kernel({config}, {settings})",
                *(f"def kernel({parameters}):", *self.allocations, *self.kernel_lines, outputs),
                f"\ndef reference({parameters}):",
                *(*self.allocations, *self.reference_lines, outputs, ""),
            ]
        )

    def arguments(self, device):
        tensors = []
        for contents, order, step in self.inputs:
            sizes = [contents.size(i) for i in order]
            memory = contents.new_full([*sizes[:-1], sizes[-1] * step], 99, device=device)
            view = memory[..., step - 1 :: step].permute([order.index(i) for i in sorted(order)])
            tensors.append(view.copy_(contents))
        return [*tensors, self.flag]

    def pick(self, choices):
        return self.random.choice(choices)

    def is_unused(self, value):
        return not re.search(rf"= .*\b{value.text}\b", "\n".join(self.kernel_lines))

    def new_name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def new_tile(self):
        self.block_sizes.append(self.pick([None, None, 1, 2, 4, 16, 32]))
        return Dim(self.new_name("tile"), self.pick([1, 5, 13, 16, 37, 70]), is_tile=True)

    def new_input(self, dims, dtype, low=-3, high=3):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        sizes = [dim.size for dim in dims]
        contents = torch.randint(low, high + 1, sizes, generator=generator)
        order = list(range(len(dims)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        self.inputs.append((contents.to(getattr(torch, dtype)), order, self.pick([1, 1, 1, 2])))
        return f"x{len(self.inputs) - 1}"

    def write(self, in_kernel, in_reference=None):
        self.kernel_lines.append("    " * self.kernel_depth + in_kernel)
        self.reference_lines.append("    " * self.reference_depth + (in_reference or in_kernel))

    def define(self, value, in_reference=None):
        name = self.new_name("v")
        self.write(f"{name} = {value.text}", in_reference and f"{name} = {in_reference}")
        self.values.append(replace(value, text=name))
        return self.values[-1]

    @contextmanager
    def block(self, head, head_in_reference=None, indents_reference=True):
        self.write(head, head_in_reference)
        outer = self.kernel_depth, self.reference_depth, self.values, self.dims
        self.kernel_depth += 1
        self.reference_depth += indents_reference
        self.values, self.dims = list(self.values), list(self.dims)
        yield
        self.kernel_depth, self.reference_depth, self.values, self.dims = outer

    @contextmanager
    def loop(self, tiles, iterable):
        """The reference takes the whole range as one tile."""
        names = listed(tile.name for tile in tiles)
        sizes = listed(tile.size for tile in tiles)
        with self.block(f"for {names} in {iterable}:", f"{names} = {sizes}", False):
            self.dims += tiles
            yield

    def some_dims(self):
        dims = tuple(self.random.sample(self.dims, self.random.randint(1, MOST_RANK)))
        return dims if fits(dims) else dims[:2]

    def some_value(self, accept=lambda value: True):
        """A recent value of moderate size if there is one, or else a new load."""
        usable = [v for v in self.values if v.bound < 1e4 and v.error < 1e-2 and accept(v)]
        return self.pick(usable[-4:]) if usable else self.define(self.load(self.some_dims()))

    def exact_value(self):
        return self.some_value(lambda value: value.error == 0)

    def partner(self, first, accept=lambda value: True):
        """A second operand, and the dimensions that the two broadcast to."""
        second = self.some_value(accept)
        dims = tuple(dict.fromkeys(first.dims + second.dims))
        return (second, dims) if fits(dims) else (first, first.dims)

    def subscript(self, tensor, dims):
        """Gives a name for the load, whose spelling differs between the two functions."""
        name = self.new_name("part")
        self.write(f"{name} = {tensor}[{listed(dim.index for dim in dims)}]", f"{name} = {tensor}")
        return name

    def load(self, dims):
        dims = dims if fits(dims) else dims[:2]
        tensor = self.new_input(dims, self.pick(FLOATS + INTEGERS))
        return Value(f"{self.subscript(tensor, dims)}.float()", dims, 3)

    def store(self, value):
        dims = tuple(self.random.sample(value.dims, len(value.dims)))
        is_small_and_exact = value.error == 0 and value.bound < 128
        dtype = self.pick(FLOATS + INTEGERS) if is_small_and_exact else "float32"
        out = f"out{len(self.tolerances)}"
        sizes = [dim.size for dim in dims]
        self.allocations.append(
            f"    {out} = torch.empty({sizes}, dtype=torch.{dtype}, device=x0.device)"
        )
        self.tolerances.append(2 * value.error)  # The reference rounds too.
        text = aligned(value, dims)
        self.write(f"{out}[{listed(dim.index for dim in dims)}] = {text}", f"{out}[...] = {text}")

    def steps(self, count):
        plain = [self.fresh_load, self.unary, self.smooth, self.binary, self.binary, self.choice]
        plain += [self.integer, self.narrow, self.positions, self.gather, self.masked_load]
        plain += [self.reduction, self.reduction, self.softmax, self.reshape, self.dot]
        nested = [self.tile_loop, self.tile_loop, self.counted_loop, self.branch]
        for _ in range(count):
            self.pick(plain + nested if self.kernel_depth < 4 else plain)()

    def fresh_load(self):
        self.define(self.load(self.some_dims()))

    def gather(self):
        along, rows, columns = self.pick(self.dims), Dim("rows", 9), self.dims[1]
        if along == columns:
            return
        ids = self.subscript(self.new_input([along], self.pick(INTEGERS[2:]), 0, 8), [along])
        table = self.new_input([rows, columns], self.pick(FLOATS))
        self.define(Value(f"{table}[{ids}, :].float()", (along, columns), 3))

    def masked_load(self):
        dims = self.some_dims()
        keep = f"{self.subscript(self.new_input(dims, 'int8'), dims)} > 0"
        tensor = self.new_input(dims, self.pick(FLOATS))
        text = f"dl.load({tensor}, [{listed(dim.index for dim in dims)}], extra_mask={keep})"
        text = text.replace(":", "slice(None)")
        self.define(Value(f"{text}.float()", dims, 3), f"torch.where({keep}, {tensor}, 0).float()")

    def positions(self):
        dim = self.pick(self.dims)
        text = f"{dim.name}.index" if dim.is_tile else f"dl.arange({dim.size})"
        self.define(Value(f"{text}.float()", (dim,), dim.size), f"torch.arange({dim.size}).float()")

    def unary(self):
        a = self.some_value()
        form = self.pick(["-{}", "{}.abs()", "torch.relu({})", "{}.clamp(-2, 5)", "{} + 1"])
        self.define(Value(form.format(a.text), a.dims, a.bound + 1, a.error).rounded())

    def smooth(self):
        """Each of these lies within [-1, 1], and has no slope over 1."""
        a = self.some_value()
        forms = ["torch.tanh({0})", "torch.sigmoid({0})", "torch.exp(-{0}.abs())"]
        forms += ["torch.rsqrt({0} * {0} + 1)", "{0} / ({0}.abs() + 1)", "torch.erf({0} / 2)"]
        forms += ["torch.log1p(torch.exp2(-{0}.abs()))"]
        self.define(Value(self.pick(forms).format(a.text), a.dims, 1, a.error + 2 * EPSILON))

    def binary(self):
        a = self.some_value()
        b, dims = self.partner(a)
        form = self.pick(["{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})"])
        bound, error = a.bound + b.bound, a.error + b.error
        if "*" in form:
            bound, error = a.bound * b.bound, a.bound * b.error + b.bound * a.error
        text = form.format(aligned(a, dims), aligned(b, dims))
        self.define(Value(text, dims, bound, error).rounded())

    def choice(self):
        a = self.exact_value()
        b, dims = self.partner(a)
        test = self.pick(["{0} > 0", "{0} == 1", "({0} < 2) & ~({0} <= -1)", "({0} < 0) | flag"])
        text = f"torch.where({test.format(aligned(a, dims))}, {aligned(b, dims)}, 2.0)"
        self.define(Value(text, dims, b.bound + 2, b.error))

    def integer(self):
        a = self.exact_value()
        operation = self.pick(["// 3", "// -2", "% 5", "% -3", "& 6", "^ 1", ">> 1", "* 2"])
        text = f"({a.text}.to(torch.{self.pick(INTEGERS[1:])}) {operation}).float()"
        self.define(Value(text, a.dims, 2 * a.bound + 6))

    def narrow(self):
        """Rounding a whole number to a narrow float leaves a whole number."""
        a = self.exact_value()
        text = f"(({a.text} + 250).to(torch.{self.pick(['float16', 'bfloat16'])}) * 3).float()"
        self.define(Value(text, a.dims, 3.1 * (a.bound + 250)))

    def value_with_slice(self):
        a = self.some_value(lambda value: any(not dim.is_tile for dim in value.dims))
        slices = [dim for dim in a.dims if not dim.is_tile]
        return (a, self.pick(slices)) if slices else (a, None)

    def reduced(self, a, dim, kind):
        axis = a.dims.index(dim) - self.pick([0, len(a.dims)])
        result = Value(f"{a.text}.{kind}({axis})", without(a.dims, dim), a.bound, a.error)
        if kind == "sum":
            result = replace(result, bound=a.bound * dim.size, error=a.error * dim.size)
        if kind == "mean":
            result = replace(result, error=a.error + a.bound * EPSILON)
        return result.rounded(dim.size) if kind in ("sum", "mean") else result

    def reduction(self):
        a, dim = self.value_with_slice()
        if dim:
            self.define(self.reduced(a, dim, self.pick(["sum", "sum", "amax", "amin", "mean"])))

    def softmax(self):
        a, dim = self.value_with_slice()
        if dim:
            error = 2 * a.error + EPSILON * (a.bound + dim.size)
            self.define(Value(f"torch.softmax({a.text}, {a.dims.index(dim)})", a.dims, 1, error))

    def reshape(self):
        a = self.some_value(lambda value: len(value.dims) > 1)
        if len(a.dims) > 1 and not a.dims[-1].is_tile and not a.dims[-2].is_tile:
            dims = (*a.dims[:-2], Dim(self.new_name("flat"), a.dims[-2].size * a.dims[-1].size))
        elif not a.dims[-1].is_tile and a.dims[-1].size % 2 == 0 and len(a.dims) < MOST_RANK:
            half = Dim(self.new_name("half"), a.dims[-1].size // 2)
            dims = (*a.dims[:-1], half, Dim(self.new_name("pair"), 2))
        else:
            self.define(replace(a, text=f"{a.text}.reshape(-1).abs().reshape({shape(a.dims)})"))
            return
        self.define(replace(a, text=f"{a.text}.reshape({shape(dims)})", dims=dims))

    def product(self, a, depth):
        """Defines the dot of `a` with a new load, if their dimensions allow one."""
        others = [dim for dim in self.dims if dim not in a.dims]
        if len(a.dims) < 2 or not others:
            return None
        *batch, rows = without(a.dims, depth)
        columns = self.pick(others)
        dims, right_dims = (*batch, rows, columns), (*batch, depth, columns)
        if not fits(dims) or not fits(right_dims):
            return None
        b = self.define(self.load(tuple(self.random.sample(right_dims, len(right_dims)))))
        left, right = aligned(a, (*batch, rows, depth)), aligned(b, right_dims)
        dtype = self.pick(FLOATS[:4]) if a.error == 0 and a.bound < 256 else "float32"
        text = f"dl.dot({left}.to(torch.{dtype}), {right}.to(torch.{dtype}))"
        gain = b.bound * depth.size
        value = Value(text, dims, a.bound * gain, a.error * gain).rounded(depth.size)
        return self.define(value, f"{left} @ {right}")

    def dot(self):
        a, dim = self.value_with_slice()
        if dim:
            self.product(a, dim)

    def tile_loop(self):
        """Reduces over a new tile, with a sum, a maximum or a dot."""
        total = self.new_name("total")
        places = len(self.kernel_lines), len(self.reference_lines)
        tile = self.new_tile()
        dims = (tile, *self.some_dims()[:2])
        dims = dims if fits(dims) else dims[:2]
        with self.loop([tile], f"dl.tile({tile.size})"):
            self.define(self.load(dims[:: self.pick([1, -1])]))
            self.steps(self.random.randint(0, 4))
            a = [value for value in self.values if tile in value.dims][-1]
            if self.random.random() < 0.3 and self.reference_depth == 1:  # Under no branch.
                self.store(a)
            kind = self.pick(["sum", "amax", "dot"])
            part = self.product(a, tile) if kind == "dot" else None
            part = part or self.reduced(a, tile, "amax" if kind == "amax" else "sum")
            form = "torch.maximum({}, {})" if kind == "amax" else "{} + {}"
            self.write(f"{total} = {form.format(total, part.text)}")
        # Only now is the shape of the carried value known.
        start = f"{shape(part.dims)}, {-1e30 if kind == 'amax' else 0.0}"
        self.kernel_lines.insert(
            places[0], "    " * self.kernel_depth + f"{total} = dl.full({start})"
        )
        self.reference_lines.insert(
            places[1], "    " * self.reference_depth + f"{total} = torch.full({start})"
        )
        self.values.append(replace(part, text=total).rounded(tile.size))

    def counted_loop(self):
        a = self.some_value()
        x, y, trips = self.new_name("x_"), self.new_name("y_"), self.pick([0, 1, 3])
        self.write(f"{x}, {y} = {a.text}, {a.text} + 1")
        with self.block(f"for _ in range({trips}):"):
            self.write(f"{x}, {y} = {y}, {x} - {y}")
        growth = 2**trips
        self.values.append(Value(y, a.dims, (a.bound + 1) * growth, a.error * growth).rounded(16))

    def branch(self):
        a = self.some_value()
        merged = self.new_name("merged")
        gate = self.new_input([Dim("gate", 2)], "int32")
        self.write(f"{merged} = {a.text}")
        with self.block(f"if {self.pick(['flag', 'not flag', f'{gate}[1] > 0'])}:"):
            self.steps(self.random.randint(1, 3))
            b = [value for value in self.values if set(value.dims) <= set(a.dims)][-1]
            self.write(f"{merged} = {a.text} - {aligned(b, a.dims)}")
        self.values.append(Value(merged, a.dims, a.bound + b.bound, a.error + b.error).rounded())
