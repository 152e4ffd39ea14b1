"""Gated linear units, and the MLPs around them."""

import math
from collections.abc import Callable
from typing import Any

import torch

import deuteron
import deuteron.language as dl

from ._dtypes import FLOATS

Activation = Callable[[torch.Tensor], torch.Tensor]


def _silu(a: torch.Tensor) -> torch.Tensor:
    return a * torch.sigmoid(a)


def _gelu(a: torch.Tensor) -> torch.Tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and as exact.
    return a * torch.sigmoid(math.sqrt(8 / math.pi) * a * (1 + 0.044715 * a * a))


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.size(-1))


def _as_matrices(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One long row where that needs no copy, so that only the last tile is partial."""
    if a.is_contiguous() and b.is_contiguous():
        return a.view(1, a.numel()), b.view(1, b.numel())
    return _as_rows(a), _as_rows(b)


def _check_gate(a: torch.Tensor, b: torch.Tensor) -> None:
    assert a.shape == b.shape, f"a has shape {a.shape}, but b has {b.shape}"
    assert a.dtype in FLOATS, f"a must be float16, bfloat16 or float32, not {a.dtype}"
    assert b.dtype == a.dtype, f"a is {a.dtype}, but b is {b.dtype}"


def _check_mlp(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
    assert x.dim() >= 1, "x must have at least one axis"
    h = x.size(-1)
    assert gate.dim() == 2 and gate.size(1) == h, f"w_gate must be [I, {h}], not {gate.shape}"
    assert up.shape == gate.shape, f"w_gate has shape {gate.shape}, but w_up has {up.shape}"
    assert down.shape == (h, up.size(0)), f"w_down must be [{h}, {up.size(0)}], not {down.shape}"
    assert x.dtype in FLOATS, f"x must be float16, bfloat16 or float32, not {x.dtype}"
    for weight in (gate, up, down):
        assert weight.dtype == x.dtype, f"x is {x.dtype}, but a weight is {weight.dtype}"


def _hidden(
    activation: Activation,
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor,
    i: Any,
    j: Any,
) -> torch.Tensor:
    """A tile of `activation(x @ w_gate.T) * (x @ w_up.T)`. The products share their loads of x."""
    a = dl.zeros([i, j], dtype=torch.float32)
    b = dl.zeros([i, j], dtype=torch.float32)
    for k in dl.tile(x.size(1)):
        rows = x[i, k]
        a = dl.dot(rows, w_gate[j, k].T, acc=a)
        b = dl.dot(rows, w_up[j, k].T, acc=b)
    return activation(a) * b


def _linear(x: torch.Tensor, weight: torch.Tensor, i: Any, j: Any) -> torch.Tensor:
    acc = dl.zeros([i, j], dtype=torch.float32)
    for k in dl.tile(x.size(1)):
        acc = dl.dot(x[i, k], weight[j, k].T, acc=acc)
    return acc


@deuteron.kernel(fast_math=True)
def swiglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `silu(a) * b` for two tensors of one shape and dtype."""
    _check_gate(a, b)
    gate, up = _as_matrices(a, b)
    out = gate.new_empty(gate.shape)
    for i, j in dl.tile(out.shape):
        out[i, j] = _silu(gate[i, j].float()) * up[i, j].float()
    return out.view(a.shape)


@deuteron.kernel(fast_math=True, dot_precision="ieee")
def swiglu_mlp(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor
) -> torch.Tensor:
    """Returns `swiglu(x @ w_gate.T, x @ w_up.T) @ w_down.T` for `x` [..., H].

    `w_gate` and `w_up` are [I, H], and `w_down` is [H, I]. Only the gated values are stored.
    """
    _check_mlp(x, w_gate, w_up, w_down)
    rows = _as_rows(x)
    hidden, out = x.new_empty([rows.size(0), w_up.size(0)]), x.new_empty(rows.shape)
    for i, j in dl.tile(hidden.shape):
        hidden[i, j] = _hidden(_silu, rows, w_gate, w_up, i, j)
    for i, j in dl.tile(out.shape):
        out[i, j] = _linear(hidden, w_down, i, j)
    return out.view(x.shape)


@deuteron.kernel(fast_math=True)
def geglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `gelu(a) * b` for two tensors of one shape and dtype, with the tanh form of GELU."""
    _check_gate(a, b)
    gate, up = _as_matrices(a, b)
    out = gate.new_empty(gate.shape)
    for i, j in dl.tile(out.shape):
        out[i, j] = _gelu(gate[i, j].float()) * up[i, j].float()
    return out.view(a.shape)


@deuteron.kernel(fast_math=True, dot_precision="ieee")
def geglu_mlp(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor
) -> torch.Tensor:
    """Returns `geglu(x @ w_gate.T, x @ w_up.T) @ w_down.T` for `x` [..., H].

    `w_gate` and `w_up` are [I, H], and `w_down` is [H, I]. Only the gated values are stored.
    """
    _check_mlp(x, w_gate, w_up, w_down)
    rows = _as_rows(x)
    hidden, out = x.new_empty([rows.size(0), w_up.size(0)]), x.new_empty(rows.shape)
    for i, j in dl.tile(hidden.shape):
        hidden[i, j] = _hidden(_gelu, rows, w_gate, w_up, i, j)
    for i, j in dl.tile(out.shape):
        out[i, j] = _linear(hidden, w_down, i, j)
    return out.view(x.shape)
