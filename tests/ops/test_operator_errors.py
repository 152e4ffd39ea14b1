import pytest
import torch

import deuteron
from deuteron import ops


def f32(*shape):
    return torch.zeros(shape)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.int64)


Q = f32(2, 3, 5, 8)
MISTAKES = [
    ("vector_add", [f32(4), f32(5)], "but y has"),
    ("vector_add", [f32(4), f32(4).half()], "but y is torch.float16"),
    ("vector_add", [f32(4, 4), f32(4, 4)], "x must be a vector"),
    ("sum", [labels(4)], "not torch.int64"),
    ("sum", [f32(4, 4), 2], "has no axis 2"),
    ("sum", [f32(4, 4), -3], "has no axis -3"),
    ("sum", [f32()], "has no axis -1"),
    ("sum", [f32(4, 4, 4), 0], "only the middle of three"),
    ("softmax", [f32(4)], "x must be a matrix"),
    ("softmax", [f32(4, 4).double()], "not torch.float64"),
    ("softmax", [labels(4, 4)], "not torch.int64"),
    ("rms_norm", [f32(4, 5), f32(4)], "weight must be [5]"),
    ("rms_norm", [f32(4, 5), f32(1)], "weight must be [5]"),
    ("rms_norm", [f32(4, 5), f32(5).half()], "not torch.float16"),
    ("layer_norm", [f32(5), f32(5), f32(5)], "x must be a matrix"),
    ("layer_norm", [f32(4, 5), f32(5), f32(4)], "bias must be [5]"),
    ("layer_norm", [f32(4, 5), f32(5), f32(5).half()], "but bias is torch.float16"),
    ("cross_entropy", [f32(4, 5), labels(5)], "target must be [4]"),
    ("cross_entropy", [f32(4, 5), f32(4)], "not torch.float32"),
    ("gemm", [f32(4, 5), f32(6, 4)], "a has 5 columns, but b has 6 rows"),
    ("gemm", [f32(4, 5), f32(5)], "must be matrices"),
    ("gemm", [f32(4, 5), f32(5, 6).half()], "but b is torch.float16"),
    ("gemm", [f32(4, 5), f32(5, 6), f32(4)], "bias must be [6]"),
    ("flash_attention", [Q[0], Q[0], Q[0]], "need four axes"),
    ("flash_attention", [Q, Q[:, :1], Q[:, :1]], "may differ in length alone"),
    ("flash_attention", [Q, Q, Q[:, :, :4]], "but v has"),
    ("flash_attention", [Q, Q[:, :, :0], Q[:, :, :0]], "nothing to attend to"),
    ("flash_attention", [Q, Q, Q.half()], "torch.float32 and torch.float16"),
]


@pytest.mark.parametrize(("name", "args", "message"), MISTAKES)
def test_arguments_that_do_not_fit_are_refused(name, args, message):
    with pytest.raises(deuteron.Error) as caught:
        getattr(ops, name)(*args)
    assert caught.value.code == "assertion"
    assert message in str(caught.value).splitlines()[0]


def test_tensors_on_different_devices_are_refused():
    with pytest.raises(deuteron.Error, match="device"):
        ops.vector_add(f32(4), f32(4).to("meta"))


@pytest.mark.parametrize("name", ops.__all__)
def test_each_operator_is_a_documented_kernel(name):
    assert isinstance(getattr(ops, name), deuteron.Kernel)
    assert getattr(ops, name).__doc__
