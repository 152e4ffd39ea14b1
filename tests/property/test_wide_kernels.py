"""Random kernels with wide tiles give the interpreter's values, or PyTorch's, under any schedule.

The variables that `seeds` reads set how many there are of each kind, and DEUTERON_TEST_SEED the
first one's seed.
"""

import os
import random
import runpy

import pytest
import torch
import triton
from torch.testing import assert_close

import deuteron
from deuteron.bench.accuracy import tensors_in

from .carrying_kernels import CarryingKernel
from .grouped_kernels import GroupedKernel
from .integer_kernels import IntegerKernel
from .language_in_torch import in_torch
from .masked_kernels import MaskedKernel
from .product_kernels import ProductKernel
from .rewriting_kernels import RewritingKernel
from .softmax_kernels import SoftmaxKernel
from .triton_in_torch import launch
from .triton_products import TritonProduct
from .windowed_kernels import WindowedKernel

COMPILED = ["cpu", "emulator", *["cuda"] * (os.environ.get("DEUTERON_TEST_DEVICE") == "cuda")]

CARRY_BLOCKS = {"r": [1, 1, 2, 4], "k": [1, 16, 64, 128, 256, 512]}
CARRY_HINTS = {
    "threads": [32, 64, 128, 256],
    "cluster": [1, 2, 4],
    "prefetch": [0, 1, 2],
    "single_trip": [0, 1],
    "tensor_cores": [1],
    "transposed": [0, 1],
    "wgmma": [0, 1],
}

PRODUCT_BLOCKS = {"h": [1], "i": [16, 64, 128, 192], "j": [16, 48, 64, 128], "k": [16, 32, 64]}
SWITCHES = ["transposed", "persistent", "producers", "multicast", "overlap"]
PRODUCT_HINTS = {
    **{name: [0, 1] for name in SWITCHES},
    "threads": [128, 256, 384],
    "cluster": [1, 2],
    "max_stages": [1, 2],
    "wgmma": [0, 1, 1],
    "tma": [0, 1, 1],
}

REWRITE_BLOCKS = {"k": [16, 64, 128, 256, 512]}
REWRITE_HINTS = {
    **CARRY_HINTS,
    "producers": [0, 1],
    "persistent": [0, 1],
    "tiled_slices": [1, 2],
    "slice_block": [64, 256],
}

MASK_BLOCKS = {"i": [16, 64, 64, 128, None], "j": [16, 32, 48, 64, 128, None]}
SOFTMAX_DOT_HINTS = {"cluster": [1, 2, 4], "tensor_cores": [1], "overlap": [0, 1]}
GROUP_HINTS = {**PRODUCT_HINTS, "flattened": [0, 1, 1], "single_trip": [0, 1], "prefetch": [0, 2]}

# Of the largest value, where weights and gradients are rounded to these formats.
HALF_TOLERANCE, TF32_TOLERANCE = 3e-3, 2e-2


def seeds(variable, count):
    first = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
    return range(first, first + int(os.environ.get(variable, count)))


def random_config(chance, generated, blocks, hints, share, **fixed):
    """It has about `share` of the hints."""
    return deuteron.Config(
        block_sizes=[chance.choice(blocks[axis]) for axis in generated.block_axes],
        **{name: chance.choice(it) for name, it in hints.items() if chance.random() < share},
        **fixed,
    )


def function_of(generated, folder):
    print(generated.source, generated.sizes)
    path = folder / "generated.py"
    path.write_text(generated.source)
    return runpy.run_path(str(path))["kernel"]


def with_gradients(function, arguments):
    """Its results, and then the gradients of its floating arguments."""
    leaves = [
        it.requires_grad_() for it in arguments if torch.is_tensor(it) and it.is_floating_point()
    ]
    results, generator = tensors_in(function(*arguments)), torch.Generator().manual_seed(1)
    loss = sum(
        (it * torch.randint(-1, 2, it.shape, generator=generator).to(it)).sum() for it in results
    )
    if not loss.requires_grad:  # No loop had a step.
        return *results, *map(torch.zeros_like, leaves)
    return *results, *torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.fixture
def kernel_of(tmp_path):
    def make(generated, **settings):
        print(settings)
        return deuteron.kernel(function_of(generated, tmp_path), **settings)

    return make


@pytest.fixture
def check(backend, kernel_of, monkeypatch):
    def compare(generated, **settings):
        found = kernel_of(generated, **settings)(*generated.arguments(backend.device))
        monkeypatch.setenv("DEUTERON_INTERPRET", "1")
        expected = kernel_of(generated, **settings)(*generated.arguments("cpu"))
        assert_close(found, expected, rtol=0, atol=0, check_device=False)

    return compare


@pytest.fixture
def check_gradients(backend, kernel_of, tmp_path):
    """The reference runs in float64. By default it is the kernel's own source, run by PyTorch."""

    def compare(generated, dtype, tolerance, reference=None, **settings):
        kernel = kernel_of(generated, **settings)
        found = with_gradients(kernel, generated.arguments(backend.device, dtype))
        reference = reference or in_torch(function_of(generated, tmp_path))
        expected = with_gradients(reference, generated.arguments("cpu", torch.float64))
        for ours, theirs in zip(found, expected, strict=True):
            largest = max(theirs.abs().max().item(), 1)
            assert_close(ours.to(theirs), theirs, rtol=0, atol=tolerance * largest)

    return compare


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_CARRIES", 24))
def test_loops_that_carry_scalars_and_tiles(seed, check):
    generated, chance = CarryingKernel(seed), random.Random(seed)
    config = random_config(chance, generated, CARRY_BLOCKS, CARRY_HINTS, 0.7)
    check(generated, config=config, static_shapes=chance.random() < 0.8)


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_PRODUCTS", 16))
def test_steps_on_the_results_of_dots(seed, check, all_but_two_sms):
    generated, chance = ProductKernel(seed), random.Random(seed)
    config = random_config(chance, generated, PRODUCT_BLOCKS, PRODUCT_HINTS, 0.5, tensor_cores=1)
    check(generated, config=config, persistent_reserved_sms=chance.choice([0, all_but_two_sms]))


@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_REWRITES", 40))
def test_loads_of_what_was_stored(seed, check):
    generated, chance = RewritingKernel(seed), random.Random(seed)
    config = random_config(chance, generated, REWRITE_BLOCKS, REWRITE_HINTS, 0.5)
    check(generated, config=config, static_shapes=chance.random() < 0.9)


@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_MASKS", 10))
def test_masked_scores_and_their_gradients(seed, check_gradients):
    generated, chance = MaskedKernel(seed), random.Random(seed)
    config = random_config(chance, generated, MASK_BLOCKS, PRODUCT_HINTS, 0.25)
    settings = {"config": config, "static_shapes": chance.random() < 0.8}
    check_gradients(generated, torch.float16, HALF_TOLERANCE, generated.reference, **settings)


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_SOFTMAXES", 6))
def test_near_softmaxes_and_their_gradients(seed, backend, check_gradients):
    generated, chance = SoftmaxKernel(seed), random.Random(seed)
    rows, hints = ([4, 16, 64], SOFTMAX_DOT_HINTS) if generated.has_dots else ([1, 4], CARRY_HINTS)
    config = random_config(chance, generated, {"i": rows}, hints, 0.6)
    has_tf32 = generated.has_dots and backend.name != "cpu"
    check_gradients(generated, torch.float32, TF32_TOLERANCE if has_tf32 else 1e-4, config=config)


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_GROUPS", 6))
def test_groups_and_their_gradients(seed, check_gradients, all_but_two_sms):
    generated, chance = GroupedKernel(seed), random.Random(seed)
    config = random_config(chance, generated, PRODUCT_BLOCKS, GROUP_HINTS, 0.3)
    settings = {"config": config, "persistent_reserved_sms": chance.choice([0, all_but_two_sms])}
    torch.use_deterministic_algorithms(chance.random() < 0.2)
    check_gradients(generated, torch.float16, HALF_TOLERANCE, **settings)


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_WINDOWS", 16))
def test_products_of_windows(seed, check, all_but_two_sms):
    generated, chance = WindowedKernel(seed), random.Random(seed)
    config = random_config(chance, generated, PRODUCT_BLOCKS, PRODUCT_HINTS, 0.3, tensor_cores=1)
    reserved, is_static = chance.choice([0, all_but_two_sms]), chance.random() < 0.8
    check(generated, config=config, persistent_reserved_sms=reserved, static_shapes=is_static)


@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_INTEGERS", 8))
def test_integers_that_wrap(seed, backend, kernel_of):
    generated = IntegerKernel(seed)
    found = kernel_of(generated)(*generated.arguments(backend.device))
    expected = generated.reference()
    for formula, ours, theirs in zip(generated.formulas, found, expected, strict=True):
        assert_close(ours.cpu(), theirs, rtol=0, atol=0, msg=formula)


@pytest.mark.parametrize("backend", COMPILED, indirect=True)
@pytest.mark.parametrize("seed", seeds("DEUTERON_TEST_POINTERS", 17))
def test_triton_products(seed, backend, tmp_path):
    generated = TritonProduct(seed)
    found, expected = generated.arguments(backend.device), generated.arguments("cpu")
    kernel = triton.jit(function_of(generated, tmp_path))
    deuteron.from_triton(kernel, static_shapes=seed % 5 > 0)[generated.grid](*found)
    launch(function_of(generated, tmp_path), generated.grid, *expected)
    assert_close(found, expected, rtol=0, atol=0, check_device=False)
