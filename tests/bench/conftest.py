"""Runs `deuteron bench` in this process, with the least timing."""

import pytest

from deuteron.cli import main

QUICK = ["--device", "cpu", "--warmup", "0", "--iter", "0", "--jobs", "1", "--commit", "abc"]


@pytest.fixture
def bench(capsys):
    def run(*flags):
        return main(["bench", *QUICK, *map(str, flags)]), *capsys.readouterr()

    return run
