"""Writes random attention-like kernels whose scores are masked by a condition on their indices.

The compiler skips the tiles that a mask rules out, and drops the mask where it always holds.
"""

import random

import torch

HEADS = 2
SIZES = [1, 17, 64, 100, 128, 200, 320]
COMPARISONS = [*["<", "<=", ">", ">="] * 2, "==", "!="]
NUMBERS = [0, 1, -1, 15, 16, 63, 64, 65, 128, -64, "offset", "offset", "ends[h]", "(m - n)", "h"]
# What is compared, of the row r and the column c. None stands for a number.
SIDES = [
    *[("r", "c")] * 4,
    *[(side, None) for side in ["r - c"] * 3 + ["c", "c", "r", "c - r", "r + c", "c % 32"]],
    ("(r - c).abs()", None),
    ("r // 48", "c // 48"),
    ("2 * r", "c"),
    ("r", "2 * c"),
    ("-c", "-r"),
    ("r.long()", "c.long()"),
    ("r.clamp(max=70)", "c"),
]

BODIES = {
    "linear": """
            acc = dl.dot(torch.where(mask, s, 0.0).to(v.dtype), v[h, j, :], acc=acc)
        out[h, i, :] = acc""",
    "scaled": """
            acc = dl.dot((s * mask).to(v.dtype), v[h, j, :], acc=acc)
        out[h, i, :] = acc""",
    "sums": """
            total = total + torch.where(~mask, 0.0, s).sum(1)
        out[h, i, :] = total[:, None]""",
    "softmax": """
            s = torch.where(mask, s * 0.25, float("-inf"))
            new_top = torch.maximum(top, s.amax(1))
            p, old = torch.exp(s - new_top[:, None]), torch.exp(top - new_top)
            total = total * old + p.sum(1)
            acc = dl.dot(p.to(v.dtype), v[h, j, :], acc=acc * old[:, None])
            top = new_top
        out[h, i, :] = acc / torch.where(total > 0, total, 1.0)[:, None]""",
}


class MaskedKernel:
    block_axes = "ij"

    def __init__(self, seed):
        self.chance = chance = random.Random(f"masks {seed}")
        self.sizes = [chance.choice(it) for it in (SIZES, SIZES, [16, 64])]
        self.kind = chance.choice([*BODIES, "softmax", "softmax"])
        self.mask = self.condition(chance.choice([0, 1, 1, 2]))
        self.offset = chance.choice([-70, -1, 0, 5, 64])
        self.begin = chance.choice(["0", "0", "0", "0", "min(8, m - 1)", "ends[h] // 4"])
        self.end = chance.choice(["m", "m", "m", "ends[h]"])
        self.source = f"""import torch
import deuteron.language as dl

def kernel(q, k, v, ends, offset):
    n, m, d = q.size(1), k.size(1), q.size(2)
    out = torch.empty(q.size(), dtype=torch.float32, device=q.device)
    for head, i in dl.tile([q.size(0), n], block_size=[1, None]):
        h = head.begin
        acc, total, top = dl.zeros([i, d]), dl.zeros([i]), dl.full([i], -1e30)
        for j in dl.tile({self.begin}, {self.end}):
            s = dl.dot(q[h, i, :], k[h, j, :].T, out_dtype=torch.float32)
            r, c = i.index[:, None], j.index[None, :]
            mask = {self.mask}{BODIES[self.kind]}
    return out
"""

    def comparison(self):
        pick = self.chance.choice
        a, b = pick(SIDES)
        b = pick(NUMBERS) if b is None else pick([b, f"{b} + {pick(NUMBERS)}"])
        a, b = pick([(a, b), (b, a)])
        return f"({a} {pick(COMPARISONS)} {b})"

    def condition(self, depth):
        if depth == 0:
            return self.comparison()
        parts = [self.condition(self.chance.randrange(depth)) for _ in range(2)]
        joined = self.chance.choice([" & ", " & ", " | ", " | ", " ^ "]).join(parts)
        return f"{self.chance.choice(['', '', '~'])}({joined})"

    def arguments(self, device, dtype):
        generator = torch.Generator().manual_seed(0)
        n, m, d = self.sizes
        tensors = [torch.randint(-1, 2, [HEADS, it, d], generator=generator) for it in (n, m, m)]
        ends = torch.randint(m + 1, [HEADS], generator=generator)
        return *(it.to(device, dtype) for it in tensors), ends.to(device), self.offset

    def reference(self, q, k, v, ends, offset):
        n, m = q.size(1), k.size(1)
        heads = []
        for h in range(HEADS):
            r, c = torch.arange(n)[:, None], torch.arange(m)[None, :]
            names = {"r": r, "c": c, "n": n, "m": m, "h": h, "ends": ends, "offset": offset}
            mask = eval(f"{self.mask} & (c >= {self.begin}) & (c < {self.end})", names)
            s = q[h] @ k[h].T
            if self.kind == "softmax":
                s = torch.where(mask, s * 0.25, -1e30).softmax(1)
            s = s * mask
            heads.append(
                s.sum(1, keepdim=True).expand_as(q[h]) if self.kind == "sums" else s @ v[h]
            )
        return torch.stack(heads)
