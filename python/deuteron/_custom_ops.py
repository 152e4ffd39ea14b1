"""The operators that stand for all kernels in the graphs of `torch.compile`."""

import collections
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from ._call_site import CallSite

Tensors = list[torch.Tensor]

_sites: dict[str, CallSite] = {}
_counts: collections.Counter[str] = collections.Counter()

_library = torch.library.Library("deuteron", "DEF")
_in_place_names: set[str] = set()


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(
        name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    _library.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"deuteron::{name}", fake, lib=_library)


def in_place_operator(output_count: int) -> str:
    """Its name. PyTorch lets no operator that writes give a list, so each count has its own."""
    name = f"call_in_place{output_count}"
    if name not in _in_place_names:
        outputs = ", ".join(["Tensor"] * output_count)
        schema = f"(str key, Tensor[] read, Tensor(a!)[] written) -> ({outputs})"
        _define(name, schema, _call_in_place, lambda key, *_: _unlisted(_fake_outputs(key)))
        _in_place_names.add(name)
    return name


def _unlisted(outputs: Tensors) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def register(site: CallSite) -> str:
    """Compiled graphs are cached across processes, so a key tells all that they may assume."""
    facts = site.written, site.wanted, site.forms, site.sources, site.result_count
    digest = hashlib.sha256(repr((facts, site.gradient_forms)).encode()).hexdigest()[:16]
    stem = f"{site.kernel.name}.{digest}"
    _counts[stem] += 1
    key = f"{stem}.{_counts[stem]}"
    _sites[key] = site
    return key


def _call(key: str, inputs: Tensors) -> Tensors:
    return _sites[key].forward(inputs)


def _call_in_place(key: str, read: Tensors, written: Tensors) -> Any:
    site, inputs = _sites[key], list(read)
    for place, tensor in sorted(zip(site.written, written, strict=True), key=lambda it: it[0]):
        inputs.insert(place, tensor)
    return _unlisted(site.forward(inputs))


def _backward(key: str, saved: Tensors, gradients: list[torch.Tensor | None]) -> Tensors:
    return _sites[key].backward(saved, gradients)


def _fake_outputs(key: str, *tensors: Tensors) -> Tensors:
    return [form.empty() for form in _sites[key].forms]


def _fake_gradients(key: str, *tensors: Tensors) -> Tensors:
    return [form.empty() for form in _sites[key].gradient_forms]


def _save(ctx: Any, inputs: tuple[str, Tensors], output: Tensors) -> None:
    ctx.key, tensors = inputs[0], [*inputs[1], *output]
    site = _sites[ctx.key]
    ctx.mark_non_differentiable(*output[site.result_count :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(tensors[source.place] for source in site.sources))


def _differentiate(ctx: Any, gradients: list[torch.Tensor | None]) -> Any:
    site = _sites[ctx.key]
    saved, given = list(ctx.saved_tensors), gradients[: site.result_count]
    found = dict(zip(site.wanted, torch.ops.deuteron.backward(ctx.key, saved, given), strict=True))
    return None, [found.get(place) for place in range(site.input_count)]


_define("call", "(str key, Tensor[] inputs) -> Tensor[]", _call, _fake_outputs)
_define(
    "backward",
    "(str key, Tensor[] saved, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_gradients,
)
torch.library.register_autograd("deuteron::call", _differentiate, setup_context=_save, lib=_library)
