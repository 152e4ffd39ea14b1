"""Each misuse of an operator is an error with its code, its cause, its line and a fix."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl

E4M3 = torch.float8_e4m3fn


@deuteron.kernel
def misuse(function, x, strided):
    for t in dl.tile(x.size(0)):
        function(x[t, :], x, strided)


def asm(v, text="", constraints="=f,f", dtype=torch.float32, pack=1):
    return dl.inline_asm_elementwise(text, constraints, [v], dtype, True, pack)


def scaled(v, left="fp16", scale=None, right="fp16", dtype=torch.half):
    return dl.dot_scaled(v.to(dtype), scale, left, v.half().T, None, right)


def fours(v):
    return v.byte().view(torch.float4_e2m1fn_x2)


CASES = [
    ("type", "no common dtype", lambda v, *_: v.to(E4M3) + v),
    ("type", "has no arithmetic", lambda v, *_: fours(v) * 2),
    ("type", "has no arithmetic", lambda v, *_: fours(v).amax(1)),
    ("type", "has no arithmetic", lambda v, *_: dl.dot(fours(v), fours(v).T)),
    ("type", "sign of the exponent", lambda v, *_: 2 ** v.int().sum().item()),
    ("type", "cannot hold this result", lambda v, *_: v.int().mul_(0.5)),
    ("type", "needs floats", lambda v, *_: v.int().var(1)),
    ("type", "needs floats", lambda v, *_: torch.rand_like(v.int())),
    ("type", "does not apply to", lambda v, *_: torch.finfo(torch.float4_e2m1fn_x2)),
    ("type", "must be an int", lambda v, *_: v.argmax((0, 1))),
    ("type", "for 2 tensors", lambda v, *_: dl.reduce(lambda a, b: a[0], (v, v), 1)),
    ("type", "function makes", lambda v, *_: dl.associative_scan(torch.div, v.int(), 1)),
    ("type", "function makes", lambda v, *_: dl.reduce(lambda a, b: a + v, v, 1)),
    ("type", "a number or 1 of them", lambda v, *_: dl.reduce(torch.add, v, 1, (0, 0))),
    ("type", "the seed must be", lambda v, *_: dl.rand([4], 0.5)),
    ("type", "or of its bits", lambda v, *_: scaled(v, "e4m3")),
    ("type", "a scale must be", lambda v, *_: scaled(v, scale=v)),
    ("type", "a host tensor of", lambda v, x, _: dl.load_bfloat16_x16_to_float16(x, 0)),
    ("unsupported", "pointwise", lambda v, x, _: dl.reduce(lambda a, b: x[0, a.int()], v, 1)),
    ("unsupported", "matrix norms", lambda v, *_: torch.linalg.norm(v, 2)),
    ("unsupported", "cannot stop", lambda v, *_: dl.breakpoint()),
    ("argument", "order of a norm", lambda v, *_: v.norm("nuc")),
    ("argument", "less than high", lambda v, *_: dl.randint([4], 3, 3, 0)),
    ("argument", "is no format", lambda v, *_: scaled(v, "int4")),
    ("argument", "pack must be", lambda v, *_: asm(v, pack=0)),
    ("argument", "2 outputs and then 2 inputs", lambda v, *_: asm(v, pack=2)),
    ("argument", "1 outputs and then 1 inputs", lambda v, *_: asm(v, constraints="f,=f")),
    ("argument", "no register for 64 bits", lambda v, *_: asm(v.double())),
    ("argument", "no register for 32 bits", lambda v, *_: asm(v, constraints="=q,f")),
    ("argument", "names '$2'", lambda v, *_: asm(v, "mov.f32 $0, $2;")),
    ("argument", "names '$'", lambda v, *_: asm(v, "$$ $")),
    ("shape", "no 7 elements", lambda v, *_: v.topk(7)),
    ("shape", "normalized_shape", lambda v, *_: F.layer_norm(v, [5])),
    ("shape", "contiguous storage", lambda v, _, s: dl.load_bfloat16_x16_to_float16(s, 0)),
    ("dot-shape", "1 scales, not 4", lambda v, *_: scaled(v, scale=dl.zeros([1, 4], torch.uint8))),
    ("dot-shape", "meet 6 bytes", lambda v, *_: scaled(v, "e2m1", dtype=torch.uint8)),
    ("limit", "more than 67108864", lambda v, *_: dl.zeros([2**20, 2**20])),
    ("limit", "more than 67108864", lambda v, *_: dl.full([2**40, 2**40], 1)),
    ("limit", "more than 67108864", lambda v, *_: dl.arange(2**27)),
    ("limit", "more than 67108864", lambda v, *_: dl.rand([2**27], 0)),
]


@pytest.mark.parametrize(("code", "cause", "function"), CASES, ids=[case[1] for case in CASES])
def test_misuse(code, cause, function):
    x = torch.zeros(4, 6)
    with pytest.raises(deuteron.Error) as caught:
        misuse.bind((function, x, x.bfloat16().T)).to_code("ir")
    error = caught.value
    assert error.code == code and "help: " in str(error)
    assert cause in str(error).splitlines()[0]
    assert error.source.strip() in "".join(map(inspect.getsource, (function, asm, scaled)))
