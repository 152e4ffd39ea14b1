"""Writes random kernels over groups of rows whose bounds are loaded, with gaps between them.

The numbers are small and whole, so sums are exact in any order.
"""

import random
import re

import torch

BODIES = {
    "rows": """
for i in dl.tile(begin, end):
    for j in dl.tile(n):
        acc = dl.zeros([i, j])
        for k in dl.tile(n):
            acc = dl.dot(a[i, k], w[{group}, k, j], acc=acc)
        out[i, j] = acc{step}""",
    "columns first": """
for j in dl.tile(n):
    right = w[{group}, :, j]
    for i in dl.tile(begin, end):
        acc = dl.dot(a[i, :], right, out_dtype=torch.float32)
        out[i, j] = acc{step}""",
    "from zero": """
for i in dl.tile(end - begin):
    for j in dl.tile(n):
        acc = dl.dot(a[dl.tile_index(i) + begin, :], w[{group}, :, j], out_dtype=torch.float32)
        out[dl.tile_index(i) + begin, j] = acc.to(out.dtype)""",
    "summed": """
for i in dl.tile(n):
    for j in dl.tile(n):
        acc = dl.zeros([i, j])
        for k in dl.tile(begin, end):
            acc = dl.dot(a[k, i].T, b[k, j], acc=acc)
        each[g, i, j] = acc""",
    "pairs": """
for i in dl.tile(begin, end):
    acc = dl.zeros([i, n])
    for k in dl.tile({keys}):
        s = dl.dot(a[i, :], b[k, :].T, out_dtype=torch.float32)
        s = torch.where(dl.tile_index(i)[:, None] {order} dl.tile_index(k)[None, :], s, 0.0)
        acc = dl.dot(s.to(b.dtype), b[k, :], acc=acc)
    out[i, :] = acc""",
    "centred": """
for j in dl.tile(n):
    total = dl.zeros([j])
    for i in dl.tile(begin, end, block_size={block}):
        total = total + (a[i, j] * b[i, j]).float().sum(0)
    each[g, 0, j] = total
    for i in dl.tile(begin, end, block_size={block}):
        out[i, j] = a[i, j] - total[None, :]""",
}
STEPS = [
    "",
    "",
    "",
    " + b[i, j]",
    " * w[g, 0, j][None, :]",
    " + (end - begin)",
    " + (dl.tile_index(i) - begin)[:, None] % 3",
]


class GroupedKernel:
    def __init__(self, seed):
        chance = random.Random(f"groups {seed}")
        pick = chance.choice
        lengths = [pick([0, 0, 1, 7, 64, 65, 130]) for _ in range(pick([1, 3, 5, 40]))]
        if len(lengths) > 5:
            lengths = [it // 8 for it in lengths]
        has_gaps = chance.random() < 0.5
        self.sizes = {
            "lengths": lengths,
            "gaps": [pick([0, 3, 16]) * has_gaps for _ in lengths],
            "n": pick([16, 64, 72]),
        }
        out_dtype = pick(["a.dtype", "torch.float32"])
        body = pick(list(BODIES.values())).format(
            group=pick(["g", "g", "0", "g // 2"]),
            step=pick(STEPS),
            keys=pick(["begin, end", "begin, end", "0, end", "begin, a.size(0)"]),
            order=pick([">=", ">=", "<", "- 20 <=", "!="]),
            block=pick([16, 64]),
        )
        self.block_axes = re.findall(r"for (\w) in dl.tile(?!.*block_size)", body)
        end = "ends[g]" if has_gaps else "begins[g + 1]"
        self.source = "\n".join(
            [
                "import torch\nimport deuteron.language as dl\n",
                "def kernel(a, b, w, begins, ends):",
                "    n = a.size(1)",
                f"    out = torch.full_like(a, 5, dtype={out_dtype})",
                f"    each = torch.full_like(w, 5, dtype={out_dtype})",
                "    for g in dl.grid(ends.size(0)):",
                f"        begin, end = begins[g], {end}",
                *(f"        {line}" for line in body.split("\n")[1:]),
                "    return out, each",
            ]
        )

    def arguments(self, device, dtype):
        generator = torch.Generator().manual_seed(0)
        lengths, gaps, n = (torch.tensor(it) for it in self.sizes.values())
        ends = (lengths + gaps).cumsum(0)
        rows = int(ends[-1]) + 2
        shapes = [(rows, n), (rows, n), (len(ends), n, n)]
        tensors = [torch.randint(-1, 2, it, generator=generator).to(device, dtype) for it in shapes]
        return *tensors, torch.cat([ends - lengths, ends[-1:]]).to(device), ends.to(device)
