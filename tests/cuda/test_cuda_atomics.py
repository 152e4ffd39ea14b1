"""Atomics where threads hold copies, beside dots, and between blocks that wait for each other."""

import re

import pytest
import torch
from torch.testing import assert_close

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.cuda_only


def split_product(a, b, out):
    for i, j, part in dl.tile([*out.shape, a.size(1)], block_size=[None, None, 128]):
        acc = dl.zeros([i, j], dtype=torch.float32)
        for k in dl.tile(part.begin, part.end):
            acc = dl.dot(a[i, k], b[k, j], acc=acc)
        dl.atomic_add(out, [i, j], acc)


@pytest.mark.parametrize(
    ("dtype", "stride", "call"),
    [
        (torch.float32, 72, "tma_add"),
        (torch.float32, 74, "atomic_add_floats<2>"),
        (torch.bfloat16, 72, "atomic_add_halves"),
    ],
)
def test_split_product_adds_vectors(dtype, stride, call, scheduled, randn):
    a, b = randn(100, 328).sign().bfloat16(), randn(328, 72).sign().bfloat16()
    out = a.new_zeros([100, stride], dtype=dtype)[:, :72]
    scheduled(split_product, a, b, out, has=["tma_load", call], tensor_cores=1, transposed=0)
    assert_close(out.float(), a.float() @ b.float(), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [32, 256])
def test_copies_count_once_and_agree(threads, scheduled, randn):
    def take_tickets(x, counters, next_row):
        out = torch.zeros_like(x)
        for r in dl.tile(x.size(0), block_size=2):
            tickets = dl.atomic_add(counters, [r], x[r, :].amax(1))
            out[r, :] = x[r, :] + tickets[:, None]
            dl.atomic_add(next_row, [0], 1)
        return out

    x = randn(7, 200).mul(9).int()
    counters, next_row = x[:, 0].clone(), x.new_zeros(1)
    got = scheduled(take_tickets, x, counters, next_row, threads=threads, tiled_slices=0)
    assert_close((got, counters), (x + x[:, :1], x[:, 0] + x.amax(1)))
    assert next_row.item() == 4


def test_lock_guards_plain_accesses(scheduled, randn):
    def locked_sum(x, total, lock):
        for r in dl.grid(x.size(0)):
            while dl.atomic_cas(lock, [0], 0, 1, sem="acquire") != 0:
                pass
            total[:] = total[:] + x[r, :]
            dl.atomic_xchg(lock, [0], 0, sem="release")

    x = randn(300, 260).mul(9).int()
    total = torch.zeros_like(x[0])
    scheduled(locked_sum, x, total, x.new_zeros(1), has=["fence_acquire"], threads=128)
    assert_close(total, x.sum(0, dtype=torch.int32))


def test_blocks_wait_for_earlier_ones(scheduled, randn):
    def chained_sums(x, turn):
        out = torch.zeros([x.size(0) + 1, x.size(1)], dtype=x.dtype, device=x.device)
        for r in dl.grid(x.size(0)):
            while dl.atomic_add(turn, [0], 0, sem="acquire") != r:
                pass
            out[r + 1, :] = out[r, :] + x[r, :]
            dl.atomic_add(turn, [0], 1, sem="release")
        return out[1:]

    x = randn(40, 100).mul(9).long()
    assert_close(scheduled(chained_sums, x, x.new_zeros(1), threads=64), x.cumsum(0))


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_with_dots_start_in_order_if_they_wait(causal, scheduled, randn):
    def in_turn(a, b, turn, causal: dl.constexpr):
        out = a.new_empty([a.size(0), b.size(1)])
        for i, j in dl.tile(out.shape, block_size=[64, 64]):
            acc = dl.zeros([i, j])
            for k in dl.tile(j.end if causal else a.size(1), block_size=64):
                acc = dl.dot(a[i, k], b[k, j], acc=acc)
            while dl.atomic_add(turn, [0], 0, sem="acquire") != i.id * j.count + j.id:
                pass
            out[i, j] = acc
            dl.atomic_add(turn, [0], 1, sem="release")
        return out

    a, b = randn(192, 192).sign().half(), randn(192, 192).sign().half().triu()
    turn = a.new_zeros(1, dtype=torch.int32)
    assert torch.equal(scheduled(in_turn, a, b, turn, causal, persistent=1, l2_group=2), a @ b)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize(
    ("sem", "steps"),
    [
        ("relaxed", ["atomic"]),
        ("acquire", ["sync", "atomic", "acquire", "sync"]),
        ("release", ["sync", "release", "atomic", "sync"]),
        ("acq_rel", ["sync", "release", "atomic", "acquire", "sync"]),
    ],
)
def test_one_thread_fences_for_its_block(sem, steps, backend):
    @deuteron.kernel(config=deuteron.Config(threads=128))
    def publish(out, count, sem: dl.constexpr):
        for r in dl.grid(out.size(0)):
            out[r, :] = 1.0
            dl.atomic_add(count, [0], 1, sem=sem)

    bound = publish.bind((torch.zeros(4, 512), torch.zeros(1, dtype=torch.int32), sem))
    code = bound.to_code("cuda", "sm_90a").split("__global__")[1]
    by_one = r"if \(thread == 0\) \{\s+(?:fence_)?(atomic|acquire|release)"
    assert ["".join(it) for it in re.findall(rf"named_(sync)|{by_one}", code)] == steps
    for arch in ("sm_80", "sm_90a"):
        fences = re.findall(r"fence\.(\w+)\.gpu", bound.to_code("ptx", arch))
        wanted = [step for step in steps if step in ("acquire", "release")]
        assert fences == ["acq_rel"] * len(wanted) or (arch == "sm_90a" and fences == wanted)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_update_assembles(arch, backend):
    @deuteron.kernel
    def update(targets, out):
        for t in dl.tile(out.size(0)):
            for x in targets:
                old = dl.atomic_add(x, [t], 1) + dl.atomic_cas(x, [t], 1, 2, sem="acq_rel")
                for change in (dl.atomic_max, dl.atomic_min, dl.atomic_xchg):
                    old += change(x, [t], 3)
                if not x.is_floating_point():
                    old += (
                        dl.atomic_and(x, [t], 5)
                        + dl.atomic_or(x, [t], 6)
                        + dl.atomic_xor(x, [t], 7)
                    )
                out[t] += old.float()
                print("old", old)

    names = ["int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    targets = [torch.zeros(9, dtype=getattr(torch, name)) for name in names]
    ptx = update.bind((targets, torch.zeros(9))).to_code("ptx", target=arch)
    assert "atom.global.add.noftz.f16" in ptx
    assert ("noftz.bf16" in ptx) == (arch == "sm_90a")
