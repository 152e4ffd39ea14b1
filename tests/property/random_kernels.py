"""Random well-typed kernels. Each step is a method that adds one feature of the language."""

import re
from dataclasses import replace

from .kernel_writer import (
    EPSILON,
    MOST_RANK,
    KernelWriter,
    Value,
    aligned,
    entries,
    fits,
    indices,
    listed,
    shape,
    swapped,
    without,
)

FLOATS = ["float32", "float32", "float16", "bfloat16", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64"]
FP8 = ["float8_e4m3fn", "float8_e5m2"]
LOADED = [*FLOATS, *FLOATS, *INTEGERS, *FP8, "uint8", "bool"]
# Each holds every whole number up to this.
EXACT_UP_TO = {"float8_e5m2": 8, "float8_e4m3fn": 16, "int8": 127, "bfloat16": 256, "float16": 2048}
MOST_OUTPUTS = 5


class RandomKernel(KernelWriter):
    def __init__(self, seed):
        super().__init__(seed)
        self.flag = self.chance(0.5)
        self.static_shapes = self.chance(0.7)
        self.dims = [
            self.new_dim("slice", self.pick([1, 2, 3, 6, 8, 17, 24, 50])) for _ in range(2)
        ]
        self.roots = tuple(self.new_tile() for _ in range(self.pick([1, 1, 2])))
        bounds = listed(dim.extent for dim in self.roots)
        with self.loop(self.roots, f"dl.tile({bounds if len(self.roots) == 1 else f'[{bounds}]'})"):
            self.define(self.load((*self.roots, self.dims[0])))
            self.steps(self.random.randint(5, 12))
            tiles = [value for value in self.values if value.dims]
            for value in [*filter(self.is_unused, tiles[:-1]), tiles[-1]][-MOST_OUTPUTS:]:
                self.pick([self.store] * 4 + [self.scatter, self.atomic, self.histogram])(value)

    @property
    def tile_count(self):
        return sum(dim.is_tile for dim in self.all_dims)

    def steps(self, count):
        loads = [self.fresh_load, self.gather, self.masked_load, self.strided_load, self.positions]
        pointwise = [self.unary, self.smooth, self.binary, self.binary, self.binary, self.choice]
        pointwise += [self.integer, self.narrow]
        lines = [self.reduction, self.reduction, self.softmax, self.dot, self.dot, self.scan]
        lines += [self.sort, self.ranks]
        views = [self.reshape, self.piece, self.cat, self.pairs, self.device_gather]
        nested = [self.tile_loop] * 3 + [self.jagged_loop, self.counted_loop, self.while_loop]
        nested += [self.branch]
        for _ in range(count):
            self.pick(loads + pointwise + lines + views + nested * (self.kernel_depth < 4))()

    # Operands.

    def is_unused(self, value):
        return not re.search(rf"= .*\b{value.text}\b", "\n".join(self.kernel_lines))

    def new_tile(self):
        return self.new_dim("tile", self.pick([1, 5, 13, 16, 37, 70]), is_tile=True)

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

    def value_with_slice(self, accept=lambda value: True):
        """A value, and one of its dims that is no tile."""
        a = self.some_value(lambda v: accept(v) and any(not dim.is_tile for dim in v.dims))
        if all(dim.is_tile for dim in a.dims):
            a = self.define(self.load((self.pick(self.dims[:2]), a.dims[0])))
        return a, self.pick([dim for dim in a.dims if not dim.is_tile])

    def axis(self, a, dim):
        return a.dims.index(dim) - self.pick([0, len(a.dims)])

    def exact_dtypes(self, value, dtypes):
        """Those that hold `value`."""
        if value.error > 0:
            return ["float32"]
        return [dtype for dtype in dtypes if value.bound <= EXACT_UP_TO.get(dtype, 2**15 - 1)] or [
            "float32"
        ]

    def gate(self):
        """A run-time scalar from -3 to 3."""
        return f"{self.new_argument([self.fixed_dim('gate', 2)], 'int32')}[1]"

    def load(self, dims):
        dims = dims if fits(dims) else dims[:2]
        tensor = self.new_argument(dims, self.pick(LOADED))
        return Value(f"{self.subscript(tensor, dims)}.float()", dims, 3)

    def index_tile(self, dims, into):
        tensor = self.new_argument(dims, self.pick(INTEGERS[2:]), 0, into.size - 1)
        return self.subscript(tensor, dims)

    # Results.

    def store(self, value):
        dims = self.shuffled(value.dims)
        dtype = self.pick(self.exact_dtypes(value, FLOATS + INTEGERS + FP8))
        out, text = self.new_output(dims, dtype, value.error), aligned(value, dims)
        self.write(f"{out}[{indices(dims)}] = {text}", f"{out}[...] = {text}")

    def scatter(self, value):
        """Stores the rows in reverse."""
        first, *rest = value.dims
        out = self.new_output(value.dims, "float32", value.error)
        rows = f"{first.extent} - 1 - {self.counting(first)}"
        target = listed([rows, *(dim.index for dim in rest)])
        self.write(f"{out}[{target}] = {value.text}", f"{out}[...] = {value.text}.flip(0)")

    def once_each(self, value):
        """A value with every top-level tile, so that no two iterations have the same lanes."""
        dims = tuple(dict.fromkeys(self.roots + value.dims))
        if not fits(dims):
            return None
        b = self.define(self.load(self.roots))
        text = f"{aligned(value, dims)} + {aligned(b, dims)}"
        return self.define(Value(text, dims, value.bound + b.bound, value.error).rounded())

    def atomic(self, value):
        """Reduces over a top-level tile."""
        a, root = self.once_each(value), self.pick(self.roots)
        if a is None or len(a.dims) == 1:
            return self.store(value)
        kind, update, combine = self.pick(
            [("sum", "add", "add"), ("amax", "max", "maximum"), ("amin", "min", "minimum")]
        )
        part = self.reduced(a, root, kind)
        total = replace(part, bound=part.bound + 3).rounded(root.size)
        dtype = self.pick(self.exact_dtypes(total, FLOATS + INTEGERS[2:]))
        out, text = self.new_output(part.dims, dtype, total.error), f"{part.text}.to(torch.{dtype})"
        return self.write(
            f"dl.atomic_{update}({out}, {entries(part.dims)}, {text})",
            f"{out}[...] = torch.{combine}({out}, {text})",
        )

    def histogram(self, value):
        """Adds rows to bins, which many lanes share."""
        a = self.once_each(value)
        if a is None:
            return self.store(value)
        (rows, *rest), bins = a.dims, self.fixed_dim("bins", self.pick([2, 7]))
        ids = self.index_tile([rows], bins)
        total = replace(a, bound=a.bound * rows.size + 3, error=a.error * rows.size)
        total = total.rounded(rows.size)
        dtype = self.pick(self.exact_dtypes(total, FLOATS + INTEGERS[2:]))
        out = self.new_output((bins, *rest), dtype, total.error)
        text, target = f"{a.text}.to(torch.{dtype})", listed([ids, *(dim.entry for dim in rest)])
        return self.write(
            f"dl.atomic_add({out}, [{target}], {text})",
            f"{out}.index_add_(0, {ids}.long(), {text})",
        )

    # Loads.

    def fresh_load(self):
        self.define(self.load(self.some_dims()))

    def gather(self):
        along, rows, columns = self.pick(self.dims), self.fixed_dim("rows", 9), self.dims[1]
        if along == columns:
            return
        ids = self.index_tile([along], rows)
        table = self.new_argument([rows, columns], self.pick(FLOATS))
        self.define(Value(f"{table}[{ids}, :].float()", (along, columns), 3))

    def masked_load(self):
        dims = self.some_dims()
        keep = f"{self.subscript(self.new_argument(dims, 'int8'), dims)} > 0"
        tensor = self.new_argument(dims, self.pick(FLOATS))
        text = f"dl.load({tensor}, {entries(dims)}, extra_mask={keep})"
        self.define(Value(f"{text}.float()", dims, 3), f"torch.where({keep}, {tensor}, 0).float()")

    def strided_load(self):
        rows, columns = self.pick(self.dims[2:]), self.pick(self.dims[:2])
        start, step = self.pick([0, 1, 4]), self.pick([1, 2, 3])
        wide = self.fixed_dim("wide", start + step * columns.size + 1, columns)
        tensor = self.new_argument([rows, wide], self.pick(LOADED))
        part = f"{start}:-1:{step}"
        value = Value(f"{tensor}[{rows.name}, {part}].float()", (rows, columns), 3)
        self.define(value, f"{tensor}[:, {part}].float()")

    def counting(self, dim):
        return f"{dim.name}.index" if dim.is_tile else f"dl.arange({dim.extent})"

    def positions(self):
        dim = self.pick(self.dims)
        value = Value(f"{self.counting(dim)}.float()", (dim,), dim.size)
        self.define(value, f"torch.arange({dim.extent}).float()")

    # Pointwise.

    def unary(self):
        a = self.some_value()
        form = self.pick(["-{}", "{}.abs()", "torch.relu({})", "{}.clamp(-2, 5)", "{} + 1"])
        self.define(Value(form.format(a.text), a.dims, a.bound + 1, a.error).rounded())

    def smooth(self):
        """Each of these lies within [-1, 1], and has no slope over 1."""
        a = self.some_value()
        forms = ["torch.tanh({0})", "torch.sigmoid({0})", "torch.exp(-{0}.abs())"]
        forms += ["torch.rsqrt({0} * {0} + 1)", "{0} / ({0}.abs() + 1)", "torch.erf({0} / 2)"]
        forms += ["torch.log1p(torch.exp2(-{0}.abs()))", "torch.sin({0})", "torch.cos({0})"]
        forms += ["torch.atan({0}) / 2", "torch.erfc({0}.abs() / 2)"]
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
        if self.chance(0.2):  # The low bits of the exponent.
            text = f"(({a.text}.view(torch.int32) >> 23) & 3).float()"
        self.define(Value(text, a.dims, 2 * a.bound + 6))

    def narrow(self):
        """Rounding a whole number to a narrow float leaves a whole number."""
        a = self.exact_value()
        text = f"(({a.text} + 250).to(torch.{self.pick(['float16', 'bfloat16'])}) * 3).float()"
        if self.chance(0.4):
            text = f"({a.text} * 7).clamp(-448, 448).to(torch.{self.pick(FP8)}).float()"
        self.define(Value(text, a.dims, 3.1 * (a.bound + 250)))

    # Along one dimension.

    def reduced(self, a, dim, kind):
        result = Value(
            f"{a.text}.{kind}({self.axis(a, dim)})", without(a.dims, dim), a.bound, a.error
        )
        if kind == "sum":
            result = replace(result, bound=a.bound * dim.size, error=a.error * dim.size)
        if kind == "mean":
            result = replace(result, error=a.error + a.bound * EPSILON)
        return result.rounded(dim.size) if kind in ("sum", "mean") else result

    def folded(self, a, dim):
        """A sum by `dl.reduce`."""
        total, axis = self.reduced(a, dim, "sum"), a.dims.index(dim)
        text = f"dl.reduce(lambda p, q: p + q, {a.text}, dim={axis})"
        return self.define(replace(total, text=text), total.text)

    def reduction(self):
        a, dim = self.value_with_slice()
        if self.chance(0.15):
            self.folded(a, dim)
        else:
            self.define(self.reduced(a, dim, self.pick(["sum", "sum", "amax", "amin", "mean"])))

    def softmax(self):
        a, dim = self.value_with_slice()
        error = 2 * a.error + EPSILON * (a.bound + dim.size)
        self.define(Value(f"torch.softmax({a.text}, {self.axis(a, dim)})", a.dims, 1, error))

    def scan(self):
        a, dim = self.value_with_slice()
        axis, reverse = self.axis(a, dim), self.chance(0.5)
        flip = f".flip({axis})" if reverse else ""
        if a.error == 0 and self.chance(0.4):  # This one is not commutative.
            text = f"dl.associative_scan(last_nonzero, {a.text}, {axis}, reverse={reverse})"
            self.define(
                replace(a, text=text), f"scanned(last_nonzero, {a.text}{flip}, {axis}){flip}"
            )
            return
        text = f"dl.cumsum({a.text}, {axis}, reverse={reverse})"
        value = Value(text, a.dims, a.bound * dim.size, a.error * dim.size).rounded(dim.size)
        self.define(value, f"{a.text}{flip}.cumsum({axis}){flip}")

    def sort(self):
        """The k-th of a line moves no further than its elements do."""
        a, dim = self.value_with_slice()
        axis, descending = self.axis(a, dim), self.chance(0.5)
        if self.chance(0.6):
            text = f"torch.sort({a.text}, dim={axis}, descending={descending})[0]"
            self.define(replace(a, text=text))
            return
        top = self.fixed_dim("top", self.random.randint(1, dim.size), dim)
        text = f"torch.topk({a.text}, {top.size}, dim={axis}, largest={descending})[0]"
        self.define(replace(a, text=text, dims=swapped(a.dims, dim, top)))

    def ranks(self):
        a, dim = self.value_with_slice(lambda value: value.error == 0)
        axis = self.axis(a, dim)
        if self.chance(0.5):
            text = f"{a.text}.{self.pick(['argmax', 'argmin'])}({axis}).float()"
            self.define(Value(text, without(a.dims, dim), dim.size))
            return
        text = f"torch.sort({a.text}, dim={axis}, descending={self.chance(0.5)}, stable=True)"
        self.define(Value(f"{text}[1].float()", a.dims, dim.size))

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
        b = self.define(self.load(self.shuffled(right_dims)))
        left, right = aligned(a, (*batch, rows, depth)), aligned(b, right_dims)
        dtype = self.pick(self.exact_dtypes(a, [*FLOATS[1:4], *FLOATS[2:4], *FP8, "int8"]))
        other = self.pick(FLOATS[:4]) if dtype in FLOATS and self.chance(0.2) else dtype
        text = f"dl.dot({left}.to(torch.{dtype}), {right}.to(torch.{other})).float()"
        gain = b.bound * depth.size
        value = Value(text, dims, a.bound * gain, a.error * gain).rounded(depth.size)
        return self.define(value, f"{left} @ {right}")

    def dot(self):
        self.product(*self.value_with_slice())

    # Views and pieces.

    def reshape(self):
        a = self.some_value(lambda value: len(value.dims) > 1)
        last = a.dims[-1]
        if len(a.dims) > 1 and not last.is_tile and not a.dims[-2].is_tile:
            dims = (*a.dims[:-2], self.fixed_dim("flat", a.dims[-2].size * last.size, *a.dims[-2:]))
        elif not last.is_tile and last.size % 2 == 0 and len(a.dims) < MOST_RANK:
            half = self.fixed_dim("half", last.size // 2, last)
            dims = (*a.dims[:-1], half, self.fixed_dim("pair", 2))
        else:
            self.define(replace(a, text=f"{a.text}.reshape(-1).abs().reshape({shape(a.dims)})"))
            return
        self.define(replace(a, text=f"{a.text}.reshape({shape(dims)})", dims=dims))

    def piece(self):
        a, dim = self.value_with_slice()
        if self.chance(0.25):
            self.define(replace(a, text=f"torch.flip({a.text}, [{self.axis(a, dim)}])"))
            return
        start, step = self.random.randrange(dim.size), self.pick([1, 1, 2, 3])
        stop = self.random.randint(start + 1, dim.size)
        part = self.fixed_dim("piece", len(range(start, stop, step)), dim)
        index = listed(f"{start}:{stop}:{step}" if other == dim else ":" for other in a.dims)
        self.define(replace(a, text=f"{a.text}[{index}]", dims=swapped(a.dims, dim, part)))

    def cat(self):
        a, dim = self.value_with_slice()
        more = self.fixed_dim("more", self.pick([1, 3, 8]))
        both = self.fixed_dim("both", dim.size + more.size, dim)
        if not fits(swapped(a.dims, dim, both)):
            return
        b = self.define(self.load(swapped(a.dims, dim, more)))
        text = f"torch.cat([{listed(self.shuffled([a.text, b.text]))}], {self.axis(a, dim)})"
        self.define(Value(text, swapped(a.dims, dim, both), max(a.bound, b.bound), a.error))

    def pairs(self):
        a = self.some_value(lambda value: len(value.dims) > 0)
        if a.dims[-1] in self.pinned and a.dims[-1].size == 2:
            value = replace(a, text=f"dl.split({a.text})[1]", dims=a.dims[:-1])
            self.define(value, f"{a.text}[..., 1]")
        elif fits(dims := (*a.dims, self.fixed_dim("pair", 2))):
            value = replace(a, text=f"dl.join({a.text}, -{a.text})", dims=dims)
            self.define(value, f"torch.stack([{a.text}, -{a.text}], -1)")

    def device_gather(self):
        a, dim = self.value_with_slice()
        dims = swapped(a.dims, dim, self.fixed_dim("picks", self.pick([1, 4, 11]), dim))
        if fits(dims):
            text = (
                f"torch.gather({a.text}, {self.axis(a, dim)}, {self.index_tile(dims, dim)}.long())"
            )
            self.define(replace(a, text=text, dims=dims))

    # Control flow.

    def start_carry(self, place, name, dims, fill):
        """Defines a carried value ahead of its loop, now that its shape is known."""
        arguments = f"({shape(dims)}, {fill})"
        self.write_at(place, f"{name} = dl.full{arguments}", f"{name} = torch.full{arguments}")

    def tile_loop(self):
        """Reduces over a new tile, with a sum, a maximum or a dot."""
        total, place, tile = self.new_name("total"), self.place(), self.new_tile()
        dims = (tile, *self.some_dims()[:2])
        dims = dims if fits(dims) else dims[:2]
        with self.loop([tile], f"dl.tile({tile.extent})"):
            self.define(self.load(dims[:: self.pick([1, -1])]))
            self.steps(self.random.randint(0, 4))
            a = [value for value in self.values if tile in value.dims][-1]
            kind = self.pick(["sum", "amax", "dot", "fold"])
            if self.chance(0.4) and self.reference_depth == 1:  # Under no branch.
                self.store(self.running_sum(a, tile, total) if kind in ("sum", "fold") else a)
            part = self.product(a, tile) if kind == "dot" else None
            part = self.folded(a, tile) if kind == "fold" else part
            part = part or self.reduced(a, tile, "amax" if kind == "amax" else "sum")
            form = "torch.maximum({}, {})" if kind == "amax" else "{} + {}"
            self.write(f"{total} = {form.format(total, part.text)}")
        self.start_carry(place, total, part.dims, -1e30 if kind == "amax" else 0.0)
        self.values.append(replace(part, text=total).rounded(tile.size))

    def running_sum(self, a, tile, total):
        """A scan along a tile, which goes on from the `total` of the tiles before."""
        before = aligned(Value(total, without(a.dims, tile), 0), a.dims)
        text = f"({a.text}.cumsum({a.dims.index(tile)}) + {before})"
        return Value(text, a.dims, a.bound * tile.size, a.error * tile.size).rounded(tile.size)

    def jagged_loop(self):
        """Masked lanes load 0, so adding 1 shows whether they stay out of the reduction."""
        total, place, parent = self.new_name("total"), self.place(), self.pick(self.roots)
        tile = self.new_tile()
        self.pinned.add(tile)
        lengths = self.subscript(self.new_argument([parent], "int32", 0, tile.size), [parent])
        kind, empty = self.pick([("sum", 0), ("amax", -9)])
        with self.loop([tile], f"dl.jagged_tile({lengths})"):
            x = self.load((parent, tile)).text
            valid = f"torch.arange({tile.extent}) < {lengths}[:, None]"
            part = self.bind("part", f"{x} + 1", f"torch.where({valid}, {x} + 1, {empty})")
            form = "torch.maximum({}, {}.amax(1))" if kind == "amax" else "{} + {}.sum(1)"
            self.write(f"{total} = {form.format(total, part)}")
        self.start_carry(place, total, [parent], float(empty))
        self.values.append(Value(total, (parent,), 9 + 4 * tile.size))

    def recurrence(self, head, *leading_lines):
        """A loop of at most three trips whose two carried values trade places."""
        a = self.some_value()
        x, y = self.new_name("x_"), self.new_name("y_")
        self.write(f"{x}, {y} = {a.text}, {a.text} + 1")
        with self.block(head):
            for line in leading_lines:
                self.write(line)
            self.write(f"{x}, {y} = {y}, {x} - {y}")
        self.values.append(Value(y, a.dims, (a.bound + 1) * 8, a.error * 8).rounded(16))

    def counted_loop(self):
        i = self.new_name("i")
        exits = [f"if {i} > {self.gate()}:", f"    {self.pick(['break', 'continue'])}"]
        self.recurrence(f"for {i} in range({self.pick([0, 1, 3])}):", *exits * self.chance(0.4))

    def while_loop(self):
        left = self.bind("left", self.gate())
        self.recurrence(f"while {left} > 0:", f"{left} = {left} - 1")

    def branch(self):
        a = self.some_value()
        merged = self.bind("merged", a.text)
        with self.block(f"if {self.pick(['flag', 'not flag', f'{self.gate()} > 0'])}:"):
            self.steps(self.random.randint(1, 3))
            b = [value for value in self.values if set(value.dims) <= set(a.dims)][-1]
            self.write(f"{merged} = {a.text} - {aligned(b, a.dims)}")
        self.values.append(Value(merged, a.dims, a.bound + b.bound, a.error + b.error).rounded())
