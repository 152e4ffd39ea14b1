"""Attention's gradient of `q` has a launch of its own where each query sees few keys."""

import pytest
import torch

import deuteron
from deuteron import ops
from deuteron.bench.accuracy import Gate
from deuteron.bench.attention import attend


def causal(b, h, i, j):
    return j <= i


def window(reach):
    return lambda b, h, i, j: (j <= i) & (i - j <= reach)


def attention(**settings):
    """A new kernel, since one keeps what it derived for its first window."""
    return deuteron.kernel(ops.flex_attention.fn, fast_math=True, **settings)


def has_atomics(length, width, mask=None, heads=64, target="sm_90a", **settings):
    q, k, v = (
        torch.empty(1, heads, length, width, dtype=torch.bfloat16, device="meta") for _ in range(3)
    )
    return "atomic" in attention(**settings).bind((q, k, v, None, mask)).to_code(
        "ir", target, backward=True
    )


@pytest.mark.parametrize(
    ("length", "width", "mask", "expected"),
    [
        (512, 64, None, False),
        (640, 64, None, True),
        (1024, 128, None, False),
        (1024, 128, causal, False),
        (1024, 64, causal, True),
        (2048, 128, causal, True),
        (8192, 128, window(256), False),
        (8192, 128, window(2048), True),
    ],
)
def test_the_keys_that_a_query_sees_decide(length, width, mask, expected):
    assert has_atomics(length, width, mask) == expected


@pytest.mark.parametrize("options", [{"heads": 2}, {"target": "sm_80"}, {"target": "cpu"}], ids=str)
def test_few_sums_and_other_devices_keep_the_atomics(options):
    assert has_atomics(256, 64, **options)


def test_sizes_of_run_time_keep_them():
    assert has_atomics(256, 64, static_shapes=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "width", "mask"), [(264, 64, None), (520, 128, causal), (2000, 128, window(100))]
)
def test_values_on_cuda(length, width, mask):
    assert not has_atomics(length, width, mask)
    torch.manual_seed(0)
    q, k, v, g = (torch.randn(1, 64, length, width, device="cuda").bfloat16() for _ in range(4))
    wide = [x.float().requires_grad_() for x in (q, k, v)]
    attend(*wide, None, mask).backward(g.float())
    gradients = attention().vjp((q, k, v, None, mask), g, wrt=[0, 1, 2])
    assert Gate([x.grad for x in wide], torch.bfloat16).objection(list(gradients[:3])) is None
