"""Random numbers: their exact bits, and their independence of block sizes and of each other."""

import pytest
import torch
import torch.nn.functional as F

import deuteron
import deuteron.language as dl

MASK = 2**32 - 1


def philox(counter, key):
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k0, q & MASK, p >> 32 ^ d ^ k1, p & MASK
        k0, k1 = k0 + 0x9E3779B9 & MASK, k1 + 0xBB67AE85 & MASK
    return a, b, c, d


def test_the_reference_gives_the_known_answers_of_random123():
    assert philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([MASK] * 4, [MASK] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    digits = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert digits == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def words(seed, offsets):
    key = seed & MASK, seed >> 32 & MASK
    rows = [philox((n & MASK, n >> 32 & MASK, 0, 0), key) for n in offsets.flatten().tolist()]
    return torch.tensor(rows).int().long().T.reshape(4, *offsets.shape)


def uniform(word):
    return torch.where(word < 0, -word - 1, word).float() * 4.6566127342e-10


@pytest.mark.parametrize("blocks", [[1, 16], [4, 8]], ids=str)
def test_seeded_numbers_depend_on_positions_alone(backend, blocks):
    @deuteron.kernel(config=deuteron.Config(block_sizes=blocks))
    def draw(seeds, seed):
        floats = seeds.new_empty([7, 19, 3], dtype=torch.float32)
        loaded = seeds.new_empty([7, 19], dtype=torch.float32)
        ints = seeds.new_empty([7, 19], dtype=torch.int64)
        for i in dl.tile(7):
            for j in dl.tile(19):
                floats[i, j, :] = dl.rand([i, j, 3], seed)
                loaded[i, j] = dl.rand([i, j], seed=seeds[0]).maximum(dl.rand([j], seeds))
                value = dl.randint([i, j], low=-5, high=1000, seed=42)
                assert value.dtype == torch.int32
                ints[i, j] = value
        return floats, loaded, ints

    places = torch.arange(7 * 19).view(7, 19)
    for seed in (7, -(2**45) - 3):
        floats, loaded, ints = draw(torch.tensor([seed + 1], device=backend.device), seed)
        assert torch.equal(floats.cpu(), uniform(words(seed, torch.arange(399))[0]).view(7, 19, 3))
        want = uniform(words(seed + 1, places)[0])
        assert torch.equal(loaded.cpu(), want.maximum(want[0]))
        assert torch.equal(ints.cpu(), words(42, places)[0].abs() % 1005 - 5)


def test_offsets_and_all_four_words(backend):
    @deuteron.kernel
    def draw(offsets):
        out = offsets.new_empty([5, offsets.size(0)], dtype=torch.float32)
        for t in dl.tile(offsets.size(0)):
            out[0, t], out[1, t], out[2, t], out[3, t] = dl.rand4x(0, offsets[t])
            out[4, t] = dl.rand([], 0, offsets=offsets[t])
        return out

    offsets = torch.tensor([0, 1, 2**31, 2**32 + 5, -1])
    want = uniform(words(0, offsets))
    assert torch.equal(draw(offsets.to(backend.device)).cpu(), want[[0, 1, 2, 3, 0]])


def test_positions_in_split_and_merged_tiles(backend):
    @deuteron.kernel
    def draw(like):
        split, merged = torch.empty_like(like), torch.empty_like(like)
        for i, outer in dl.tile(like.shape, block_size=[2, 8]):
            flat = like[i, outer].reshape(-1)
            merged[i, outer] = dl.rand(flat.shape, 3).reshape(i, outer)
            for j in dl.tile(outer.begin, outer.end, block_size=4):
                split[i, j] = dl.rand([i, j], 3)
        return split, merged

    want = uniform(words(3, torch.arange(95).view(5, 19))[0])
    for got in draw(torch.zeros(5, 19, device=backend.device)):
        assert torch.equal(got.cpu(), want)


def fresh(x):
    out = x.new_empty([9, x.size(0)])
    for t in dl.tile(x.size(0)):
        out[0, t] = torch.rand([t], device=x.device)
        out[1, t] = torch.rand_like(x[t])
        for k in range(2):
            out[2 + k, t] = torch.rand_like(x[t])
        k = 0
        while k < 2:
            out[4 + k, t] = torch.rand_like(x[t], dtype=torch.bfloat16)
            k += 1
        out[6, t] = torch.randn_like(x[t])
        out[7, t] = torch.randint(2, 6, [t])
        out[8, t] = F.dropout(x[t], 0.25)
    return out


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_the_first_draw_may_be_in_a_loop_that_carries_a_sum(backend):
    @deuteron.kernel
    def kept(x):
        out = x.new_empty(x.size(0))
        for rows in dl.tile(x.size(0)):
            total = dl.zeros([rows])
            for columns in dl.tile(x.size(1)):
                total += F.dropout(x[rows, columns], 0.5).sum(1)
            out[rows] = total
        return out

    x = torch.ones(3, 400, requires_grad=True)
    out = kept(x)
    out.sum().backward()
    assert (out - 400).abs().max() < 120
    assert torch.equal(x.grad.sum(1), out)


def test_pytorchs_functions_draw_anew_at_each_call_place_and_iteration(backend):
    small, large = (deuteron.kernel(fresh, config={"block_sizes": [n]}) for n in (64, 256))
    x = torch.ones(4000, device=backend.device)
    torch.manual_seed(1)
    first, second = small(x), small(x)
    torch.manual_seed(1)
    assert torch.equal(large(x), first)

    # Each bound is five standard errors or more.
    correlations = torch.cat([first, second]).corrcoef().cpu() - torch.eye(18)
    assert correlations.abs().max() < 0.08
    uniforms, normal, whole, kept = first[:6], first[6], first[7], first[8]
    assert uniforms.min() >= 0 and uniforms.max() < 1
    assert (uniforms.mean(1) - 0.5).abs().max() < 0.03
    assert (uniforms.var(1) - 1 / 12).abs().max() < 0.006
    assert abs(normal.mean()) < 0.08 and abs(normal.std() - 1) < 0.06
    assert abs((normal.abs() < 1).float().mean() - 0.6827) < 0.04
    assert whole.unique().tolist() == [2, 3, 4, 5]
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(kept.mean() - 1) < 0.05
