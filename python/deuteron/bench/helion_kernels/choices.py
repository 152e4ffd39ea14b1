"""The configs that Helion is tuned over, for an H100.

Each list has eight, with the strongest guesses first. The first three also differ in what matters
to small shapes, which try no others. Sizes are upper bounds that a small problem shrinks.
"""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]
"""The keywords of a `helion.Config`."""


@dataclass(frozen=True)
class Choice:
    label: str
    """With a place for each of the sizes."""
    sizes: tuple[int, ...]
    warps: int = 0
    """Or 0, if they follow from the sizes."""
    stages: int = 1
    tma: bool = False
    l2_grouping: int = 1
    persistent: int = 0
    """Programs for each SM, or 0 for a program for each tile."""
    flatten: bool = False
    """Whether a persistent program pipelines its loads across tiles."""

    def __str__(self) -> str:
        parts = {
            self.label.format(*self.sizes): True,
            f"warps={self.warps}": self.warps,
            f"stages={self.stages}": self.stages > 1,
            "tensor_descriptor": self.tma,
            f"l2_grouping={self.l2_grouping}": self.l2_grouping > 1,
            f"persistent={self.persistent}": self.persistent,
            "flatten": self.flatten,
        }
        return " ".join(text for text, applies in parts.items() if applies)

    def config(self, *block_sizes: int, **more: Any) -> Config:
        config = {
            "block_sizes": list(block_sizes),
            "num_warps": self.warps,
            "num_stages": self.stages,
            "indexing": "tensor_descriptor" if self.tma else "pointer",
        }
        if self.l2_grouping > 1:
            config["l2_groupings"] = [self.l2_grouping]
        if self.persistent:
            config |= {"pid_type": "persistent_interleaved", "num_sm_multiplier": self.persistent}
        if self.flatten:
            config["range_flattens"] = [True]
        return config | more


def _flat(elements: int, warps: int, **fields: Any) -> Choice:
    return Choice("block={}", (elements,), warps, **fields)


def _row(chunk: int, per_thread: int, **fields: Any) -> Choice:
    """A row that is longer than `chunk` is looped over."""
    return Choice("chunk<={} per_thread={}", (chunk, per_thread), **fields)


def _product(rows: int, columns: int, depth_bytes: int, *launch: Any, **fields: Any) -> Choice:
    return Choice("tile<={}x{} depth={}B", (rows, columns, depth_bytes), *launch, **fields)


def _tile(rows: int, columns: int, *launch: Any, **fields: Any) -> Choice:
    return Choice("tile<={}x{}", (rows, columns), *launch, **fields)


def _decoding(keys: int, programs: int, warps: int, stages: int) -> Choice:
    return Choice("keys={} programs={}", (keys, programs), warps, stages)


FLAT = [
    _flat(1024, 4),
    _flat(512, 4),
    _flat(2048, 4),
    _flat(2048, 8),
    _flat(4096, 8),
    _flat(4096, 16),
    _flat(1024, 8),
    _flat(2048, 8, persistent=8),
]
# For kernels that pass over a row more than once, and so gain from holding it.
ROWS = [
    _row(32768, 32),
    _row(16384, 16, stages=2),
    _row(8192, 8),
    _row(32768, 64),
    _row(4096, 8),
    _row(4096, 16),
    _row(2048, 8),
    _row(2048, 16),
]
# For those that pass over it once.
STREAMS = [
    _row(4096, 16),
    _row(2048, 8),
    _row(8192, 16),
    _row(8192, 32),
    _row(4096, 8),
    _row(2048, 16),
    _row(1024, 8),
    _row(16384, 16),
]
GEMV = [
    _tile(4, 2048, 4),
    _tile(8, 512, 4),
    _tile(2, 2048, 4),
    _tile(4, 1024, 4),
    _tile(8, 1024, 8),
    _tile(16, 512, 8),
    _tile(2, 4096, 8),
    _tile(4, 512, 1),
]
JAGGED = [
    _tile(64, 64, 4),
    _tile(256, 32, 8),
    _tile(16, 128, 4),
    _tile(32, 256, 8),
    _tile(1024, 32, 16),
    _tile(8, 512, 4),
    _tile(4, 1024, 8),
    _tile(128, 128, 16),
]
PRODUCTS = [
    _product(128, 256, 128, 8, 3, tma=True, l2_grouping=8, persistent=1, flatten=True),
    _product(128, 256, 128, 8, 4, l2_grouping=8),
    _product(128, 128, 128, 4, 3, l2_grouping=8),
    _product(128, 256, 128, 8, 4, tma=True, l2_grouping=16),
    _product(256, 128, 128, 8, 4, tma=True, l2_grouping=8),
    _product(128, 128, 128, 4, 3, tma=True, l2_grouping=16),
    _product(128, 128, 128, 4, 5, tma=True, l2_grouping=8, persistent=1, flatten=True),
    _product(256, 128, 128, 8, 3, l2_grouping=4),
]
# Flattened, the widest tile keeps its stages through the epilogue, and has no room for an addend.
ADDMM = [replace(PRODUCTS[0], flatten=False), *PRODUCTS[1:]]
# Tall tiles expand each weight less often.
INTEGER_PRODUCTS = [
    _product(256, 128, 128, 8, 3, l2_grouping=8),
    _product(128, 128, 128, 4, 3, l2_grouping=8),
    _product(128, 64, 256, 4, 4, l2_grouping=8),
    _product(256, 128, 128, 8, 4, tma=True, l2_grouping=8),
    _product(128, 256, 128, 8, 3, tma=True, l2_grouping=8),
    _product(128, 128, 256, 8, 3, l2_grouping=8),
    _product(256, 64, 128, 4, 4, l2_grouping=4),
    _product(128, 128, 128, 4, 4, tma=True, l2_grouping=16),
]
# The scales fix the columns and the depth, and a second accumulator bounds the rows.
BLOCKWISE_PRODUCTS = [
    _tile(128, 128, 8, 4, l2_grouping=8),
    _tile(64, 128, 4, 4, tma=True, l2_grouping=16),
    _tile(64, 128, 4, 6, l2_grouping=8),
    _tile(128, 128, 8, 4, tma=True, l2_grouping=8),
    _tile(128, 128, 8, 3, tma=True, l2_grouping=16),
    _tile(128, 128, 8, 5, tma=True, l2_grouping=8, persistent=1),
    _tile(64, 128, 4, 3, tma=True, l2_grouping=32, persistent=2),
    _tile(64, 128, 4, 3, l2_grouping=16),
]
ATTENTION = [
    _tile(128, 64, 8, 3),
    _tile(64, 64, 4, 3),
    _tile(128, 128, 8, 3, tma=True),
    _tile(128, 128, 8, 2),
    _tile(128, 64, 8, 3, tma=True),
    _tile(64, 128, 4, 2, tma=True),
    _tile(64, 64, 4, 2, tma=True),
    _tile(128, 32, 4, 3),
]
# Helion has no tensor descriptor for rows that start at a loaded offset.
RAGGED_ATTENTION = [
    _tile(128, 64, 8, 3),
    _tile(64, 64, 4, 3),
    _tile(64, 32, 4, 3),
    _tile(64, 64, 4, 2),
    _tile(128, 64, 8, 2),
    _tile(128, 32, 8, 4),
    _tile(128, 128, 8, 2),
    _tile(128, 32, 4, 3),
]
DECODING = [
    _decoding(64, 256, 4, 3),
    _decoding(128, 128, 4, 3),
    _decoding(64, 512, 4, 2),
    _decoding(128, 128, 8, 4),
    _decoding(128, 256, 4, 2),
    _decoding(64, 256, 4, 4),
    _decoding(32, 1024, 2, 3),
    _decoding(64, 2048, 4, 3),
]
