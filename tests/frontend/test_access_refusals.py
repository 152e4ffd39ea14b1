"""Misuses of subscripts, atomics, masks and views: each error has its code, cause, line and fix."""

import runpy
import textwrap

import pytest
import torch

import deuteron

TEMPLATE = """\
import torch, torch.nn.functional as F, deuteron, deuteron.language as dl

@deuteron.kernel
def kernel(x, ints, flags):
    for i in dl.tile(x.size(0)):
        v, index = x[i, :], ints[i, :]
{body}
"""

JAGGED = "for k in dl.jagged_tile(ints[i, 0]):\n    "
PARTIAL = "for j in dl.tile(6, block_size=4):\n    "

# The line at fault is the last one.
CASES = [
    ("index", "3 indices are too many", "x[i, 0, 0]"),
    ("index", "only one '...'", "x[..., 0, ...]"),
    ("index", "holds integers, not bool", "x[v > 0]"),
    ("index", "holds integers, not bool", "v[v > 0]"),
    ("index", "holds integers, not float32", "x[i, v.sum()]"),
    ("index", "must be positive", "x[i, ::-1]"),
    ("index", "must be positive", "v[:, ::0]"),
    ("index", "index -7 is outside a dimension of size 6", "x[i, -7]"),
    ("index", "length of this range is not known", "x[i, ints[0, 0] :]"),
    ("type", "a slice's bound must be an int", "x[i, :2.0]"),
    ("type", "a tuple of tiles", "x[i, [0, 1]]"),
    ("type", "cannot compute with the host tensor 'ints'", "x[ints]"),
    ("type", "extra_mask must be bool", "dl.load(x, [i], extra_mask=index)"),
    ("type", "eviction_policy must be a string", "dl.load(x, [i], eviction_policy=1)"),
    ("shape", "does not fit the shape", "dl.store(x, [i, 0], 1, extra_mask=v > 0)"),
    ("shape", "do not broadcast", "x[index, index[:, :2]]"),
    # Atomics and stacks of tensors.
    ("type", "must be a host tensor", "dl.atomic_add(v, [i], 1)"),
    ("type", "dl.atomic_xor cannot update float32", "dl.atomic_xor(x, [i], 1)"),
    ("type", "dl.atomic_max cannot update bool", "dl.atomic_max(flags, [i], True)"),
    ("argument", "sem cannot be 'seq_cst'", "dl.atomic_add(x, [i], v, sem='seq_cst')"),
    ("type", "sem must be a string", "dl.atomic_add(x, [i], v, v)"),
    ("argument", "lacks the argument 'value'", "dl.atomic_cas(x, [i], v)"),
    ("shape", "does not fit the shape", "dl.atomic_add(x, [0, 0], v)"),
    ("type", "tensor_like must be a host tensor", "dl.stacktensor_like(v, index)"),
    ("type", "dev_ptrs must hold uint64", "dl.stacktensor_like(x, v)"),
    # Jagged axes.
    ("shape", "needs its parent axis i", JAGGED + "x[0, k].sum()"),
    ("shape", "needs its parent axis i", JAGGED + "x[0, k] = 1"),
    ("shape", "needs its parent axis i", JAGGED + "dl.atomic_add(x, [0, k], 1)"),
    ("shape", "needs its parent axis i", JAGGED + "x[:, k] @ x[k, :]"),
    ("shape", "needs its parent axis i", JAGGED + "(x[i, k][:, None, :] + x[None, i, k]).sum(2)"),
    ("shape", "a jagged axis cannot be split", JAGGED + "x[i, k].reshape(i, -1, 2)"),
    # Pieces.
    ("index", "along i: the compiler chooses its length", "v[1:]"),
    ("index", "along i: the compiler chooses its length", "torch.cat([v, v])"),
    ("index", "along j: its last tile may be partial", PARTIAL + "x[i, j][:, -1]"),
    ("index", "along j: its last tile may be partial", PARTIAL + "x[i, j].flip(1)"),
    ("index", "cannot be indexed by a tile along a tile", "v[i, :]"),
    ("index", "cannot be indexed by a list of ints", "v[[0, 1]]"),
    ("index", "one index tensor at a time", "v[index, index]"),
    ("index", "index 6 is outside a dimension of size 6", "v[:, 6]"),
    ("index", "nothing to gather", "v[:, :0].gather(1, index)"),
    ("index", "are outside a dimension of size 6", "v.narrow(1, 4, 3)"),
    ("shape", "add up to 5, not to 6", "v.split([2, 3], 1)"),
    ("argument", "chunks must be positive", "v.chunk(0, 1)"),
    ("argument", "no tensors to put together", "torch.cat([])"),
    ("shape", "cannot put the shapes [i, 6] and [i, 1] together", "torch.stack([v, v[:, :1]])"),
    ("shape", "cannot put the shapes [i, 6] and [i] together", "torch.cat([v, v[:, 0]], 1)"),
    ("shape", "last dimension of size 2", "dl.split(v)"),
    ("argument", "2 shifts for 1 dimensions", "v.roll((1, 2), 1)"),
    ("shape", "1 counts for 2 dimensions", "v.repeat(2)"),
    ("limit", "", "v.repeat(1, 2**40)"),
    ("shape", "needs a matrix", "v[:, 0].tril()"),
    ("shape", "indices of the rank of its input", "v.gather(1, index[:, 0])"),
    ("shape", "do not fit a tensor of shape", "v.gather(1, ints[:, :])"),
    ("shape", "needs a vector of indices", "v.index_select(1, index)"),
    ("unsupported", "only the mode 'constant'", "F.pad(v, (1, 1), mode='reflect')"),
    ("argument", "3 sizes cannot pad", "F.pad(v, (1, 1, 1))"),
    ("limit", "", "F.pad(v, (2**62, 2**62))"),
    ("unsupported", "depends on data", "v.nonzero()"),
    # Views.
    ("shape", "t() takes at most two dimensions", "v[None].t()"),
    ("shape", "each of the 2 dimensions once", "v.permute(0, 0)"),
    ("shape", "start_dim comes after end_dim", "v.flatten(1, 0)"),
    ("shape", "one destination for each source", "v.movedim((0, 1), (0, 0))"),
    ("shape", "cannot be viewed as a dtype of 8 bytes", "v[:, :3].view(torch.int64)"),
    ("shape", "cannot be viewed as a dtype of 2 bytes", "v.sum().view(torch.int16)"),
    ("shape", "the sizes do not match", "v.reshape(i, 4, -1)"),
    ("shape", "the sizes do not match", "v.reshape(4, 6)"),
    ("shape", "in another order", "v.reshape(6, i)"),
    ("shape", "it is empty", "v[:, :0].reshape(i, -1)"),
    ("shape", "it has no axis j", "for j in dl.tile(6):\n    v.reshape(j, -1)"),
    (
        "shape",
        "it has no axis k",
        "for j, k in dl.tile([6, 6], block_size=[4, 4]):\n    x[i, j].reshape(i, k)",
    ),
]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize(("code", "cause", "text"), CASES, ids=[case[2] for case in CASES])
def test_misuse(backend, tmp_path, code, cause, text):
    path = tmp_path / "misuse.py"
    path.write_text(TEMPLATE.format(body=textwrap.indent(text, " " * 8)))
    x = torch.zeros(4, 6)
    with pytest.raises(deuteron.Error) as caught:
        runpy.run_path(str(path))["kernel"](x, x.long(), x.bool())
    error = caught.value
    assert (error.code, error.source.strip()) == (code, text.splitlines()[-1].strip())
    assert cause in str(error)
    assert "help: " in str(error)
