"""Whole kernels in the styles that Helion's users write, at sizes that leave partial tiles."""

import math

import pytest
import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl

pytestmark = pytest.mark.filterwarnings("ignore::deuteron.KernelWarning")

kernel = deuteron.kernel(dot_precision="ieee")


def randn(backend, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(backend.device, dtype)


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_two_pass_softmax(backend):
    @kernel
    def softmax(x):
        m, n = x.size()
        out = torch.empty_like(x)
        block_m = dl.register_block_size(m)
        block_n = dl.register_block_size(n)
        for i in dl.tile(m, block_size=block_m):
            top = dl.full([i], float("-inf"))
            total = dl.zeros([i])
            for j in dl.tile(n, block_size=block_n):
                v = x[i, j]
                new_top = torch.maximum(top, torch.amax(v, dim=1))
                total = total * torch.exp(top - new_top) + torch.exp(v - new_top[:, None]).sum(1)
                top = new_top
            for j in dl.tile(n, block_size=block_n):
                out[i, j] = torch.exp(x[i, j] - top[:, None]) / total[:, None]
        return out

    x = randn(backend, 19, 301)
    x[3], x[4, 200], x[5, 100], x[6, 150:] = -math.inf, math.nan, math.inf, -math.inf
    assert_close(softmax(x), x.softmax(1))


def test_welford(backend):
    @kernel
    def normalize(x, eps: float):
        m, n = x.size()
        out = torch.empty([m, n], dtype=x.dtype, device=x.device)
        for i in dl.tile(m):
            count = torch.zeros_like(x[i, 0], dtype=torch.float32)
            mean = torch.zeros_like(count)
            squares = torch.zeros_like(count)
            for j in dl.tile(n):
                chunk = x[i, j]
                lanes = (j.index < n).sum()
                chunk_mean = chunk.sum(-1) / lanes
                centred = chunk - chunk_mean[:, None]
                delta = chunk_mean - mean
                new_count = count + lanes
                mean = mean + delta * (lanes / new_count)
                squares += (centred * centred).sum(-1) + delta * delta * (count * lanes / new_count)
                count = new_count
            scale = torch.rsqrt(squares / count + eps)
            for j in dl.tile(n):
                out[i, j] = (x[i, j] - mean[:, None]) * scale[:, None]
        return out

    x = randn(backend, 11, 777) + 3
    assert_close(normalize(x, 1e-5), F.layer_norm(x, [777]))


def test_lane_sums_outlive_their_loop(backend):
    @kernel
    def row_sums(x):
        m, n = x.size()
        out = x.new_empty([m])
        block_n = dl.register_block_size(n)
        for i in dl.tile(m):
            lanes = dl.zeros([i, block_n], dtype=x.dtype)
            for j in dl.tile(n, block_size=block_n):
                lanes += x[i, j]
            out[i] = lanes.sum(-1)
        return out

    x = randn(backend, 5, 1003)
    assert_close(row_sums(x), x.sum(1))


def test_backward_with_partial_sums(backend):
    @kernel
    def rms_norm_backward(grad, x, weight, scale):
        m = x.size(0)
        n = dl.specialize(x.size(1))
        rows = dl.register_block_size(m)
        grad_x = torch.empty_like(x)
        partial = x.new_empty([(m + rows - 1) // rows, *weight.shape], dtype=torch.float32)
        for group in dl.tile(m, block_size=rows):
            grad_w = weight.new_zeros(n, dtype=torch.float32)
            for i in dl.tile(group.begin, group.end):
                v, g, s = x[i, :].float(), grad[i, :].float(), scale[i, :].float()
                grad_w += (v * g * s).sum(0)
                w = weight[None, :].float()
                grad_x[i, :] = w * g * s - v * s**3 * (w * g * v).mean(-1)[:, None]
            partial[group.id, :] = grad_w
        return grad_x, partial.sum(0).to(weight.dtype)

    x, weight = randn(backend, 75, 50).requires_grad_(), randn(backend, 50).requires_grad_()
    grad = randn(backend, 75, 50).flip(0)
    scale = (x * x).mean(-1, keepdim=True).rsqrt()
    want = torch.autograd.grad(x * scale * weight, [x, weight], grad)
    with torch.no_grad():
        assert_close(rms_norm_backward(grad, x, weight, scale), want)


def test_split_k_by_hand(backend):
    @kernel
    def matmul(a, b, splits: dl.constexpr):
        (m, k), n = a.size(), b.size(1)
        depth = dl.next_power_of_2(dl.cdiv(k, splits))
        partial = torch.zeros([splits, m, n], device=a.device)
        out = a.new_empty([m, n])
        for i, j, part in dl.tile([m, n, k], block_size=[None, None, depth]):
            acc = dl.zeros([i, j])
            for p in dl.tile(part.begin, part.end):
                acc = torch.addmm(acc, a[i, p], b[p, j])
            partial[part.id, i, j] = acc
        for i, j in dl.tile([m, n]):
            out[i, j] = partial[:, i, j].sum(0)
        return out

    a, b = randn(backend, 21, 300, dtype=torch.half), randn(backend, 300, 40, dtype=torch.half)
    assert_close(matmul(a, b, 4), (a.float() @ b.float()).half(), 2e-3)


def test_batched_matmul(backend):
    @kernel
    def bmm(a, b):
        (batch, m, k), n = a.size(), b.size(2)
        dtype = torch.promote_types(a.dtype, b.dtype)
        out = torch.empty([batch, m, n], dtype=dtype, device=a.device)
        for t, i, j in dl.tile([batch, m, n]):
            acc = dl.zeros([t, i, j], dtype=torch.float32)
            for p in dl.tile(k):
                acc = torch.baddbmm(acc, a[t, i, p], b[t, p, j])
            out[t, i, j] = acc
        return out

    a, b = randn(backend, 3, 33, 70), randn(backend, 3, 18, 70).mT
    assert_close(bmm(a, b), a @ b)


def test_attention_through_views(backend):
    @kernel
    def attention(q_in, k_in, v_in):
        m, n = q_in.size(-2), k_in.size(-2)
        width = dl.specialize(q_in.size(-1))
        q_all = q_in.reshape([-1, m, width])
        k_all = k_in.reshape([-1, n, width]).transpose(1, 2)
        v_all = v_in.reshape([-1, n, width])
        out = torch.empty_like(q_all)
        scale = math.log2(math.e) / math.sqrt(width)
        for t, i in dl.tile([q_all.size(0), m]):
            top = dl.full([t, i], float("-inf"), dtype=torch.float32)
            total = torch.full_like(top, 1.0)
            acc = dl.zeros([t, i, width], dtype=torch.float32)
            q = q_all[t, i, :]
            for j in dl.tile(n):
                scores = torch.bmm(q, k_all[t, :, j])
                new_top = torch.maximum(top, torch.amax(scores, -1) * scale)
                p = torch.exp2(scores * scale - new_top[:, :, None])
                alpha = torch.exp2(top - new_top)
                total = total * alpha + torch.sum(p, -1)
                acc = torch.baddbmm(acc * alpha[:, :, None], p.to(q.dtype), v_all[t, j, :])
                top = new_top
            out[t, i, :] = (acc / total[:, :, None]).to(out.dtype)
        return out.view(q_in.size())

    q = randn(backend, 2, 37, 2, 32, dtype=torch.half).transpose(1, 2)
    k, v = randn(backend, 2, 2, 2, 150, 32, dtype=torch.half)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
    assert_close(attention(q, k, v), want.half(), 5e-3)


def test_rope_in_place(backend):
    @kernel
    def rotate(x, cos, sin):
        batch, length, _, width = x.size()
        half = width // 2
        for b, t in dl.tile([batch, length]):
            low, high = x[b, t, :, :half], x[b, t, :, half:]
            c, s = cos[t, :][None, :, None, :], sin[t, :][None, :, None, :]
            x[b, t, :, :half] = low * c - high * s
            x[b, t, :, half:] = high * c + low * s

    x, angle = randn(backend, 2, 9, 3, 12), randn(backend, 9, 6)
    (low, high), cos, sin = x.chunk(2, -1), angle.cos()[:, None], angle.sin()[:, None]
    want = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    rotate(x, angle.cos(), angle.sin())
    assert_close(x, want)


def test_embedding(backend):
    @kernel
    def embed(ids, table):
        flat = ids.reshape(-1)
        out = torch.empty([flat.size(0), table.size(1)], dtype=table.dtype, device=table.device)
        for i, j in dl.tile(out.size()):
            out[i, j] = table[flat[i], j]
        return out.view(*ids.size(), table.size(1))

    table = randn(backend, 200, 150, dtype=torch.bfloat16)
    ids = (torch.arange(35, device=backend.device) * 37 % 200).view(5, 7).t()
    assert_close(embed(ids.to(torch.uint8), table), table[ids], 0)


@pytest.mark.parametrize(("left", "right"), [(20, 45), (1, 0)])
def test_concatenation(backend, left, right):
    @kernel
    def concatenate(x, y):
        out = x.new_empty([x.size(0), x.size(1) + y.size(1)])
        for i, j in dl.tile(out.size()):
            is_left = (j.index < x.size(1))[None, :]
            from_x = dl.load(x, [i, j], extra_mask=is_left)
            from_y = dl.load(y, [i, j.index - x.size(1)], extra_mask=~is_left)
            out[i, j] = torch.where(is_left, from_x, from_y)
        return out

    x, y = randn(backend, 13, left), randn(backend, 13, right)
    assert_close(concatenate(x, y), torch.cat([x, y], 1), 0)


def test_cross_entropy_on_a_flat_view(backend):
    @kernel
    def cross_entropy(logits, labels):
        n, classes = logits.shape
        losses = torch.zeros([n], dtype=logits.dtype, device=logits.device)
        flat = logits.view(-1)
        for i in dl.tile(n):
            chosen = dl.load(flat, [i.index * classes + labels[i]])
            rows = logits[i, :]
            top = torch.amax(rows, dim=-1, keepdim=True)
            total = torch.sum(torch.exp(rows - top), dim=-1, keepdim=True)
            losses[i] = top.squeeze(-1) + torch.log(total.squeeze(-1)) - chosen
        return losses.mean()

    logits, labels = randn(backend, 21, 130), torch.arange(21, device=backend.device) * 6
    assert_close(cross_entropy(logits, labels), F.cross_entropy(logits, labels))


def test_grouped_matmul_with_loaded_bounds(backend):
    @kernel
    def grouped(a, b, offsets):
        out = torch.zeros(a.size(0), b.size(2), dtype=a.dtype, device=a.device)
        for g in dl.grid(b.size(0)):
            start = offsets[g]
            rows = offsets[g + 1] - start
            if rows != 0:
                for i, j in dl.tile([rows, b.size(2)]):
                    acc = dl.zeros([i, j], dtype=torch.float32)
                    for p in dl.tile(a.size(1)):
                        acc = torch.addmm(acc, a[start + i.index, p], b[g, p, j])
                    out[start + i.index, j] = acc.to(out.dtype)
        return out

    a, b, bounds = randn(backend, 90, 40), randn(backend, 4, 40, 24), [0, 7, 7, 80, 90]
    want = torch.cat([a[bounds[g] : bounds[g + 1]] @ b[g] for g in range(4)])
    assert_close(grouped(a, b, torch.tensor(bounds, device=backend.device)), want)


def test_packed_int4_weights(backend):
    @kernel
    def matmul(a, packed):
        out = a.new_empty([a.size(0), packed.size(1)])
        for i, j in dl.tile(out.size()):
            acc = dl.zeros([i, j])
            for p in dl.tile(packed.size(0)):
                pair = packed[p, j]
                low, high = ((pair << 4) >> 4).to(a.dtype), (pair >> 4).to(a.dtype)
                acc = dl.dot(a[i, p.index * 2], low, acc=acc)
                acc = dl.dot(a[i, p.index * 2 + 1], high, acc=acc)
            out[i, j] = acc
        return out

    a, w = randn(backend, 17, 74), randn(backend, 74, 20).mul(4).clamp(-8, 7).to(torch.int8)
    assert_close(matmul(a, (w[0::2] & 15) | (w[1::2] << 4)), a @ w.float())


def test_state_carried_across_chunks(backend):
    @kernel
    def linear_attention(q, k, v, chunk: int):
        heads, length, width = q.shape
        out = torch.empty_like(v)
        for h, c in dl.tile([heads, v.size(2)], block_size=[1, None]):
            state = dl.zeros([width, c])
            for t in dl.tile(length, block_size=chunk):
                qs, ks, vs = q[h.begin, t, :], k[h.begin, t, :], v[h.begin, t, c]
                scores = torch.where(t.index[:, None] >= t.index[None, :], dl.dot(qs, ks.T), 0.0)
                out[h.begin, t, c] = dl.dot(scores, vs, acc=dl.dot(qs, state))
                state = dl.dot(ks.T, vs, acc=state)
        return out

    q, k, v = randn(backend, 3, 2, 41, 20)
    assert_close(linear_attention(q, k, v, 16), (q @ k.mT).tril() @ v)


def test_gradients_accumulated_in_memory(backend):
    @kernel
    def linear_backward(grad, x, w):
        grad_x, grad_w = torch.zeros_like(x), torch.empty_like(w)
        for k in dl.tile(x.size(1)):
            for j in dl.tile(w.size(1)):
                acc = dl.zeros([k, j])
                for i in dl.tile(x.size(0)):
                    g = grad[i, j]
                    acc = torch.addmm(acc, x[i, k].t(), g)
                    grad_x[i, k] += g @ w[k, j].T
                grad_w[k, j] = acc
        return grad_x, grad_w

    grad, x, w = randn(backend, 70, 150), randn(backend, 70, 35), randn(backend, 35, 150)
    assert_close(linear_backward(grad, x, w), (grad @ w.T, x.T @ grad))


def test_host_loop_through_a_scratch_buffer(backend):
    @kernel
    def chunked_log_sum_exp(x, w, chunk: int):
        scratch = x.new_empty([chunk, w.size(1)])
        out = x.new_empty([x.size(0)])
        for start in range(0, x.size(0), chunk):
            part, result = x[start : start + chunk], out[start : start + chunk]
            for i, j in dl.tile([part.size(0), w.size(1)]):
                scratch[i, j] = part[i, :] @ w[:, j]
            for i in dl.tile(part.size(0)):
                result[i] = torch.logsumexp(scratch[i, :], -1)
        return out

    x, w = randn(backend, 45, 24), randn(backend, 24, 70)
    for chunk in (7, 64):
        assert_close(chunked_log_sum_exp(x, w, chunk), (x @ w).logsumexp(-1))


def test_a_long_row_of_minus_infinity(backend):
    """A row that is too long to hold is summed piece by piece, which must not show."""

    @kernel
    def totals(x):
        out = x.new_empty([x.size(0)])
        for i in dl.tile(x.size(0)):
            v = x[i, :]
            out[i] = torch.exp(v - v.amax(1, keepdim=True)).sum(1)
        return out

    x = randn(backend, 4, 600_001)
    x[0], x[1, :500_000], x[2, 77] = -math.inf, -math.inf, math.inf
    assert_close(totals(x), torch.exp(x - x.amax(1, keepdim=True)).sum(1))
