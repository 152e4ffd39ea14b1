"""What a user asks of a kernel's schedule."""

from __future__ import annotations

import copy
import itertools
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ._errors import Error, make_error

_FORMAT = 1
_MAX_BLOCK_SIZE = 2**30

# What Helion's fields read as when a config lacks them.
_DEFAULTS: dict[str, Any] = {
    "advanced_controls_file": "",
    "epilogue_subtile": None,
    "maxnreg": None,
    "num_sm_multiplier": 1,
    "num_stages": 1,
    "num_warps": 4,
    "pid_type": "flat",
    "xcd_remap": False,
} | {
    name: []
    for name in (
        "atomic_indexing",
        "flatten_loops",
        "indexing",
        "l2_groupings",
        "load_cache_modifiers",
        "load_eviction_policies",
        "loop_orders",
        "num_threads",
        "range_flattens",
        "range_multi_buffers",
        "range_num_stages",
        "range_unroll_factors",
        "range_warp_specializes",
        "reduction_loops",
        "static_ranges",
        "store_cache_modifiers",
    )
}


class Config(Mapping[str, Any]):
    """An immutable mapping of schedule fields, which are its attributes too.

    `block_sizes` is binding: it has an entry for each tile without a `block_size` and for each
    `register_block_size`, in source order. The compiler picks those that are None or missing. A
    field that `register_tunable` names is binding too. Every other field is a hint, which a back
    end follows if it can. `launches` and `backward_launches` hold the tuner's advice.
    """

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **keywords: Any) -> None:
        if fields is not None and not isinstance(fields, Mapping):
            advice = "pass a deuteron.Config, as in Config(block_sizes=[64, 64])"
            raise make_error("config", f"{fields!r} is not a config", advice)
        given = {**(fields or {}), **keywords}
        given = {str(name): _plain(value) for name, value in given.items() if value is not None}
        if "block_size" in given:
            if "block_sizes" in given:
                raise make_error("config", "block_size and block_sizes are both given", "drop one")
            given["block_sizes"] = given.pop("block_size")
        if "block_sizes" in given:
            given["block_sizes"] = list(_flat_block_sizes(given["block_sizes"]))
        self._fields = given

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"a Config has no attribute {name!r}")
        return self.get(name, copy.copy(_DEFAULTS[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __hash__(self) -> int:
        return hash((frozenset(self), *self.block_sizes))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in sorted(self.items()))
        return f"deuteron.Config({fields})"

    @property
    def block_sizes(self) -> list[int | None]:
        return list(self.get("block_sizes", ()))

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the fields."""
        return copy.deepcopy(self._fields)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Config:
        return cls(fields)

    def to_json(self) -> str:
        import json

        return json.dumps({"format": _FORMAT, **self}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Config:
        """Reads what `to_json` wrote, or a plain object of fields, as Helion writes."""
        import json

        advice = "write it with Config.to_json or Config.save"
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise make_error("config", f"the config is not JSON: {error}", advice) from None
        if not isinstance(fields, dict):
            raise make_error("config", "the config is not a JSON object", advice)
        if (version := fields.pop("format", _FORMAT)) != _FORMAT:
            is_newer = type(version) is int and version > _FORMAT
            advice = "upgrade Deuteron" if is_newer else f'write "format": {_FORMAT}'
            raise make_error("config", f"the config has format {json.dumps(version)}", advice)
        return cls(fields)

    def save(self, path: str | os.PathLike[str]) -> None:
        text = self.to_json()
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            print(text, file=file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        with open(path, "rb") as file:
            text = file.read()
        try:
            return cls.from_json(text)
        except Error as error:
            error.args = (f"{os.fspath(path)}: {error}",)
            raise


def laid_over(
    base: Mapping[str, Any],
    block_sizes: list[int],
    tunables: dict[str, Any],
    launches: list[tuple[list[int], dict[str, int]]],
) -> Config:
    """`base` with what the tuner has chosen, in which 0 is no block size."""
    fields = {**tunables, **base}
    if block_sizes:
        pairs = itertools.zip_longest(Config(base).block_sizes, block_sizes)
        fields["block_sizes"] = [given or chosen or None for given, chosen in pairs]
    if launches:
        fields["launches"] = [
            ({"block_sizes": [size or None for size in sizes]} if any(sizes) else {}) | hints
            for sizes, hints in launches
        ]
    return Config(fields)


def _plain(value: Any) -> Any:
    """Python's own number for a scalar of NumPy."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _flat_block_sizes(given: Any) -> Iterator[int | None]:
    """A loop over several axes may have a list of its own."""
    if isinstance(given, list | tuple):
        for item in given:
            yield from _flat_block_sizes(item)
    else:
        yield None if given is None else _block_size(given)


def _block_size(given: Any) -> int:
    try:
        size = operator.index(given)
    except TypeError:
        size = 0
    if isinstance(given, bool) or not 0 < size <= _MAX_BLOCK_SIZE:
        advice = "give an int from 1 to 2**30, or None to let the compiler choose"
        raise make_error("config", f"{given!r} is not a block size", advice)
    return size
