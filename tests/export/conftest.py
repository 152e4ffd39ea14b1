"""Calls an exported library from Python, through a shim that knows only its header."""

import ctypes
import re
import subprocess

import pytest
import torch

import deuteron

SHIM = r"""
#include <exception>
#include "@NAME@.h"
using deuteron::Tensor;
struct Plain { void* data; int32_t type, id, rank; uint8_t code, bits; uint16_t lanes;
               int64_t *shape, *strides; uint64_t offset; };
using Give = void(const Plain*, const char*);

static Tensor tensor_of(const Plain& it) {
  return {(char*)it.data + it.offset, it.type, it.id, it.code, it.bits, it.lanes,
          {it.shape, it.shape + it.rank}, {it.strides, it.strides + it.rank}};
}

static void give_all(Give* give, std::vector<Tensor> all) {
  for (Tensor& it : all) {
    const Plain plain{it.data, it.device_type, it.device_id, (int32_t)it.sizes.size(), it.type_code,
                      it.bits, it.lanes, it.sizes.data(), it.strides.data()};
    give(&plain, nullptr);
  }
}

extern "C" void call(Plain** tensors, double* numbers, int gradient_count, Plain** gradients,
                     void* allocate(size_t), Give* give) try {
  const deuteron::CallOptions options{nullptr, [&](size_t bytes) {
    return std::shared_ptr<void>(allocate(bytes), [](void*) {});
  }};
#if @BACKWARD@
  if (gradient_count > 0) {
    const auto made = deuteron::exported::@NAME@_with_pullback(@ARGUMENTS@ options);
    std::vector<Tensor> given;
    for (int i = 0; i < gradient_count; ++i) given.push_back(tensor_of(*gradients[i]));
    return give_all(give, made.pullback(given, options));
  }
#endif
  give_all(give, deuteron::exported::@NAME@(@ARGUMENTS@ options));
} catch (const std::exception& error) {
  give(nullptr, error.what());
}
"""
DTYPES = {(0, 8): torch.int8, (0, 32): torch.int32, (0, 64): torch.int64, (1, 8): torch.uint8}
DTYPES |= {
    (2, 16): torch.half,
    (2, 32): torch.float,
    (2, 64): torch.double,
    (4, 16): torch.bfloat16,
}
DTYPES |= {(6, 8): torch.bool, (10, 8): torch.float8_e4m3fn}


class Plain(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("type", "id", "rank")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
    )


def flat(values):
    for value in values:
        yield from flat(value) if isinstance(value, tuple | list) else [value]


class Refused(Exception):
    pass


class Library:
    Refused = Refused

    def __init__(self, header, folder, device):
        self.header, self.device = header, device
        name, parameters = re.search(r"^std::vector<Tensor> (\w+)\((.*)\)", header, re.M).groups()
        kinds = [parameter.split()[0] for parameter in parameters.split(", ")[:-1]]
        arguments = "".join(
            f"tensor_of(*tensors[{i}]), " if kind == "const" else f"numbers[{i}], "
            for i, kind in enumerate(kinds)
        )
        source = SHIM.replace("@NAME@", name).replace("@ARGUMENTS@", arguments)
        (folder / "shim.cpp").write_text(source.replace("@BACKWARD@", str(int("_with_" in header))))
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "shim.cpp", "-o", "shim.so", "-L."]
        subprocess.run([*command, f"-l{name}", "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True)
        self.shim = ctypes.CDLL(folder / "shim.so")

    def __call__(self, *args, gradients=()):
        """The results, or with `gradients` those of the arguments."""
        values = [it for it in flat(args) if isinstance(it, torch.Tensor | int | float)]
        memory = [it.untyped_storage() for it in values if isinstance(it, torch.Tensor)]
        capsules, results, errors = [], [], []
        pointer = ctypes.pythonapi["PyCapsule_GetPointer"]
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

        def pointers(tensors):
            def of(tensor):
                capsules.append(torch.utils.dlpack.to_dlpack(tensor.detach()))
                return pointer(capsules[-1], b"dltensor")

            found = [of(it) if isinstance(it, torch.Tensor) else None for it in tensors]
            return (ctypes.c_void_p * len(found))(*found)

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
        def allocate(size):
            poison = torch.full((size + 16,), 255, dtype=torch.uint8, device=self.device)
            memory.append(poison.untyped_storage())
            return poison.data_ptr()

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(Plain), ctypes.c_char_p)
        def give(plain, error):
            if error or not plain[0].data:
                return errors.append(error.decode()) if error else results.append(None)
            it = plain[0]
            storage = next(s for s in memory if 0 <= it.data - s.data_ptr() < s.nbytes())
            tensor = torch.empty(0, dtype=DTYPES[it.code, it.bits], device=self.device)
            offset = (it.data - storage.data_ptr()) * 8 // it.bits
            results.append(tensor.set_(storage, offset, it.shape[: it.rank], it.strides[: it.rank]))

        numbers = [0 if isinstance(it, torch.Tensor) else it for it in values]
        numbers = (ctypes.c_double * len(values))(*numbers)
        self.shim.call(
            pointers(values), numbers, len(gradients), pointers(gradients), allocate, give
        )
        if errors:
            raise Refused(errors[0])
        return results


@pytest.fixture
def exported(backend, tmp_path):
    def export(kernel, *examples, **options):
        # The loader would take two libraries of one name for the same.
        name = "k" + re.sub(r"\W", "_", tmp_path.name)[-8:] + str(abs(hash(tmp_path)))
        folder = tmp_path / "it's $HOME"
        header, _ = deuteron.export(
            kernel, examples, folder, name=name, target=backend.device, **options
        )
        with open(header) as file:
            return Library(file.read(), folder, backend.device)

    return export
