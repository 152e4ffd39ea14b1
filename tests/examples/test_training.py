import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "train_llama.py")
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
LIST_THREADS = f"""
import pathlib, runpy
runpy.run_path({SCRIPT!r}, run_name="__main__")
print("threads:", *(it.read_text() for it in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_the_loss_follows_pytorchs_in_one_process_and_in_two(backend, tmp_path):
    """The two processes start on an empty cache, which they share."""
    options = ["--device=cpu", "--ops=deuteron", f"--json={tmp_path / 'two.json'}"]
    environment = {"DEUTERON_CACHE_DIR": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*TORCHRUN, SCRIPT, *options],
        env=os.environ | environment,
        check=True,
        timeout=600,
    )
    two = json.loads((tmp_path / "two.json").read_text())["deuteron"]["losses"]

    runs = runpy.run_path(SCRIPT)["main"](["--device=cpu"])
    one = runs["deuteron"].losses
    assert len(one) == 50 and one[-1] < 0.9 * one[0]
    assert one == pytest.approx(runs["torch"].losses, rel=0.01)
    assert two == pytest.approx(one, rel=1e-3)


def test_no_gloo_thread_outlives_the_script(tmp_path):
    """One that frees a tensor while Python exits aborts the process."""
    script = tmp_path / "list_threads.py"
    script.write_text(LIST_THREADS)
    output = subprocess.check_output(
        [*TORCHRUN, script, "--device=cpu", "--ops=torch", "--steps=1"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=600,
    )
    assert output.count("threads:") == 2
    assert "gloo" not in output
