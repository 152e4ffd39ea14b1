"""Kernels written for Helion. test_same_values.py also loads them with the imports changed.

Each keeps clear of the places where Deuteron differs on purpose.
"""

import helion
import helion.language as hl
import torch
from helion.autotuner import PowerOfTwoFragment

CASES = {}


def case(arguments, *block_sizes, tolerance=0.0, config=None, **settings):
    """`arguments` makes the kernel's, on PyTorch's default device."""

    def register(function):
        fixed = helion.Config(block_sizes=list(block_sizes), **(config or {}))
        kernel = helion.kernel(function, config=fixed, **settings)
        CASES[function.__name__] = kernel, arguments, tolerance
        return kernel

    return register


def whole(*shape, dtype=torch.float32, bound=8):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-bound, bound + 1, shape).to(dtype)


@case(lambda: (torch.randn(37, 50), torch.randn(37)), 16, 32, tolerance=1e-5)
def pointwise_by_axis(x, w):
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        v = x[i, j] + w[i]
        out[i, j] = torch.where(
            v > 0, torch.sigmoid(v) * torch.rsqrt(v + 1), torch.exp(v).clamp(0.2)
        )
    return out


@case(lambda: (whole(75, dtype=torch.int32, bound=50), whole(75, dtype=torch.int32) * 2 + 1), 32)
def integer_arithmetic(a, b):
    out = torch.empty([4, a.size(0)], dtype=torch.int64, device=a.device)
    for t in hl.tile(a.size(0)):
        out[0, t] = a[t] // b[t]
        out[1, t] = a[t] % b[t]
        out[2, t] = (a[t] >> 2) ^ (b[t] << 3)
        out[3, t] = (a[t] * 0.75).to(torch.int8)
    return out


@case(lambda: (torch.zeros(7, 90, dtype=torch.int32),), 16)
def tile_attributes(out):
    for t in hl.tile(out.size(1)):
        zero = t.index * 0
        out[0, t] = t.index
        out[1, t] = zero + t.begin
        out[2, t] = zero + t.end
        out[3, t] = zero + t.id
        out[4, t] = zero + t.count
        out[5, t] = zero + t.block_size
    return out


@case(lambda: (torch.zeros(90, dtype=torch.int32),), 16)
def tiles_from_an_offset(out):
    # Helion 1.4.0 takes such a loop's length for its end, in `t.end` and `t.count`.
    for t in hl.tile(19, out.size(0)):
        out[t] = t.index + 100 * t.id + 1000 * t.begin
    return out


@case(lambda: (whole(21, 45),), 8, 16)
def masked_reductions(x):
    out = torch.empty([3, x.size(0)], device=x.device)
    for i in hl.tile(x.size(0)):
        total = hl.zeros([i])
        top = hl.full([i], float("-inf"))
        bottom = hl.full([i], float("inf"))
        for j in hl.tile(x.size(1)):
            v = x[i, j]
            total = total + (v + 1).sum(1)
            top = torch.maximum(top, (v - 20).amax(1))
            bottom = torch.minimum(bottom, (v + 20).amin(1))
        out[0, i] = total
        out[1, i] = top
        out[2, i] = bottom
    return out


@case(lambda: (whole(21, 45),), 8, 16, tolerance=1e-6)
def mean_over_a_partial_tile(x):
    by_tile = torch.empty([x.size(0)], device=x.device)
    by_slice = torch.empty([x.size(0)], device=x.device)
    for i in hl.tile(x.size(0)):
        means = hl.zeros([i])
        for j in hl.tile(x.size(1)):
            means = means + x[i, j].mean(1)
        by_tile[i] = means
        by_slice[i] = x[i, :].mean(1)
    return by_tile, by_slice


@case(lambda: (whole(70), torch.full((70,), 9.0)), 32)
def extra_masks(x, out):
    for t in hl.tile(x.size(0)):
        before = hl.load(x, [t.index - 1], extra_mask=t.index > 0)
        hl.store(out, [t], before + x[t], extra_mask=t.index % 3 != 1)
    return out


@case(lambda: (whole(9, 11), torch.randint(9, (20,)), torch.randint(11, (13,))), 8, 8)
def outer_product_indexing(x, rows, columns):
    out = torch.empty([rows.size(0), columns.size(0)], device=x.device)
    for i, j in hl.tile(out.size()):
        out[i, j] = x[rows[i], columns[j]]
    return out


@case(lambda: (whole(21, 50), torch.randint(50, (21, 4))), 8)
def positions_and_gather(x, picks):
    places = torch.empty([2, x.size(0)], dtype=torch.int64, device=x.device)
    picked = torch.empty(picks.size(), device=x.device)
    for i in hl.tile(x.size(0)):
        places[0, i] = torch.argmax(x[i, :] - 20, dim=1)
        places[1, i] = torch.argmin(x[i, :] + 20, dim=1)
        picked[i, :] = torch.gather(x[i, :], 1, picks[i, :])
    return places, picked


@case(lambda: (whole(50, 70).bfloat16(), whole(70, 45).bfloat16(), whole(45)), 32, 32, 32)
def matmul_with_an_epilogue(a, b, bias):
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j], dtype=torch.float32)
        for k in hl.tile(a.size(1)):
            acc = torch.addmm(acc, a[i, k], b[k, j])
        out[i, j] = torch.relu(acc + bias[j])
    return out


@case(lambda: tuple(torch.randn(2, 75, 64).half() for _ in "qkv"), 1, 64, 32, tolerance=2e-3)
def attention(q, k, v):
    width = hl.specialize(q.size(2))
    out = torch.empty_like(q)
    for b, m in hl.tile([q.size(0), q.size(1)]):
        top = hl.full([b, m], float("-inf"))
        total = hl.zeros([b, m])
        acc = hl.zeros([b, m, width])
        for n in hl.tile(k.size(1)):
            scores = hl.dot(q[b, m, :], k[b, n, :].transpose(1, 2)) * 0.125
            new_top = torch.maximum(top, scores.amax(-1))
            weights = torch.exp(scores - new_top[:, :, None])
            fade = torch.exp(top - new_top)
            total = total * fade + weights.sum(-1)
            acc = torch.baddbmm(acc * fade[:, :, None], weights.to(v.dtype), v[b, n, :])
            top = new_top
        out[b, m, :] = acc / total[:, :, None]
    return out


@case(lambda: (whole(120), torch.tensor([0, 3, 3, 40, 41, 77, 77, 100, 120])), 4, 16)
def jagged_sums(values, offsets):
    rows = offsets.size(0) - 1
    out = torch.empty([rows], device=values.device)
    for i in hl.tile(rows):
        starts = offsets[i]
        total = hl.zeros([i])
        lengths = offsets[i.index + 1] - starts
        for j in hl.jagged_tile(lengths):
            total = total + (values[starts[:, None] + j.index[None, :]] + 1).sum(1)
        out[i] = total
    return out


@case(lambda: (torch.randint(7, (203,)), whole(203, dtype=torch.int32, bound=500)), 32)
def colliding_atomics(keys, values):
    sums = torch.zeros([8], device=keys.device)
    tops = torch.full([8], -999, dtype=torch.int32, device=keys.device)
    bottoms = torch.full([8], 999, dtype=torch.int32, device=keys.device)
    parities = torch.zeros([8], dtype=torch.int32, device=keys.device)
    for t in hl.tile(keys.size(0)):
        hl.atomic_add(sums, [keys[t]], values[t] + 1.0)
        hl.atomic_max(tops, [keys[t]], values[t] - 501)
        hl.atomic_min(bottoms, [keys[t]], values[t] + 501)
        hl.atomic_xor(parities, [keys[t]], values[t] + 1)
    return sums, tops, bottoms, parities


@case(lambda: tuple(whole(64, dtype=torch.int32, bound=1) for _ in range(3)), 32)
def atomics_give_old_values(a, b, c):
    old = torch.empty([2, a.size(0)], dtype=a.dtype, device=a.device)
    for t in hl.tile(a.size(0)):
        old[0, t] = hl.atomic_cas(a, [t], c[t], c[t] + 10)
        old[1, t] = hl.atomic_xchg(b, [t], c[t])
    return old, a, b


@case(lambda: (whole(13, 64),), 4, 16)
def scans_cover_one_tile(x):
    forward = torch.empty_like(x)
    backward = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        forward[i, j] = torch.cumsum(x[i, j], dim=1)
        backward[i, j] = hl.cumsum(x[i, j], dim=1, reverse=True)
    return forward, backward


def compose(left_scale, left_shift, right_scale, right_shift):
    return left_scale * right_scale, left_shift * right_scale + right_shift


@case(lambda: (whole(13, 32, bound=1), whole(13, 32)), 4)
def linear_recurrence(scales, shifts):
    out = torch.empty_like(shifts)
    for i in hl.tile(shifts.size(0)):
        _, states = hl.associative_scan(compose, (scales[i, :], shifts[i, :]), dim=1)
        out[i, :] = states
    return out


def either_bit(a, b):
    return a | b


@case(lambda: (1 << torch.randint(30, (13, 16), dtype=torch.int32),), 4)
def custom_reduction(x):
    out = torch.empty([x.size(0)], dtype=x.dtype, device=x.device)
    for i in hl.tile(x.size(0)):
        out[i] = hl.reduce(either_bit, x[i, :], dim=1)
    return out


@case(lambda: (torch.randperm(13 * 32).view(13, 32).float(),), 4)
def sort_and_top_k(x):
    ordered = torch.empty_like(x)
    order = torch.empty(x.size(), dtype=torch.int64, device=x.device)
    best = torch.empty([x.size(0), 4], device=x.device)
    for i in hl.tile(x.size(0)):
        values, places = torch.sort(x[i, :], dim=-1, descending=True)
        ordered[i, :] = values
        order[i, :] = places
        top, _ = torch.topk(x[i, :], 4, dim=-1)
        best[i, :] = top
    return ordered, order, best


@case(lambda: (torch.empty(21, 45), 1234), 8, 16)
def random_numbers(out, seed):
    dice = torch.empty(out.size(), dtype=torch.int32, device=out.device)
    for i, j in hl.tile(out.size()):
        out[i, j] = hl.rand([i, j], seed=seed)
        dice[i, j] = hl.randint([i, j], low=-3, high=1000, seed=seed)
    return out, dice


@case(lambda: (torch.empty(4, 70), 2**40 + 5), 32)
def four_random_words(out, seed):
    for t in hl.tile(out.size(1)):
        a, b, c, d = hl.rand4x(seed, t.index.to(torch.int64) * 3_000_000_019)
        out[0, t] = a
        out[1, t] = b
        out[2, t] = c
        out[3, t] = d
    return out


@case(lambda: (torch.randn(500) * 30,), 64)
def rounding_to_fp8(x):
    narrow = torch.empty(x.size(), dtype=torch.float8_e4m3fn, device=x.device)
    wide = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        narrow[t] = x[t].to(torch.float8_e4m3fn)
        wide[t] = x[t].to(torch.float8_e5m2).to(torch.float32)
    return narrow, wide


@case(lambda: tuple(whole(64, 96, dtype=torch.float8_e4m3fn, bound=2) for _ in "ab"), 64, 64, 32)
def fp8_matmul(a, b):
    out = torch.empty([a.size(0), b.size(0)], device=a.device)
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j])
        for k in hl.tile(a.size(1)):
            acc = hl.dot(a[i, k], b[j, k].T, acc=acc)
        out[i, j] = acc
    return out


@case(lambda: (torch.arange(256, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),), 64)
def fp4_pairs(packed):
    out = torch.empty([2, packed.size(0)], device=packed.device)
    for t in hl.tile(packed.size(0)):
        low, high = hl.float4_e2m1fn_x2_to_float32(packed[t])
        out[0, t] = low
        out[1, t] = high
    return out


def scaled_operands():
    a, b = (whole(64, 64, dtype=torch.float8_e4m3fn, bound=2) for _ in "ab")
    a_scale, b_scale = (torch.randint(126, 129, (64, 2), dtype=torch.uint8) for _ in "ab")
    return a, a_scale, b, b_scale


@case(scaled_operands, 64, 64)
def block_scaled_matmul(a, a_scale, b, b_scale):
    out = torch.empty([a.size(0), b.size(1)], device=a.device)
    for i, j in hl.tile(out.size()):
        out[i, j] = hl.dot_scaled(a[i, :], a_scale[i, :], "e4m3", b[:, j], b_scale[j, :], "e4m3")
    return out


@case(lambda: (whole(70, dtype=torch.int32, bound=10**9), whole(70, dtype=torch.int32)), 32)
def inline_assembly(a, b):
    out = torch.empty_like(a)
    for t in hl.tile(a.size(0)):
        out[t] = hl.inline_asm_elementwise(
            "{ .reg .b32 t; popc.b32 t, $1; add.s32 $0, t, $2; }",
            "=r,r,r",
            [a[t], b[t]],
            dtype=torch.int32,
            is_pure=True,
            pack=1,
        )
    return out


@case(lambda: (torch.randint(1, 60, (12,), dtype=torch.int32),))
def collatz_steps(x):
    out = torch.empty_like(x)
    for i in hl.grid(x.size(0)):
        n = x[i]
        steps = torch.zeros_like(n)
        while n != 1:
            n = torch.where(n % 2 == 0, n // 2, 3 * n + 1)
            steps = steps + 1
        out[i] = steps
    return out


@case(lambda: (whole(200),), 32, 16, config={"pid_type": "persistent_blocked"})
def two_loops_and_a_barrier(x):
    n = x.size(0)
    doubled = torch.empty_like(x)
    out = torch.empty_like(x)
    for t in hl.tile(n):
        doubled[t] = x[t] * 2
    hl.barrier()
    for u in hl.tile(n):
        out[u] = doubled[n - 1 - u.index] + x[u]
    return out


@case(lambda: (whole(37, 2),), 16)
def split_and_join(pairs):
    out = torch.empty_like(pairs)
    for t in hl.tile(pairs.size(0)):
        real, imaginary = hl.split(pairs[t, :])
        out[t, :] = hl.join(real * real - imaginary * imaginary, 2 * real * imaginary)
    return out


def with_bias():
    bias = whole(45)
    return lambda value, tile: value * 2 + bias[tile[1]]


@case(lambda: (whole(21, 45), with_bias()), 8, 16)
def closure_as_an_argument(x, epilogue):
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        out[i, j] = epilogue(x[i, j], (i, j))
    return out


@case(lambda: ([whole(45) for _ in range(3)], {"gain": 3.0}), 16)
def containers_unroll(parts, options):
    out = torch.empty_like(parts[0])
    for t in hl.tile(out.size(0)):
        total = hl.zeros([t])
        for weight, part in enumerate(parts):
            total = total + part[t] * weight
        out[t] = total * options["gain"]
    return out


@case(lambda: (whole(100),), 16, config={"gain": 4})
def registered_tunables(x):
    block = hl.register_block_size(x.size(0))
    gain = hl.register_tunable("gain", PowerOfTwoFragment(1, 8, 2))
    sums = torch.empty([(x.size(0) + block - 1) // block], device=x.device)
    for t in hl.tile(x.size(0), block_size=block):
        sums[t.id] = x[t].sum() * gain
    return sums


@case(lambda: (torch.randn(75, 37).T[:, ::2],), 8, tolerance=1e-5, static_shapes=False)
def softmax_of_any_shape(x):
    out = torch.empty(x.size(), device=x.device)
    for i in hl.tile(x.size(0)):
        out[i, :] = torch.softmax(x[i, :], dim=1)
    return out
