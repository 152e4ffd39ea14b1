"""Compiles our Triton rivals for an H100 with no GPU, and prints each entry that fits it.

It replaces Triton's driver, so it is a process of its own.
"""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from deuteron.bench.catalog import Selection

H100_SHARED_BYTES = 227 * 1024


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
    compile_instead_of_launching()
    for mode in ("fwd", "bwd"):
        cases = Selection("cuda", "suite", mode, only=["triton"]).cases()
        for name, case in {case.operator.name: case for case in cases}.items():
            for rival in case.operator.implementations:
                if rival.name == "triton":
                    list(rival.candidates("cuda").values())[-1](case.inputs("meta"))()
                    print(f"{name}:{mode}")


if __name__ == "__main__":
    main()
