"""Our kernels once more, under the configs that `--config` gives."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

from deuteron import Config, Kernel

from .implementations import ours
from .model import Implementation, Operator

VARIABLE = "DEUTERON_BENCH_CONFIGS"  # A JSON list. Worker processes learn of them so.


def as_text(configs: Sequence[Config]) -> str:
    return json.dumps([dict(config) for config in configs])


def text_in_environment() -> str:
    return os.environ.get(VARIABLE) or "[]"


def name_of(config: Config) -> str:
    """It spells the config, so that a results file keeps the rows of different ones apart."""
    compact = json.JSONEncoder(separators=(",", ":")).encode
    fields = (f"{name}={compact(it)}" for name, it in sorted(config.items()))
    return "config_" + ",".join(fields)


def with_configs(operator: Operator, text: str) -> Operator:
    configs = {name_of(config): config for config in map(Config, json.loads(text))}

    def extended(implementations: Sequence[Implementation]) -> list[Implementation]:
        kernel = next((it.kernel for it in implementations if it.kernel), None)
        if not isinstance(kernel, Kernel):  # A function of several kernels has no one config.
            return list(implementations)
        return [*implementations, *(ours(kernel._twin(it), name) for name, it in configs.items())]

    if not configs:
        return operator
    if backward := operator.backward:
        backward = replace(backward, implementations=extended(backward.implementations))
    return replace(operator.with_implementations(extended), backward=backward)
