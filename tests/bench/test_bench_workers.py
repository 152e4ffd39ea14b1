"""Runs with worker processes, in a copy of the benchmark that has unreliable rivals."""

import json
import subprocess
import sys

# Workers import the main script, and so get its operator too.
SCRIPT = """
import dataclasses, os, sys
import torch, tqdm
from deuteron import ops
from deuteron.bench import catalog
from deuteron.bench.implementations import eager, ours
from deuteron.bench.model import Variant
from deuteron.cli import main

calls = []

def crash_at_once(x, y):
    os._exit(7)

def crash_when_measured(x, y):
    calls.append(len(x))
    if calls.count(5) > 1:
        os._exit(8)
    return x + y

def fail(x, y):
    tqdm.tqdm(disable=True)
    with open(sys.argv[1] + ".failures", "a") as log:
        print(len(x), file=log)
    raise ValueError("no such luck")

operator = dataclasses.replace(
    catalog.find_operator("vector_add"),
    variants=[
        Variant("", torch.float32, {"tiny": [(5,)]}),
        Variant("failing", torch.float32, {"tiny": [(6,)]},
                own={"implementations": [eager(fail), ours(ops.vector_add)]}),
    ],
    implementations=[
        ours(ops.vector_add),
        eager(crash_at_once, "eager_early"),
        eager(crash_when_measured, "eager_late"),
        eager(torch.add),
    ],
)
catalog.all_operators = lambda: (operator,)
if __name__ == "__main__":
    sys.exit(main(["bench", "-d", "cpu", "--jobs", "2", "--iter", "0", "--results", sys.argv[1]]))
"""


def test_a_crashing_rival_costs_only_its_own_row(tmp_path):
    script, results = tmp_path / "script.py", tmp_path / "results"
    script.write_text(SCRIPT)
    child = subprocess.run([sys.executable, script, results], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "leaked" not in child.stderr
    rows = json.loads(results.read_text())["rows"]
    assert {(row["variant"], row["impl"]): row.get("error") for row in rows} == {
        ("", "deuteron"): None,
        ("", "eager"): None,
        ("", "eager_early"): "its process crashed, with the status 7",
        ("", "eager_late"): "its process crashed, with the status 8",
        ("failing", "deuteron"): None,
        ("failing", "eager"): "ValueError: no such luck",
    }
    assert results.with_suffix(".failures").read_text() == "6\n"  # It was not tried twice.
