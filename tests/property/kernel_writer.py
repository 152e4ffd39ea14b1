"""Writes a kernel and, line for line beside it, the same computation on whole tensors in PyTorch.

Inputs hold small whole numbers, so most values are exact whatever the order of summation. Each
value carries a bound on its size and on its rounding error. That gives every output a tolerance of
its own, and keeps comparisons and casts away from values that might fall on either side.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

EPSILON = 2.0**-21  # A few ulp of float32.
EXACT_BELOW = 2**24
MOST_RANK = 3
MOST_ELEMENTS = 20_000
PADDING = 96  # Fills the gaps of strided tensors. Every dtype holds it exactly.

HEADER = """\
import torch
import deuteron.language as dl

def last_nonzero(earlier, later):
    return torch.where(later != 0, later, earlier)

def scanned(combine, x, dim):
    totals = [x.select(dim, 0)]
    for lane in x.unbind(dim)[1:]:
        totals.append(combine(totals[-1], lane))
    return torch.stack(totals, dim)
"""


@dataclass(frozen=True)
class Dim:
    name: str
    size: int  # The largest that it is run with.
    is_tile: bool = False

    @property
    def index(self):
        return self.name if self.is_tile else ":"

    @property
    def entry(self):
        """In a list of indices."""
        return self.name if self.is_tile else "slice(None)"

    @property
    def extent(self):
        return f"n_{self.name}"

    @property
    def length(self):
        """As an entry of a shape. In the reference, a tile's name stands for its whole size."""
        return self.name if self.is_tile else self.extent


@dataclass(frozen=True)
class Value:
    """A float32 expression that reads the same in the kernel and in the reference.

    If it has no error, it holds whole numbers.
    """

    text: str
    dims: tuple
    bound: float
    error: float = 0.0

    def rounded(self, terms=1):
        """After a sum of `terms` terms, or one other operation, that may have rounded."""
        if self.error == 0 and self.bound < EXACT_BELOW:
            return self
        return replace(self, error=self.error + self.bound * EPSILON * math.sqrt(terms))


@dataclass
class Argument:
    name: str
    dims: tuple
    contents: torch.Tensor
    order: list  # Of the dimensions in memory.
    step: int
    offset: int
    tolerance: float = 0.0

    def make(self, sizes, device):
        """Gives the tensor, and all of the memory that it views."""
        contents = self.contents[tuple(slice(sizes[dim]) for dim in self.dims)]
        shape = [contents.size(i) for i in self.order]
        shape[-1] = shape[-1] * self.step + self.offset
        memory = torch.full(shape, PADDING).to(contents.dtype)
        back = [self.order.index(i) for i in range(len(shape))]
        memory[..., self.offset :: self.step].permute(back).copy_(contents)
        memory = memory.to(device)
        return memory[..., self.offset :: self.step].permute(back), memory


def listed(items):
    return ", ".join(map(str, items))


def shape(dims):
    return f"[{listed(dim.length for dim in dims)}]"


def indices(dims):
    return listed(dim.index for dim in dims)


def entries(dims):
    return f"[{listed(dim.entry for dim in dims)}]"


def without(dims, dim):
    return tuple(other for other in dims if other != dim)


def swapped(dims, old, new):
    return tuple(new if dim == old else dim for dim in dims)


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


class KernelWriter:
    """`source` defines `kernel` and `reference`, which take `arguments` and a bool.

    Results go to arguments too, so that they have odd strides, and gaps that must stay as they are.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arguments = []
        self.kernel_lines = []
        self.reference_lines = []
        self.kernel_depth = 1
        self.reference_depth = 1
        self.names = 0
        self.all_dims = []
        self.pinned = set()  # The dims whose sizes the text relies on.
        self.dims = []  # These two hold what is in scope.
        self.values = []

    @property
    def source(self):
        parameters = listed([*(argument.name for argument in self.arguments), "flag"])
        body = "\n".join(self.kernel_lines + self.reference_lines)
        extents = [
            f"    {dim.extent} = {self.measured(dim)}"
            for dim in self.all_dims
            if dim.extent in body
        ]
        kernel = [f"def kernel({parameters}):", *extents, *self.kernel_lines]
        reference = [f"def reference({parameters}):", *extents, *self.reference_lines]
        return "\n".join([HEADER, *kernel, "", *reference, ""])

    def measured(self, dim):
        holders = [argument for argument in self.arguments if dim in argument.dims]
        if dim in self.pinned or not holders:
            return dim.size
        return f"{holders[0].name}.size({holders[0].dims.index(dim)})"

    def sizes(self, shrunk=False):
        """A size for each dim. Bounds on values and errors hold for smaller ones too."""
        free = {dim for argument in self.arguments for dim in argument.dims} - self.pinned
        return {
            dim: dim.size - dim.size // 3 if shrunk and dim in free else dim.size
            for dim in self.all_dims
        }

    def pick(self, choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        return tuple(self.random.sample(items, len(items)))

    def new_name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def new_dim(self, stem, size, is_tile=False):
        self.all_dims.append(Dim(self.new_name(stem), size, is_tile))
        return self.all_dims[-1]

    def fixed_dim(self, stem, size, *made_from):
        dim = self.new_dim(stem, size)
        self.pinned |= {dim, *made_from}
        return dim

    def new_argument(self, dims, dtype, low=-3, high=3, stem="x"):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        sizes = [dim.size for dim in dims]
        low = max(low, 0) if dtype in ("uint8", "bool") else low
        contents = torch.randint(low, high + 1, sizes, generator=generator)
        order = list(range(len(dims)))
        if self.chance(0.3):
            self.random.shuffle(order)
        name = f"{stem}{len(self.arguments)}"
        step, offset = self.pick([1, 1, 1, 2]), self.pick([0, 0, 0, 1])
        contents = contents.to(getattr(torch, dtype))
        self.arguments.append(Argument(name, tuple(dims), contents, order, step, offset))
        return name

    def new_output(self, dims, dtype, error):
        name = self.new_argument(dims, dtype, stem="out")
        self.arguments[-1].tolerance = 2 * error  # The reference rounds too.
        return name

    def write(self, in_kernel, in_reference=None):
        self.kernel_lines.append("    " * self.kernel_depth + in_kernel)
        self.reference_lines.append("    " * self.reference_depth + (in_reference or in_kernel))

    def place(self):
        return len(self.kernel_lines), len(self.reference_lines)

    def write_at(self, place, in_kernel, in_reference):
        self.kernel_lines.insert(place[0], "    " * self.kernel_depth + in_kernel)
        self.reference_lines.insert(place[1], "    " * self.reference_depth + in_reference)

    def bind(self, stem, in_kernel, in_reference=None):
        name = self.new_name(stem)
        self.write(f"{name} = {in_kernel}", in_reference and f"{name} = {in_reference}")
        return name

    def define(self, value, in_reference=None):
        self.values.append(replace(value, text=self.bind("v", value.text, in_reference)))
        return self.values[-1]

    def subscript(self, tensor, dims):
        return self.bind("part", f"{tensor}[{indices(dims)}]", tensor)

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
        extents = listed(tile.extent for tile in tiles)
        with self.block(f"for {names} in {iterable}:", f"{names} = {extents}", False):
            self.dims += tiles
            yield
