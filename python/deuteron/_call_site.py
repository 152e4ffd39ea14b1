"""One call of a kernel in a graph of `torch.compile`, whose shapes are learnt by a rehearsal."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from . import _core
from ._autograd import fill
from ._errors import make_error
from ._host_gradients import random_state
from ._kernel import kernel_numbered
from ._nests import hollowed, replaced, tensors_in
from ._vjp import Backward, Form, Gradients, own_copy, run_forward
from .language import constexpr

_VECTOR_BYTES = 16


def rebuild(description: Any, tensors: list[torch.Tensor], wanted: list[int]) -> Any:
    """A value that fits `description`, with zeros for tensors, which are appended to `tensors`."""
    kind, *content = description
    if kind == "tensor":
        shape, strides, dtype, device, is_wanted = content
        if is_wanted:
            wanted.append(len(tensors))
        form = Form(shape, strides, 0, dtype, device)
        memory = torch.zeros(form.end * dtype.itemsize, dtype=torch.uint8, device=device)
        tensors.append(memory.view(dtype).as_strided(shape, strides))
        return tensors[-1]
    if kind == "constant":
        return content[0]
    if kind == "constexpr":
        return constexpr(rebuild(content[0], tensors, wanted))
    if kind == "sequence":
        items = [rebuild(item, tensors, wanted) for item in content[1]]
        return getattr(content[0], "_make", content[0])(items)
    parts = {key: rebuild(item, tensors, wanted) for key, item in content[-1]}
    if kind == "dict":
        return parts
    made = content[0].__new__(content[0])
    for name, item in parts.items():
        object.__setattr__(made, name, item)
    return made


def _refuse(problem: str) -> NoReturn:
    raise make_error("unsupported", problem, "call it outside torch.compile, or without fullgraph")


@contextlib.contextmanager
def _rehearsing(like: torch.Tensor) -> Iterator[None]:
    before = random_state(like)
    _core.set_rehearsing(True)
    try:
        yield
        if not before.equals(random_state(like)):
            _refuse("it draws from PyTorch's random numbers")
    finally:
        _core.set_rehearsing(False)
        before.restore()


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.numel() == 0 else tensor.untyped_storage().data_ptr()


def _is_dense(tensor: torch.Tensor) -> bool:
    overlaps = _core.may_overlap_itself(tensor.shape, tensor.stride())
    return not overlaps and Form.of(tensor).end - tensor.storage_offset() == tensor.numel()


def _packed(tensor: torch.Tensor) -> Form:
    """The form of a new tensor like this one."""
    return Form.of(torch.empty_like(tensor, device="meta"))._replace(device=tensor.device)


def _as_formed(tensor: torch.Tensor, form: Form, taken: set[int]) -> torch.Tensor:
    """`tensor` or a copy, which has `form`, and whose memory is not `taken` until now."""
    if (tensor.shape, tensor.dtype) != (form.shape, form.dtype):
        _refuse("the shapes or the dtypes of its tensors have changed since it was compiled")
    if Form.of(tensor) != form or _memory_of(tensor) in taken:
        tensor = form.empty().copy_(tensor)
    taken.add(_memory_of(tensor))
    return tensor


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    copy = Form.of(tensor)._replace(offset=0).empty()
    fill(copy, tensor, "an argument")
    return copy


class Source(NamedTuple):
    """Where the backward finds a tensor, among the operator's inputs and then its outputs."""

    place: int
    view: Form | None = None  # Its offset counts from that tensor's.


class _Run(NamedTuple):
    result: Any
    inputs: list[torch.Tensor]  # As the kernel got them.
    outputs: list[torch.Tensor]  # What gradients are given for.
    kept: Sequence[torch.Tensor] = ()
    backward: Backward | None = None


class CallSite:
    """An operator's outputs are new tensors: copies of the written inputs unless `is_in_place`,
    then the result's other tensors, and then what only the backward needs."""

    def __init__(self, kernel_number: int, description: Any) -> None:
        self.kernel = kernel_numbered(kernel_number)
        tensors: list[torch.Tensor] = []
        self.wanted: list[int] = []
        arguments = rebuild(description, tensors, self.wanted)
        self._arguments = hollowed(arguments)
        if not tensors or len(tensors) != len(tensors_in(arguments)):
            _refuse("it takes no tensor, or one in a dl.constexpr")
        self.input_count = len(tensors)
        self.written = self._find_written(arguments, tensors)
        self.is_in_place = bool(self.written) and not self.wanted
        self._backward: Backward | None = None
        self.gradient_forms: list[Form] = []
        self._lock = threading.Lock()
        with _rehearsing(tensors[0]):
            self._rehearse(tensors)

    def _find_written(self, arguments: Any, tensors: list[torch.Tensor]) -> tuple[int, ...]:
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        read, written = self.kernel._footprint(*arguments)
        if any(id(tensor) not in places for tensor in read):
            _refuse("it captures a tensor that is not among its arguments")
        if written and self.wanted and self.kernel.has_custom_backward:
            _refuse("it writes to an argument, and its backward is written by hand")
        return tuple(places[id(tensor)] for tensor in written)

    def _run(self, tensors: Sequence[torch.Tensor]) -> _Run:
        if not self.wanted:
            args, kwargs = replaced(self._arguments, tensors)
            result = self.kernel(*args, **kwargs)
            return _Run(result, list(tensors), tensors_in(result))
        inputs = [own_copy(it, place in self.wanted) for place, it in enumerate(tensors)]
        for place, tensor in enumerate(inputs):
            # Another alignment would select other code, and one backward must serve all calls.
            if place in self.written or tensor.data_ptr() % _VECTOR_BYTES:
                inputs[place] = _copy_of(tensor)
        args, kwargs = replaced(self._arguments, inputs)
        wanted, written = ([inputs[i] for i in places] for places in (self.wanted, self.written))
        forward = run_forward(self.kernel, args, kwargs, wanted, written)
        return _Run(forward.result, inputs, *forward[1:])

    def _rehearse(self, tensors: list[torch.Tensor]) -> None:
        run = self._run(tensors)
        if any(tensor.requires_grad for tensor in run.outputs):
            _refuse("its host code uses a tensor that requires gradients and is no argument")
        outputs = [] if self.is_in_place else [run.inputs[place] for place in self.written]
        self.result = self._describe(run.result, run.inputs, outputs)
        # For each output but the last ones, its first place among the run's.
        places = {id(it): place for place, it in reversed(list(enumerate(run.outputs)))}
        self._picks = [places[id(it)] for it in outputs]
        self._gradient_count = len(run.outputs)
        self.result_count = len(outputs)
        self._extras: list[int] = []
        self.sources = [self._source(number, run, outputs) for number in range(len(run.kept))]
        self.forms = [_packed(it) for it in outputs]
        if run.backward is not None:
            found = run.backward(tuple(run.kept), [None] * len(run.outputs))
            self.gradient_forms = [
                _packed(tensors[place] if it is None else it)
                for it, place in zip(found, self.wanted, strict=True)
            ]

    def _describe(self, value: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        """What `_tracing._build` takes. New tensors are appended to `outputs`."""
        if isinstance(value, torch.Tensor):
            for kind, tensors in (("input", inputs), ("output", outputs)):
                for place, tensor in enumerate(tensors):
                    if tensor is value:
                        return kind, place
            if _memory_of(value) in map(_memory_of, inputs + outputs):
                _refuse("it returns a view of an argument, or of another result")
            outputs.append(value)
            return "output", len(outputs) - 1
        if isinstance(value, int | float | str | torch.dtype | torch.device | None):
            return "constant", value
        if type(value) is dict:
            return "dict", tuple((k, self._describe(v, inputs, outputs)) for k, v in value.items())
        if isinstance(value, tuple | list):
            kind, items = "record" if hasattr(value, "_fields") else "sequence", value
        elif dataclasses.is_dataclass(value) and not hasattr(value, "__post_init__"):
            kind, items = "record", [getattr(value, it.name) for it in dataclasses.fields(value)]
        else:
            _refuse(f"it returns a {type(value).__name__}")
        parts = tuple(self._describe(it, inputs, outputs) for it in items)
        if type(value) in (tuple, list):  # Dynamo cannot call a builtin that comes as a constant.
            return "builtin", type(value).__name__, parts
        return kind, type(value), parts

    def _source(self, number: int, run: _Run, outputs: list[torch.Tensor]) -> Source:
        """Appends the kept tensor `number` to `outputs`, unless it can be had from another."""
        tensor = run.kept[number]
        for place, other in enumerate(run.inputs + outputs):
            if place in self.written:
                continue
            if other is tensor:
                return Source(place)
            inner, outer = Form.of(tensor), Form.of(other)
            is_within = outer.offset <= inner.offset and inner.end <= outer.end
            is_alike = _memory_of(other) == _memory_of(tensor) and other.dtype == tensor.dtype
            if place >= self.input_count and is_alike and is_within and _is_dense(other):
                return Source(place, inner._replace(offset=inner.offset - outer.offset))
        self._extras.append(number)
        outputs.append(tensor)
        return Source(self.input_count + len(outputs) - 1)

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            run = self._run(tensors)
            if run.backward is not None:
                self._adopt(run)
            outputs = [run.outputs[i] for i in self._picks] + [run.kept[i] for i in self._extras]
            taken = set(map(_memory_of, tensors))
            return [_as_formed(*pair, taken) for pair in zip(outputs, self.forms, strict=True)]

    def _adopt(self, run: _Run) -> None:
        with self._lock:
            self._backward = self._backward or run.backward
        assert self._backward is not None
        if len(run.kept) != len(self.sources) or not self._backward.serves(run.backward):
            problem = (
                f"what the backward of {self.kernel.name} needs has changed since it was compiled"
            )
            advice = "pass what varies as an argument, or call torch.compiler.reset()"
            raise make_error("gradient", problem, advice)

    def backward(self, saved: Sequence[torch.Tensor], gradients: Gradients) -> list[torch.Tensor]:
        """`saved` has the tensor of each of `sources`, and `gradients` one for each result."""
        assert self._backward is not None
        with torch.no_grad():
            kept = tuple(self._kept(*pair) for pair in zip(saved, self.sources, strict=True))
            given: Gradients = [None] * self._gradient_count
            for place, gradient in zip(self._picks, gradients, strict=True):
                given[place] = gradient
            taken = {_memory_of(it) for it in (*saved, *gradients) if it is not None}
            return [
                form.empty().zero_() if it is None else _as_formed(it, form, taken)
                for it, form in zip(self._backward(kept, given), self.gradient_forms, strict=True)
            ]

    def _kept(self, tensor: torch.Tensor, source: Source) -> torch.Tensor:
        if source.view is None:
            return tensor
        whole = _as_formed(tensor, self.forms[source.place - self.input_count], set())
        return whole.as_strided(*source.view[:3])
