import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_script(tmp_path):
    """Runs a program in a new process, in the interpreter unless `variables` say otherwise."""

    def run(text, **variables):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(text))
        environment = os.environ | {"DEUTERON_INTERPRET": "1"} | variables
        done = subprocess.run(
            [sys.executable, path], env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
