"""Inline assembly, and printing from device code."""

import pytest
import torch

import deuteron
import deuteron.language as dl

WIDEN = """{
    .reg .b8 b<4>;
    mov.b32 {b0, b1, b2, b3}, $4;
    cvt.rn.f32.u8 $0, b0; cvt.rn.f32.u8 $1, b1; cvt.rn.f32.u8 $2, b2; cvt.rn.f32.u8 $3, b3;
}"""


@deuteron.kernel
def assembled(x, small):
    out = x.new_empty([6, x.size(0)])
    for t in dl.tile(x.size(0)):
        asm = dl.inline_asm_elementwise
        out[0, t] = asm("mul.f32 $0, $1, $2;", "=f,f,f", [x[t], x[0]], torch.float32, True, 1)
        out[1, t], out[2, t] = asm(
            "add.s32 $0, $2, 1; sub.s32 $1, $2, 1;",
            "=&r,=r,r",
            [small[t].int()],
            dtype=(torch.int32, torch.int32),
            is_pure=True,
            pack=1,
        )
        out[3, t] = asm(WIDEN, "=r,=r,=r,=r,r", [small[t]], torch.float32, True, 4)
        out[4, t] = asm("add.f16x2 $0, $1, $1;", "=r,r", [x[t].half()], torch.half, True, 2)
        out[5, t] = asm("mov.u32 $0, 42;", "=r", [], torch.int32, False, 1)
    return out


def inputs(device):
    return torch.linspace(2, 9, 301, device=device), torch.arange(301, device=device).byte()


def test_assembly_runs_on_a_gpu_alone(backend):
    x, small = inputs(backend.device)
    if backend.name != "cuda":
        with pytest.raises(deuteron.Error, match="GPU") as caught:
            assembled(x, small)
        assert "asm(" in caught.value.source
        return
    wide = small.float()
    want = [x * x[0], wide + 1, wide - 1, wide, x.half().float() * 2, torch.full_like(x, 42)]
    assert torch.equal(assembled(x, small), torch.stack(want))


def test_assembly_compiles_to_ptx():
    ptx = assembled.bind(inputs("cpu")).to_code("ptx", target="sm_90a")
    assert "cvt.rn.f32.u8" in ptx and "add.f16x2" in ptx


def test_printing_skips_masked_lanes(backend, capfd):
    @deuteron.kernel
    def show(x, n):
        for t in dl.tile(x.size(0), block_size=4):
            print("lane", t.index, x[t], x[t] > 1, n)
            dl.device_print(f"{x.dtype} sum:", x[t].sum())
            print("100%", x.shape)

    show(torch.tensor([0.5, 2, -3], dtype=torch.bfloat16, device=backend.device), 7)
    if backend.name == "cuda":
        torch.cuda.synchronize()
    assert sorted(capfd.readouterr().out.splitlines()) == [
        "100% torch.Size([3])",
        "lane 0 0.5 False 7",
        "lane 1 2 True 7",
        "lane 2 -3 False 7",
        "torch.bfloat16 sum: -0.5",
    ]
