"""Writes random online softmaxes, many of them slightly off.

The compiler knows a softmax by its algebra, and may then share its loop out and take its maximum
for a constant in the backward. It must not take these for one.
"""

import math
import random

import torch


class SoftmaxKernel:
    block_axes = "i"

    def __init__(self, seed):
        self.chance = chance = random.Random(f"softmax {seed}")
        pick = chance.choice
        self.sizes = [pick([3, 16, 70]), pick([50, 128, 300]), 16]
        self.has_dots = chance.random() < 0.5
        self.gain = pick([1, 1, 1, 0.5, "base two"])
        loop = f"for k in dl.tile(keys.size(0), block_size={pick([16, 32, 64])}):"
        scores = self.scores()
        body = [*self.starts(), loop, *(f"    {it}" for it in self.step(scores)), *self.results()]
        if chance.random() < 0.4:
            weights = self.exp(self.mostly("s - top[:, None]", "s", "s - 2 * top[:, None]"))
            body += [loop, f"    s = {self.mostly(scores, self.scores())}"]
            body += [f"    wide[i, k] = {weights} / total[:, None]"]
        self.source = "\n".join(
            [
                "import math\nimport torch\nimport deuteron.language as dl\n",
                "def kernel(q, keys, v, x):",
                "    out, wide = torch.zeros_like(q), torch.zeros_like(x)",
                "    row = q.new_zeros(q.size(0))",
                "    for i in dl.tile(q.size(0)):",
                *(f"        {line}" for line in body),
                "    return out, row, wide",
            ]
        )

    def mostly(self, usual, *others):
        return usual if self.chance.random() < 0.87 else self.chance.choice(others)

    def starts(self):
        return [
            f"top = dl.full([i], {self.mostly('-math.inf', '-1e30', '0.0', '1.0')})",
            f"total = dl.full([i], {self.mostly('0.0', '1.0')})",
            f"acc = dl.full([i, v.size(1)], {self.mostly('0.0', '1.0')})",
        ]

    def step(self, scores):
        most = self.mostly(
            "amax(1)", "amax(1) * 0.5", "amax(1) + 1", "amax(1).detach()", "clamp(min=-9).amin(1)"
        )
        usual = "torch.maximum(top, most)"
        new = self.mostly(
            usual, "most", "torch.maximum(top - 0.25, most)", f"{usual}.clamp(min=0.5)"
        )
        exponent = self.mostly(
            "s - new[:, None]",
            "s - most[:, None]",
            "s - new[:, None] - 1",
            "s * 0.5 - new[:, None]",
        )
        product = (
            "dl.dot({}, v[k, :])"
            if self.has_dots
            else "({}[:, :, None] * v[k, :][None, :, :]).sum(1)"
        )
        return [
            f"s = {scores}",
            f"most = s.{most}",
            f"new = {new}",
            f"p = {self.exp(exponent)}",
            f"old = {self.exp(self.mostly('top - new', 'top - new - 0.5'))}",
            f"total = {self.carried('total', 'old')} + {self.weights()}.sum(1)",
            f"acc = {self.carried('acc', 'old[:, None]')} + {product.format(self.weights())}",
            f"top = {self.mostly('new', 'most', 'new + 0.25')}",
        ]

    def results(self):
        log = f"torch.log(total) / {math.log(2) if self.gain == 'base two' else self.gain}"
        row = self.mostly(f"top + {log}", "top", "total", f"top * 2 + {log}", log, "1 / total")
        divisor = self.mostly(
            "total[:, None]", "1", "(total[:, None] + 1)", "(total * total)[:, None]"
        )
        return [f"row[i] = {row}", f"out[i, :] = acc / {divisor}"][
            : self.chance.choice([1, 2, 2, 2])
        ]

    def exp(self, exponent):
        gain = self.mostly(self.gain, self.gain, 0.25)
        return (
            f"torch.exp2({exponent})" if gain == "base two" else f"torch.exp(({exponent}) * {gain})"
        )

    def scores(self):
        pick = self.chance.choice
        plain = "dl.dot(q[i, :], keys[k, :].T)" if self.has_dots else "x[i, k]"
        scaled = pick(["{}", "{} * 0.3", "{} * -0.5", "{} * 0.3 + x[i, k]", "{} / 4"]).format(plain)
        return pick(
            [scaled] * 3 + [f"torch.where(dl.tile_index(k)[None, :] % 16 < 9, {scaled}, -math.inf)"]
        )

    def weights(self):
        return self.mostly("p", "(p * p)", "(p * x[i, k].abs())", "(p + 0.125)")

    def carried(self, name, factor):
        return self.mostly(
            f"{name} * {factor}", name, f"{name} * {factor} * {factor}", f"{name} * {factor} * 0.5"
        )

    def arguments(self, device, dtype):
        generator = torch.Generator().manual_seed(0)
        n, m, d = self.sizes
        shapes = [(n, d), (m, d), (m, d), (n, m)]
        # TF32 holds these exactly, so that the same score is the largest.
        tensors = [torch.randint(-300, 301, it, generator=generator) / 256 for it in shapes]
        return [it.to(device, dtype) for it in tensors]
