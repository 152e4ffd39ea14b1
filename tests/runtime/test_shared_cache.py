"""The cache under many processes, damage and odd folders; memory over many calls."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import deuteron
import deuteron.language as dl
from deuteron import _core
from deuteron.cli import main

SCRIPT = """
import os, resource, signal, sys, numpy, deuteron, deuteron.language as dl

@deuteron.kernel
def increment(x):
    for t in dl.tile(x.size(0)):
        x[t] = x[t] + 1

x = numpy.zeros(100, dtype="float32")
if "full" in sys.argv or "killed" in sys.argv:
    # NVRTC writes no file, so it is the entry that meets the limit.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN if "full" in sys.argv else signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
else:
    sys.stdin.read()
    increment(x)
print(".entry" in increment.bind((x,)).to_code("ptx"), x.sum())
"""


def increment(x):
    for t in dl.tile(x.size(0)):
        x[t] = x[t] + 1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / """a "cache" of $HOME's; `false`"""
    monkeypatch.setenv("DEUTERON_CACHE_DIR", str(folder))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "$(touch x) 'a"))
    (tmp_path / "$(touch x) 'a").mkdir()
    (tmp_path / "a $b 'c\".py").write_text(SCRIPT)
    return folder


def start(cache, *words):
    command = [sys.executable, "-B", cache.with_name("a $b 'c\".py"), *words]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def entries(cache):
    return sorted(cache.glob("kernels-1/*"))


def test_eight_processes_race_on_an_empty_cache(cache):
    racers = [start(cache) for _ in range(8)]
    for racer in racers:
        racer.stdin.close()
    assert [(it.stdout.read(), it.wait()) for it in racers] == [("True 100.0\n", 0)] * 8
    assert len(entries(cache)) == 2 and not os.listdir(os.environ["TMPDIR"])


def test_a_writer_that_dies_or_finds_no_room(cache):
    assert start(cache, "full").communicate()[0] == "True 0.0\n" and not entries(cache)
    killed = start(cache, "killed")
    assert not killed.communicate()[0] and killed.returncode < 0
    (draft,) = entries(cache)
    assert start(cache).communicate()[0] == "True 100.0\n" and len(entries(cache)) == 3
    assert main(["cache", "clear"]) == 0 and not draft.exists() and not entries(cache)


@pytest.mark.parametrize("damage", [lambda it: it[:-1], lambda it: it[:-9] + b"!" + it[-8:]])
def test_a_damaged_entry_is_compiled_again(cache, damage):
    x = np.zeros(8, dtype="float32")
    deuteron.kernel(increment)(x)
    (entry,) = entries(cache)
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    deuteron.kernel(increment)(x)
    assert x.tolist() == [2] * 8 and entry.read_bytes() != damaged


def test_a_folder_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("DEUTERON_CACHE_DIR", "/proc/self")  # Not even by root.
    x = np.zeros(8, dtype="float32")
    kernel = deuteron.kernel(increment, autotune_effort="quick", autotune_progress_bar=False)
    kernel(x)
    assert x.tolist() == [1] * 8 and not _core.cache_sizes(False)


def test_a_name_stays_text(cache):
    def named(x):
        for t in dl.tile(x.size(0)):
            x[t] = 5

    named.__name__ = """a "b" $(touch c) 'd' */"""
    x = np.zeros(8, dtype="float32")
    deuteron.kernel(named)(x)
    assert x.tolist() == [5] * 8 and ".entry" in deuteron.kernel(named).bind((x,)).to_code("ptx")


def test_memory_stays_flat_over_a_million_calls():
    def resident_pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1])

    x = torch.ones(8)
    for _ in range(10**4):
        deuteron.ops.vector_add(x, x)
    add, before = deuteron.ops.vector_add, resident_pages()
    for _ in range(10**6):
        add(x, x)
    assert resident_pages() - before < 256  # A byte a call.
