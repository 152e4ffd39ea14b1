"""Checks our Triton rivals with no GPU, and prints the name of each operator that passes.

With TRITON_INTERPRET=1 they run against the gate; without, they compile for an H100. Triton reads
that variable once, so this is a process of its own.
"""

import dataclasses
import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from deuteron.bench.accuracy import Gate
from deuteron.bench.catalog import Selection

H100_SHARED_BYTES = 227 * 1024


def cases_of(shapes):
    return Selection("cuda", shapes, only=["triton"]).cases()


def candidates(case):
    rival = next(i for i in case.operator.implementations if i.name == "triton")
    return list(rival.candidates("cuda").values())


def interpret(case):
    if case.variant.dtype == torch.bfloat16:  # NumPy, under the interpreter, has none.
        variant = dataclasses.replace(case.variant, dtype=torch.float16)
        case = dataclasses.replace(case, variant=variant)
    args = case.inputs("cpu")
    gate = Gate(case.operator.reference(*args), case.variant.dtype)
    for setup in candidates(case):
        objection = gate.objection(setup(args)())
        assert objection is None, f"{case}: {objection}"


def allow_run_time_loop_bounds():
    """Triton 3.6 takes `int` of a one-element array, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_further(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_further


def compile_instead_of_launching():
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    run = triton.JITFunction.run

    def only_compile(function, *args, warmup, **keywords):
        kernel = run(function, *args, warmup=True, **keywords)
        assert kernel.metadata.shared <= H100_SHARED_BYTES

    triton.JITFunction.run = only_compile


def main():
    if os.environ.get("TRITON_INTERPRET") == "1":
        allow_run_time_loop_bounds()
        cases = [case for name in ("tiny", "aligned") for case in cases_of(name)]
        for case in cases:
            interpret(case)
    else:
        compile_instead_of_launching()
        cases = list({c.operator.name: c for c in cases_of("aligned")}.values())
        for case in cases:
            candidates(case)[-1](case.inputs("cpu"))()
    print(*{case.operator.name for case in cases})


if __name__ == "__main__":
    main()
