"""The README's kernel runs as it is printed."""

import re
import runpy
from pathlib import Path

import torch

README = Path(__file__).parents[2] / "README.md"


def test_the_first_example(randn, tmp_path):
    path = tmp_path / "readme.py"
    path.write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    linear_relu = runpy.run_path(str(path))["linear_relu"]
    x, w = randn(70, 40), randn(40, 50)
    torch.testing.assert_close(linear_relu(x, w), torch.relu(x @ w), rtol=1e-2, atol=2e-2)
