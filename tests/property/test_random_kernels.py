"""Random kernels agree with PyTorch on every back end, each under several configs.

DEUTERON_TEST_KERNELS sets how many there are, DEUTERON_TEST_SEED the first one's seed, and
DEUTERON_TEST_CONFIGS the configs of each. Choose back ends with `-k "cuda or interpreter"`.
"""

import os
import random
import runpy

import pytest

import deuteron

from .random_kernels import RandomKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_KERNELS", "200"))
CONFIGS = int(os.environ.get("DEUTERON_TEST_CONFIGS", "3"))

BLOCK_SIZES = [None, 1, 2, 4, 16, 32, 64]
HINTS = {
    "threads": [32, 64, 128, 256, 384],
    "cluster": [1, 1, 2, 2, 4, 8],
    "tensor_cores": [1],
    "max_stages": [1, 2, 3],
    "overlap": [0, 1, 1],
    "persistent": [0, 1],
    "transposed": [0, 1],
    "wgmma": [0, 1, 1],
    "flattened": [0, 1],
    "resident": [1, 2],
    "producers": [0, 1, 1],
    "single_trip": [0, 1],
}


def configs_for(generated, seed):
    """Even ones leave most choices to the cost models; odd ones make them all."""
    chance = random.Random(f"configs {seed}")
    for number in range(CONFIGS):
        is_forced = number % 2 == 1
        sizes = BLOCK_SIZES[1:] if is_forced else BLOCK_SIZES[:-1] + [None] * 8
        hints = {name: chance.choice(values) for name, values in HINTS.items() if is_forced}
        blocks = [chance.choice(sizes) for _ in range(generated.tile_count)]
        yield deuteron.Config(block_sizes=blocks, **hints)


def shrunk(config):
    """For a GPU, which refuses forced blocks that overflow its shared memory."""
    return deuteron.Config(**{**config, "block_sizes": [min(n, 16) for n in config.block_sizes]})


def memories_after(function, generated, sizes, device):
    views, memories = zip(*(x.make(sizes, device) for x in generated.arguments), strict=True)
    function(*views, generated.flag)
    return [memory.cpu().double() for memory in memories]


def check(kernel, reference, generated, sizes, device):
    expected = memories_after(reference, generated, sizes, "cpu")
    found = memories_after(kernel, generated, sizes, device)
    for argument, ours, theirs in zip(generated.arguments, found, expected, strict=True):
        error = (ours - theirs).abs().max().item()
        assert error <= argument.tolerance, f"{argument.name}: {ours} is not {theirs}"


# A value that lacks a top-level tile is stored by several iterations, on purpose.
@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_random_kernel_agrees_with_pytorch(seed, backend, tmp_path):
    generated = RandomKernel(seed)
    print(generated.source)
    path = tmp_path / "generated.py"
    path.write_text(generated.source)
    functions = runpy.run_path(str(path))
    settings = {"static_shapes": generated.static_shapes, "dot_precision": "ieee"}
    for number, config in enumerate(configs_for(generated, seed)):
        print(config, settings)
        configs = [config, shrunk(config)] if number % 2 == 1 else [config]
        kernel = deuteron.kernel(functions["kernel"], configs=configs, **settings)
        check(kernel, functions["reference"], generated, generated.sizes(), backend.device)
        if number == 0 and not generated.static_shapes:
            sizes = generated.sizes(shrunk=True)
            check(kernel, functions["reference"], generated, sizes, backend.device)
