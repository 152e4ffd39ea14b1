"""What a user asks of a kernel's schedule."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ._errors import make_error

_FORMAT = 1
_MAX_BLOCK_SIZE = 2**30


class Config(Mapping[str, Any]):
    """An immutable mapping of schedule fields.

    `block_sizes` is binding: it has an entry for each tile without a `block_size` and for each
    `register_block_size`, in source order. The compiler picks those that are None or missing.
    Every other field is a hint, which a back end follows if it can.
    """

    def __init__(self, **fields: Any) -> None:
        fields = {name: value for name, value in fields.items() if value is not None}
        if "block_size" in fields:
            if "block_sizes" in fields:
                raise make_error("config", "block_size and block_sizes are both given", "drop one")
            fields["block_sizes"] = fields.pop("block_size")
        if "block_sizes" in fields:
            fields["block_sizes"] = _check_block_sizes(fields["block_sizes"])
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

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

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Config:
        return cls(**fields)

    def to_json(self) -> str:
        import json

        return json.dumps({"format": _FORMAT, **self}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> Config:
        """Reads what `to_json` wrote, or a plain object of fields."""
        import json

        advice = "write it with Config.to_json or Config.save"
        try:
            fields = json.loads(text)
        except ValueError as error:
            raise make_error("config", f"the config is not JSON: {error}", advice) from None
        if not isinstance(fields, dict):
            raise make_error("config", "the config is not a JSON object", advice)
        if (version := fields.pop("format", _FORMAT)) != _FORMAT:
            raise make_error("config", f"the config has format {version}", "upgrade Deuteron")
        return cls(**fields)

    def save(self, path: str | os.PathLike[str]) -> None:
        text = self.to_json()
        with open(path, "w", encoding="utf-8") as file:
            print(text, file=file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        with open(path, encoding="utf-8") as file:
            return cls.from_json(file.read())


def integer_hints(config: Config) -> dict[str, int]:
    """The fields that a back end can read."""
    return {
        name: int(value)
        for name, value in config.items()
        if isinstance(value, int) and abs(value) < 2**63
    }


def _check_block_sizes(given: Any) -> list[int | None]:
    sizes = list(given) if isinstance(given, list | tuple) else [given]
    for size in sizes:
        if size is not None and not (type(size) is int and 0 < size <= _MAX_BLOCK_SIZE):
            raise make_error(
                "config",
                f"{size!r} is not a block size",
                "give an int from 1 to 2**30, or None to let the compiler choose",
            )
    return sizes
