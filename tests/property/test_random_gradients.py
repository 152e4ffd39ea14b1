"""The gradients of random kernels pass `gradcheck`, and are those of the same code in PyTorch.

DEUTERON_TEST_GRADIENTS sets how many kernels there are, and DEUTERON_TEST_SEED the first one's
seed. The interpreter and a GPU run all; the other back ends, which compile slowly, every 25th.
"""

import os
import random
import runpy

import pytest
import torch
from torch.testing import assert_close

import deuteron

from .differentiable_kernels import DifferentiableKernel

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("DEUTERON_TEST_GRADIENTS", "100")))
CASES = [("interpreter", seed) for seed in SEEDS]
CASES += [(name, seed) for name in ("cpu", "emulator") for seed in SEEDS[::25]]
if os.environ.get("DEUTERON_TEST_DEVICE") == "cuda":
    CASES += [("cuda", seed) for seed in SEEDS]


class Problem:
    """A kernel and its reference, as functions of the tensors whose gradients are wanted."""

    def __init__(self, seed, folder):
        self.generated = generated = DifferentiableKernel(seed)
        path = folder / "generated.py"
        path.write_text(generated.source)
        functions = runpy.run_path(str(path))
        chance = random.Random(f"gradients {seed}")
        blocks = [chance.choice([None, 1, 2, 4, 4, 8]) for _ in range(generated.tile_count)]
        print(generated.source, blocks)
        self.reference = functions["reference"]
        self.kernel = deuteron.kernel(
            functions["kernel"],
            config=deuteron.Config(block_sizes=blocks),
            static_shapes=generated.static_shapes,
        )
        floats = [x for x in generated.arguments if x.contents.is_floating_point()]
        self.wanted = [x for x in floats if chance.random() < 0.8] or floats
        self.is_deterministic = chance.random() < 0.25

    def inputs(self, device):
        return [x.contents.to(device, copy=True).requires_grad_() for x in self.wanted]

    def run(self, function, inputs):
        given = {x.name: value for x, value in zip(self.wanted, inputs, strict=True)}
        tensors = {}
        for x in self.generated.arguments:
            view = x.make(self.generated.sizes(), inputs[0].device)[0]
            tensors[x.name] = view.copy_(given[x.name]) if x.name in given else view
        for name in self.generated.captured:
            self.reference.__globals__[name] = tensors.pop(name)
        return tuple(function(*tensors.values(), self.generated.flag))

    def values_and_gradients(self, function, device):
        inputs = self.inputs(device)
        results = self.run(function, inputs)
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in results]
        loss = sum((x * w.to(device)).sum() for x, w in zip(results, weights, strict=True))
        if loss.requires_grad:
            loss.backward()
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
        names = [*self.generated.results, *(f"gradient of {x.name}" for x in self.wanted)]
        return {k: x.detach().cpu() for k, x in zip(names, [*results, *gradients], strict=True)}


@pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")
@pytest.mark.parametrize(("backend", "seed"), CASES, indirect=["backend"])
def test_gradients_of_a_random_kernel(backend, seed, tmp_path):
    problem = Problem(seed, tmp_path)
    expected = problem.values_and_gradients(problem.reference, "cpu")
    torch.use_deterministic_algorithms(problem.is_deterministic)
    found = problem.values_and_gradients(problem.kernel, backend.device)
    assert_close(found, expected, rtol=1e-9, atol=1e-9)
    if problem.is_deterministic:
        again = problem.values_and_gradients(problem.kernel, backend.device)
        # The atomic adds of the forward are the user's own, and land in any order.
        if "atomic" not in problem.generated.source:
            assert_close(again, found, rtol=0, atol=0)

    torch.manual_seed(seed)
    assert torch.autograd.gradcheck(
        lambda *inputs: torch.cat([x.flatten() for x in problem.run(problem.kernel, inputs)]),
        problem.inputs(backend.device),
        fast_mode=True,
        nondet_tol=1e-9,
    )
