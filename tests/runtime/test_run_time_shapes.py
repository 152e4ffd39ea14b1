"""What selects compiled code with `static_shapes=False`."""

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def add(x, y):
    out = torch.empty_like(x)
    for t in dl.tile(x.size()):
        out[t] = x[t] + y[t]
    return out


def test_one_variant_serves_many_sizes(randn):
    kernel = deuteron.kernel(add, static_shapes=False)
    for rows, columns in [(2, 8), (33, 4), (7, 132), (70, 16)]:
        x, y = randn(rows, columns), randn(rows, columns)
        assert_close(kernel(x, y), x + y)
    assert kernel.variant_count == 1


@interpreted
def test_no_layout_is_mistaken_for_another(randn):
    kernel = deuteron.kernel(add, static_shapes=False)
    pool = randn(24, 24)
    for _ in range(2):
        for rows, columns in [(8, 8), (4, 12), (5, 7), (1, 8), (8, 1), (0, 8), (8, 0), (1, 1)]:
            views = [
                randn(rows, columns),
                randn(columns, rows).t(),
                pool[:rows, :columns],
                pool[1 : rows + 1, 1 : columns + 1],
                pool[: 2 * rows : 2, : 2 * columns : 2],
                pool[:1, :columns].expand(rows, columns),
            ]
            for x, y in zip(views, views[1:] + views[:1], strict=True):
                out = kernel(x, y)
                assert_close(out, x + y)
                assert min(out.shape) <= 1 or out.stride() == torch.empty_like(x).stride()


@interpreted
def test_mark_static_pins_a_dimension(randn):
    import torch._dynamo

    kernel = deuteron.kernel(add, static_shapes=False)
    for rows, columns, variants in [(4, 8, 1), (6, 8, 1), (6, 12, 2), (9, 8, 2)]:
        x = randn(rows, columns)
        torch._dynamo.mark_static(x, -1)
        assert_close(kernel(x, x), x + x)
        assert kernel.variant_count == variants


@interpreted
def test_tensors_in_containers_and_closures_have_run_time_sizes_too(randn):
    @deuteron.kernel(static_shapes=False)
    def biased(pair):
        out = torch.empty_like(pair[0])
        for t in dl.tile(out.size(0)):
            out[t] = pair[0][t] * pair[1][t] + bias[t]
        return out

    for size in (8, 20, 44):
        x, y, bias = randn(size), randn(size), randn(size)
        assert_close(biased([x, y]), x * y + bias)
    assert biased.variant_count == 1


@interpreted
@pytest.mark.parametrize("variable", ["DEUTERON_STATIC_SHAPES", "HELION_STATIC_SHAPES"])
def test_the_environment_and_aot_kernel_turn_static_shapes_off(randn, monkeypatch, variable):
    kernels = {deuteron.kernel(add): 3, deuteron.aot_kernel(batched=[[0], [0]])(add): 1}
    monkeypatch.setenv(variable, "False")
    kernels |= {deuteron.kernel(add): 1, deuteron.aot_kernel(add, static_shapes=True): 3}
    for kernel, variants in kernels.items():
        for x in (randn(8), randn(16), randn(24)):
            assert_close(kernel(x, x), x + x)
        assert kernel.variant_count == variants
