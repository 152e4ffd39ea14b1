"""The operators pass their gates at random sizes, under random CUDA schedules.

Unlike the random kernels they reach the tensor cores' pipelines, with tiles so large that registers
and shared memory run short. DEUTERON_TEST_SCHEDULES sets how many runs there are, and
DEUTERON_TEST_SEED the first one's seed.
"""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import deuteron
from deuteron.bench.accuracy import mapped
from deuteron.bench.catalog import Selection
from deuteron.bench.conditions import in_precision

FIRST_SEED = int(os.environ.get("DEUTERON_TEST_SEED", "0"))
COUNT = int(os.environ.get("DEUTERON_TEST_SCHEDULES", "16"))

CASES = [case for mode in ("fwd", "bwd") for case in Selection("cpu", "aligned", mode).cases()]
HEAD_SIZES = [16, 32, 40, 64, 64, 80, 96, 128, 128, 160, 192, 256]
SIZES = [16, 64, 80, 128, 192, 208, 256, 320, 384, 400, 512]
BLOCK_SIZES = [None, None, 8, 16, 24, 32, 64, 64, 128, 128, 192, 256]
SWITCHES = ["transposed", "flattened", "overlap", "ping_pong", "multicast", "persistent"]
HINTS = {
    **{name: [0, 1] for name in [*SWITCHES, "producers", "single_trip"]},
    "threads": [128, 256, 384],
    "cluster": [1, 2, 4],
    "resident": [1, 2, 4],
    "max_stages": [1, 2, 3],
    "prefetch": [0, 1, 3],
    "tiled_slices": [0, 1],
    "tma": [0, 1, 1, 1],
    "wgmma": [0, 1, 1, 1],
}


def random_case(chance):
    """Attention has the most schedules, and so is drawn most."""
    names = sorted({case.operator.name for case in CASES})
    (name,) = chance.choices(names, [5 if "attention" in it else 1 for it in names])
    case = chance.choice([it for it in CASES if it.operator.name == name])
    axes = case.operator.axes.split(" x ")

    def size(axis, old):
        """Some numbers of a shape, such as the lengths of groups, depend on each other."""
        if axis in ("D", "Da", "Dv"):
            return chance.choice(HEAD_SIZES)
        if axis not in "MNKSRVHI" or old < 24 or len(axes) < len(case.shape):
            return old
        is_grouped = axis == "K" or "G" in axes
        return chance.choice(SIZES) - (0 if is_grouped else chance.choice([0, 0, 0, 1, 2, 8]))

    precision = chance.choice(["bypass"] * 5 + ["fp32", "fp16", "bf16"])
    if case.variant.name == "softcap" and precision == "fp32":
        precision = "fp16"  # Its tanh is approximate.
    return replace(
        case,
        shape=(*map(size, axes, case.shape), *case.shape[len(axes) :]),
        variant=in_precision(case.operator, case.variant, precision) or case.variant,
    )


def relaid(chance, value):
    """The same numbers, perhaps transposed in memory, in rows that are padded with NaN."""
    if not torch.is_tensor(value) or value.dim() < 2 or value.itemsize < 2 or chance.random() < 0.4:
        return value
    if chance.random() < 0.3:
        return relaid(chance, value.mT.contiguous()).mT
    before, after = chance.choice([(0, 8), (8, 8), (0, 1), (1, 7), (2, 2)])
    fill = torch.nan if value.is_floating_point() else 0
    return F.pad(value, (before, after), value=fill)[..., before:-after]


def random_config(chance, kernel, args, wrt):
    def advice():
        share = chance.choice([0, 0.15, 0.4])
        hints = {name: chance.choice(it) for name, it in HINTS.items() if chance.random() < share}
        return {"block_sizes": chance.choices(BLOCK_SIZES, k=chance.choice([0, 2, 3])), **hints}

    def for_each_launch(**keywords):
        lines = kernel.bind(args).to_code("ir", **keywords).splitlines()
        return [advice() for line in lines if line.startswith("kernel ")]

    if not wrt or kernel.has_custom_backward:
        return deuteron.Config(launches=for_each_launch())
    return deuteron.Config(
        launches=for_each_launch(wrt=wrt), backward_launches=for_each_launch(wrt=wrt, backward=True)
    )


@pytest.mark.cuda_only
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_an_operator_under_a_random_schedule(seed, backend, all_but_two_sms, monkeypatch):
    chance = random.Random(seed)
    case = random_case(chance)
    args = case.inputs(backend.device)
    gate, wrt = case.gate(args), []
    if chance.random() < 0.3:
        args = [relaid(chance, it) for it in args]
    if case.operator.mode == "bwd":
        incoming, *args = args
        wrt = [it for it in case.operator.backward.wanted if args[it] is not None]

    is_old, is_dynamic, is_deterministic = (chance.random() < 0.15 for _ in range(3))
    if is_old:
        monkeypatch.setenv("DEUTERON_ARCH", "sm_80")
    torch.use_deterministic_algorithms(is_deterministic)
    kernel = case.kernel._twin()
    kernel.settings.static_shapes = not is_dynamic
    reserved = chance.choice([0, all_but_two_sms, all_but_two_sms])
    kernel.settings.persistent_reserved_sms = reserved
    config = random_config(chance, kernel, args, wrt)
    print(case, config, f"{is_old=} {is_dynamic=} {is_deterministic=} {reserved=}")

    kernel = kernel._twin(config)
    result = kernel.with_pullback(args, wrt=wrt)[1](incoming) if wrt else kernel(*args)
    assert gate.objection(mapped(torch.Tensor.contiguous, result)) is None
