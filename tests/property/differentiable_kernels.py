"""Random kernels in float64, for checking gradients.

They are small, have several launches, and return what they write. Their inputs are continuous, so
a kink or a tie is met only between lanes that are the same function of them.
"""

from dataclasses import replace

import torch

from .kernel_writer import Value, aligned, entries, fits, indices, listed, shape, without
from .random_kernels import RandomKernel

INEXACT = 1e-15  # As the error of a value, it says that this holds no whole numbers.
DOUBLE = "dtype=torch.float64"

FUNCTIONS = """
def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]

def either(earlier, later):
    return earlier + later - earlier * later

def affine_scan(gates, terms, dim):
    totals = [terms.select(dim, 0)]
    for gate, term in zip(gates.unbind(dim)[1:], terms.unbind(dim)[1:]):
        totals.append(totals[-1] * gate + term)
    return torch.stack(totals, dim)

def gated(a, b, gain=0.5):
    return torch.nn.functional.silu(a) * b * gain, a - b
"""


class DifferentiableKernel(RandomKernel):
    """The arguments in `captured` are globals of the source, and no parameters."""

    def __init__(self, seed):
        super(RandomKernel, self).__init__(seed)
        self.flag = self.chance(0.5)
        self.static_shapes = self.chance(0.8)
        self.captured = []
        self.prologue = []
        self.results = []
        self.finished = []  # What earlier launches wrote: a name and its dims.
        self.tiled_loops = 0
        self.dims = [self.new_dim("slice", self.pick([1, 2, 3, 4, 6])) for _ in range(2)]
        for _ in range(self.pick([1, 1, 2, 2, 3])):
            self.pick([self.launch] * 4 + [self.repeated_launch])()
        self.write(f"return [{listed(self.results)}]")
        for lines in (self.kernel_lines, self.reference_lines):
            lines[:0] = [f"    {line}" for line in self.prologue]

    @property
    def source(self):
        text = super().source.replace(".float()", ".double()")
        for line in text.splitlines():
            if line.startswith(("def kernel", "def reference")):
                kept = [x.name for x in self.arguments if x.name not in self.captured]
                text = text.replace(line, f"{line.split('(')[0]}({listed([*kept, 'flag'])}):")
        return text + FUNCTIONS

    @property
    def tile_count(self):
        return self.tiled_loops

    def loop(self, tiles, iterable):
        self.tiled_loops += len(tiles)
        return super().loop(tiles, iterable)

    def steps(self, count):
        loads = [self.fresh_load, self.gather, self.masked_load, self.strided_load, self.positions]
        pointwise = [self.unary, self.smooth, self.binary, self.binary, self.binary, self.choice]
        pointwise += [self.quotient, self.call]
        lines = [self.reduction, self.reduction, self.softmax, self.dot, self.dot, self.scan]
        lines += [self.sort, self.statistic, self.product_scan]
        views = [self.reshape, self.piece, self.cat, self.pairs, self.device_gather]
        nested = [self.tile_loop, self.tile_loop, self.online_softmax, self.jagged_loop]
        nested += [self.counted_loop, self.while_loop, self.state_loop, self.branch]
        for _ in range(count):
            self.pick(loads + pointwise + lines + views + nested * (self.kernel_depth < 4))()

    # Operands.

    def new_tile(self):
        """Perhaps one that an earlier launch ran over."""
        old = [d for _, dims in self.finished for d in dims if d.is_tile and d not in self.dims]
        if old and self.chance(0.7):
            return self.pick(old)
        return self.new_dim("tile", self.pick([1, 3, 5, 8, 11]), is_tile=True)

    def new_argument(self, dims, dtype, low=-3, high=3, stem="x"):
        name = super().new_argument(dims, dtype, low, high, stem)
        argument = self.arguments[-1]
        if argument.contents.is_floating_point():
            generator = torch.Generator().manual_seed(self.random.getrandbits(32))
            sizes = argument.contents.shape
            argument.contents = torch.randn(sizes, generator=generator, dtype=torch.float64)
            if self.chance(0.1):
                self.captured.append(name)
                self.pinned |= set(dims)
        return name

    def some_value(self, accept=lambda value: True):
        return super().some_value(lambda value: value.bound < 200 and accept(value))

    def host_tensor(self, dims):
        """An input, or a view or a function of one."""
        form = self.pick(["input"] * 6 + ["transposed", "row", "expanded", "computed", "summed"])
        if form == "transposed":
            order = listed(reversed(range(len(dims))))
            text = f"{self.new_argument(dims[::-1], 'float64')}.permute({order})"
        elif form in ("row", "summed"):
            whole = self.new_argument([self.fixed_dim("rows", 2), *dims], "float64")
            text = f"{whole}[1]" if form == "row" else f"{whole}.sum(0)"
        elif form == "expanded" and len(dims) > 1:
            sizes = listed(dim.extent for dim in dims)
            text = f"{self.new_argument(dims[1:], 'float64')}.expand({sizes})"
        elif form == "computed":
            text = f"torch.sin({self.new_argument(dims, 'float64')}) * 2"
        else:
            return self.new_argument(dims, "float64")
        name = self.new_name("host")
        self.prologue.append(f"{name} = {text}")
        return name

    def read(self, tensor, dims):
        """The reference copies it, since it may be written later."""
        part = self.bind("part", f"{tensor}[{indices(dims)}]", f"{tensor}.clone()")
        return Value(part, tuple(dims), 3, INEXACT)

    def load(self, dims):
        dims = dims if fits(dims) else dims[:2]
        old = [name for name, held in self.finished if held == tuple(dims)]
        return self.read(
            self.pick(old) if old and self.chance(0.7) else self.host_tensor(dims), dims
        )

    def fresh_load(self):
        known = [(name, dims) for name, dims in self.finished if set(dims) <= set(self.dims)]
        self.define(self.read(*self.pick(known)) if known else self.load(self.some_dims()))

    # Launches and their results.

    def launch(self, state=None):
        self.written = []
        roots = [dim for dim in state[1] if dim.is_tile] if state else []
        roots = roots or dict.fromkeys(self.new_tile() for _ in range(self.pick([1, 1, 2])))
        self.roots = tuple(roots)
        bounds = listed(dim.extent for dim in self.roots)
        with self.loop(self.roots, f"dl.tile({bounds if len(self.roots) == 1 else f'[{bounds}]'})"):
            self.define(self.read(*state) if state else self.load((*self.roots, self.dims[0])))
            if self.finished:
                self.fresh_load()
            self.steps(self.random.randint(2, 7))
            tiles = [value for value in self.values if value.dims]
            for value in [*filter(self.is_unused, tiles[:-1]), tiles[-1]][-3:]:
                writes = [self.store] * 3 + [self.scatter, self.atomic, self.histogram]
                self.pick([*writes, self.update, self.masked_store])(value)
            if state:
                self.update(tiles[-1], state)
        self.finished += self.written

    def repeated_launch(self):
        """A host loop round a launch that updates a tensor."""
        dims = (self.new_tile(), self.dims[0])
        name = self.new_result(dims, keeps_input=True)
        with self.block(f"for {self.new_name('round')} in range({self.pick([1, 2, 3])}):"):
            self.launch((name, dims))

    def new_result(self, dims, keeps_input=False):
        """Zeros, a copy of an input, or an input itself."""
        name = self.new_name("out")
        if keeps_input or self.chance(0.3):
            given = self.new_argument(dims, "float64")
            text = f"{given}.clone()" if given in self.captured or self.chance(0.5) else given
        else:
            sizes = listed(dim.extent for dim in dims)
            text = f"torch.zeros([{sizes}], {DOUBLE}, device={self.arguments[0].name}.device)"
        self.prologue.append(f"{name} = {text}")
        if not self.results or self.chance(0.8):
            self.results.append(name)
        return name

    def new_output(self, dims, dtype, error):
        name = self.new_result(dims)
        self.written.append((name, tuple(dims)))
        return name

    def exact_dtypes(self, value, dtypes):
        return ["float64"]

    def atomic(self, value):
        a, root = self.once_each(value), self.pick(self.roots)
        if a is None or len(a.dims) == 1:
            return self.store(value)
        part = self.reduced(a, root, "sum")
        out = self.new_output(part.dims, "float64", 0)
        return self.write(
            f"dl.atomic_add({out}, {entries(part.dims)}, {part.text})", f"{out} += {part.text}"
        )

    def update(self, value, state=None):
        """Overwrites a tensor with a function of itself."""
        a = self.once_each(value)
        if a is None:
            return self.store(value)
        out, dims = state or (self.new_output(a.dims, "float64", 0), a.dims)
        for dim in a.dims:
            a = a if dim in dims else self.reduced(a, dim, "sum")
        old = self.read(out, dims).text
        form = self.pick(["{0} + {1}", "torch.sin({0}) * torch.tanh({1})", "{0} * 0.5 - {1}"])
        text = form.format(old, aligned(a, dims))
        return self.write(f"{out}[{indices(dims)}] = {text}", f"{out}[...] = {text}")

    def masked_store(self, value):
        a = self.once_each(value)
        if a is None:
            return self.store(value)
        keep = f"{self.subscript(self.new_argument(a.dims, 'int8'), a.dims)} > 0"
        out = self.new_output(a.dims, "float64", 0)
        return self.write(
            f"dl.store({out}, {entries(a.dims)}, {a.text}, extra_mask={keep})",
            f"{out}[...] = torch.where({keep}, {a.text}, {out}.clone())",
        )

    # Pointwise.

    def choice(self):
        a = self.define(self.load(self.some_dims()))
        b, dims = self.partner(a)
        other = self.pick(["2.0", f"{aligned(a, dims)} * 2"])
        text = f"torch.where({aligned(a, dims)} > 0.1, {aligned(b, dims)}, {other})"
        self.define(Value(text, dims, b.bound + 6, INEXACT))

    def quotient(self):
        """Masked lanes load 0, which makes NaN or infinity of each of these."""
        a, b = self.some_value(), self.define(self.load(self.some_dims()))
        dims = tuple(dict.fromkeys(a.dims + b.dims))
        if fits(dims):
            safe = "({1}.abs() + torch.sign({1}.abs()))"
            form = self.pick(["{0} / " + safe, "{0} * torch.log" + safe, "{0} * torch.sqrt" + safe])
            text = form.format(aligned(a, dims), aligned(b, dims))
            self.define(Value(text, dims, 2 * a.bound, INEXACT))

    def call(self):
        """Of a global function, or of one that captures a tensor."""
        a = self.some_value(lambda value: len(value.dims) > 0)
        if self.chance(0.5) or not a.dims:
            b, dims = self.partner(a)
            text = f"gated({aligned(a, dims)}, {aligned(b, dims)})[{self.pick([0, 0, 1])}]"
            self.define(Value(text, dims, (a.bound + 1) * (b.bound + 1), INEXACT))
            return
        name, weights = self.new_name("scaled"), self.host_tensor(a.dims)
        self.prologue.append(f"{name} = lambda value, index: value * {weights}[tuple(index)]")
        value = Value(f"{name}({a.text}, {entries(a.dims)})", a.dims, 3 * a.bound, INEXACT)
        self.define(value, f"{a.text} * {weights}")

    # Along one dimension.

    def statistic(self):
        a, dim = self.value_with_slice()
        axis, rest = self.axis(a, dim), without(a.dims, dim)
        forms = [("torch.logsumexp({0}, {1})", rest), ("torch.log_softmax({0}, {1})", a.dims)]
        forms += [("torch.tanh({0}).prod({1})", rest), ("{0}.max({1})[0]", rest)]
        forms += [("torch.var({0}, {1}, correction=0)", rest)]
        forms += [("{0} * torch.rsqrt(({0} * {0}).mean({1}, keepdim=True) + 0.5)", a.dims)]
        form, dims = self.pick(forms)
        bound = a.bound**2 if "var" in form else 2 * a.bound + 3
        self.define(Value(form.format(a.text, axis), dims, bound, INEXACT))

    def product_scan(self):
        a, dim = self.value_with_slice()
        axis, gates = self.axis(a, dim), f"torch.sigmoid({a.text})"
        back = self.chance(0.5)
        flip = f".flip({axis})" if back else ""
        forms = [
            (f"torch.cumprod({gates}, {axis})", None),
            (f"torch.logcumsumexp({a.text}, {axis})", None),
            (f"torch.cummax({a.text}, {axis})[0]", None),
            (f"dl.reduce(either, {gates}, {axis})", f"1 - (1 - {gates}).prod({axis})"),
            (
                f"dl.associative_scan(affine, ({gates}, {a.text}), {axis}, reverse={back})[1]",
                f"affine_scan({gates}{flip}, {a.text}{flip}, {axis}){flip}",
            ),
        ]
        text, in_reference = self.pick(forms)
        dims = without(a.dims, dim) if "reduce" in text else a.dims
        self.define(Value(text, dims, a.bound * dim.size + 2, INEXACT), in_reference)

    def product(self, a, depth):
        others = [dim for dim in self.dims if dim not in a.dims]
        if len(a.dims) < 2 or not others:
            return None
        *batch, rows = without(a.dims, depth)
        columns = self.pick(others)
        b = self.define(self.load(self.shuffled((*batch, depth, columns))))
        left, right = aligned(a, (*batch, rows, depth)), aligned(b, (*batch, depth, columns))
        bound = a.bound * b.bound * depth.size**0.5
        value = Value(f"dl.dot({left}, {right})", (*batch, rows, columns), bound, INEXACT)
        return self.define(value, f"{left} @ {right}")

    # Control flow.

    def start_carry(self, place, name, dims, fill):
        arguments = f"({shape(dims)}, {fill}, {DOUBLE})"
        self.write_at(place, f"{name} = dl.full{arguments}", f"{name} = torch.full{arguments}")

    def online_softmax(self):
        """Gives a weighted mean, a log-sum-exp, or the maximum times the total."""
        top, total, mean = (self.new_name(stem) for stem in ("top", "total", "mean"))
        place, tile, rows = self.place(), self.new_tile(), self.pick(self.dims)
        columns = self.pick([dim for dim in self.dims if dim != rows])
        exp, gain = self.pick([("exp", ""), ("exp", " * 0.5"), ("exp2", "")])
        with self.loop([tile], f"dl.tile({tile.extent})"):
            scores = self.define(self.load((rows, tile)))
            if self.chance(0.6) and not columns.is_tile:
                queries, keys = self.load((rows, columns)).text, self.load((tile, columns)).text
                scores = self.define(replace(scores, text=f"{queries} @ {keys}.T * 0.3"))
            values = self.load((tile, columns)).text
            new = self.bind("new", f"torch.maximum({top}, {scores.text}.amax(1))")
            weights = self.bind("weights", f"torch.{exp}(({scores.text} - {new}[:, None]){gain})")
            rescale = self.bind("rescale", f"torch.{exp}(({top} - {new}){gain})")
            self.write(f"{total} = {total} * {rescale} + {weights}.sum(1)")
            self.write(f"{mean} = {mean} * {rescale}[:, None] + {weights} @ {values}")
            self.write(f"{top} = {new}")
        self.start_carry(place, top, [rows], self.pick(["float('-inf')", "-1e4"]))
        self.start_carry(place, total, [rows], 0.0)
        self.start_carry(place, mean, [rows, columns], 0.0)
        ends = [Value(f"{mean} / {total}[:, None]", (rows, columns), 3, INEXACT)] * 3
        ends += [Value(f"{top}{gain} + torch.{exp.replace('exp', 'log')}({total})", (rows,), 9)] * 2
        ends += [Value(f"{top} * {total}", (rows,), 30)]
        for end in self.random.sample(ends, self.pick([1, 2])):
            self.define(replace(end, error=INEXACT))

    def jagged_loop(self):
        """The logarithm of a masked lane is not finite."""
        total, place, parent = self.new_name("total"), self.place(), self.pick(self.roots)
        tile = self.new_dim("tile", self.pick([3, 7]), is_tile=True)
        self.pinned.add(tile)
        lengths = self.subscript(self.new_argument([parent], "int32", 0, tile.size), [parent])
        gain = self.load((parent,)).text
        kind, empty = self.pick([("sum", 0), ("sum", 0), ("amax", -99)])
        with self.loop([tile], f"dl.jagged_tile({lengths})"):
            x = self.load((parent, tile)).text
            form = self.pick(["torch.log({0} * {0} + {0}.abs().sign())", "torch.cos({0})"])
            text = f"{form.format(x)} * {gain}[:, None]"
            valid = f"torch.arange({tile.extent}) < {lengths}[:, None]"
            part = self.bind("part", text, f"torch.where({valid}, {text}, {empty})")
            form = "torch.maximum({}, {}.amax(1))" if kind == "amax" else "{} + {}.sum(1)"
            self.write(f"{total} = {form.format(total, part)}")
        self.start_carry(place, total, [parent], float(empty))
        self.values.append(Value(total, (parent,), 99, INEXACT))

    def recurrence(self, head, *leading_lines):
        a = self.some_value()
        x, y = self.new_name("x_"), self.new_name("y_")
        step = self.pick(["{y}, {x} - {y}", "{y}, torch.sin({x}) * {a}", "{x} + {a}, {y} * 0.5"])
        self.write(f"{x}, {y} = {a.text}, {a.text} + 1")
        with self.block(head):
            for line in leading_lines:
                self.write(line)
            self.write(f"{x}, {y} = {step.format(x=x, y=y, a=a.text)}")
        self.define(Value(f"{x} + {y}", a.dims, (a.bound + 1) * 8, INEXACT))

    def state_loop(self):
        """A carried value meets a new row in each step."""
        a = self.some_value(lambda value: 0 < len(value.dims) < 3)
        steps = self.fixed_dim("steps", self.pick([1, 4, 7]))
        rows, state = self.host_tensor((steps, *a.dims)), self.bind("state", a.text)
        forms = ["torch.tanh({0} + {1})", "{0} * torch.sigmoid({1})", "{0} * 0.9 + {1}"]
        form = self.pick([*forms, "torch.minimum({0}, {1})", "{1} * 2", "{0} - {1}"])
        i = self.new_name("i")
        with self.block(f"for {i} in range({steps.extent}):"):
            row = self.bind("row", f"{rows}[{i}, {indices(a.dims)}]", f"{rows}[{i}]")
            self.write(f"{state} = {form.format(state, row)}")
        self.values.append(Value(state, a.dims, a.bound + 20, INEXACT))
