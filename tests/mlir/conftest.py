"""Runs exported MLIR with the tools of Debian's `mlir-22-tools`."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

PASSES = [
    "--one-shot-bufferize=bufferize-function-boundaries allow-return-allocs-from-loops",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]
DIALECTS = {"arith", "bufferization", "cf", "func", "linalg", "math", "memref", "scf", "tensor"}
TYPE = re.compile(r"memref<(?:[^<>]|<[^<>]*>)*>|\b[if]\d+\b")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Main:
    """A module's `main`, which passes constants and prints the bits of tensors."""

    def __init__(self):
        self.globals, self.lines = [], []

    def value(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def argument(self, x, type_):
        if not torch.is_tensor(x):
            literal = {"i1": str(x).lower(), "i64": f"{x} : i64", "f64": f"{x:.17e} : f64"}[type_]
            return self.value(f"arith.constant {literal}")
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
        )
        content = bytes(x.as_strided([span], [1]).view(torch.uint8).tolist()).hex()
        name, flat = f"@input{len(self.globals)}", f"memref<{span}x{element_of(type_)}>"
        self.globals.append(f'memref.global "private" {name} : {flat} = dense<"0x{content}">')
        spelled = re.findall(r"(\?|\d+)(?=x)", type_)
        strides = re.search(r"strided<\[(.*)\]", type_)
        spelled += strides[1].split(", ") if strides else map(str, torch.empty(x.shape).stride())
        numbers = [
            self.value(f"arith.constant {number} : index") if text == "?" else text
            for text, number in zip(spelled, (*x.shape, *x.stride()), strict=True)
        ]
        sizes, strides = ", ".join(numbers[: x.ndim]), ", ".join(numbers[x.ndim :])
        whole = self.value(f"memref.get_global {name} : {flat}")
        layout = f"offset: [0], sizes: [{sizes}], strides: [{strides}]"
        return self.value(f"memref.reinterpret_cast {whole} to {layout} : {flat} to {type_}")

    def show(self, name, type_, like):
        element, bits = element_of(type_), f"i{8 * like.itemsize}"
        zero, one = (self.value(f"arith.constant {n} : index") for n in (0, 1))
        at = []
        for dim in range(like.ndim):
            number = self.value(f"arith.constant {dim} : index")
            size = self.value(f"memref.dim {name}, {number} : {type_}")
            at.append(f"%i{len(self.lines)}")
            self.lines.append(f"scf.for {at[-1]} = {zero} to {size} step {one} {{")
        x = self.value(f"memref.load {name}[{', '.join(at)}] : {type_}")
        x = self.value(f"arith.bitcast {x} : {element} to {bits}")
        x = x if bits == "i64" else self.value(f"arith.extsi {x} : {bits} to i64")
        self.lines.append(f"func.call @printI64({x}) : (i64) -> ()")
        self.lines += ["func.call @printNewline() : () -> ()", *"}" * like.ndim]

    def text(self):
        declared = ["func.func private @printI64(i64)", "func.func private @printNewline()"]
        return "\n".join([*self.globals, *declared, "func.func @main() {", *self.lines, "return}"])


def element_of(type_):
    return re.match(r"memref<(?:[?\d]+x)*(\w+)", type_)[1]


@functools.cache
def runner():
    assert shutil.which("mlir-runner-22"), "install mlir-22-tools"
    root = Path(shutil.which("mlir-runner-22")).resolve().parents[1]
    library = next(root.glob("lib/libmlir_c_runner_utils.so*"))
    return ["mlir-runner-22", "-e", "main", "--entry-point-result=void", f"--shared-libs={library}"]


def through(command, text):
    child = subprocess.run(command, input=text, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[:3000]
    return child.stdout


@pytest.fixture
def run_mlir():
    """Gives the tensors that a module returns and then those that it takes, after its run.

    `results` are like those that it returns. Of `args`, those that are constants are left out.
    """

    def run(module, args, results=()):
        assert set(re.findall(r"(?:= |^ *)([a-z]+)\.[a-z]", module, re.MULTILINE)) <= DIALECTS
        name, *signature = re.search(r'func\.func (@"\w+")\((.*)\) -> \((.*)\)', module).groups()
        takes, gives = (TYPE.findall(re.sub(r"%\S+", "", types)) for types in signature)
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        numbers = [x for x in tree_leaves(args) if isinstance(x, int | float)]
        main = Main()
        passed = [main.argument(*pair) for pair in zip(tensors + numbers, takes, strict=False)]
        call = (
            f"func.call {name}({', '.join(passed)}) : ({', '.join(takes)}) -> ({', '.join(gives)})"
        )
        main.lines.append(f"%results:{len(gives)} = {call}" if gives else call)
        shown = [*tree_leaves(results), *tensors]
        names = [f"%results#{i}" for i in range(len(gives))] + passed
        for triple in zip(names, gives + takes, shown, strict=False):
            main.show(*triple)
        lowered = through(["mlir-opt-22", *PASSES], f"{module.rstrip()[:-1]}{main.text()}}}")
        words = torch.tensor(list(map(int, through(runner(), lowered).split())))
        parts = words.split([x.numel() for x in shown])
        return [
            part.to(INTEGERS[x.itemsize]).view(x.dtype).view(x.shape)
            for part, x in zip(parts, shown, strict=True)
        ]

    return run
