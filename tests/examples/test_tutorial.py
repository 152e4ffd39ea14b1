"""The tutorial's code runs as it is printed, and its assertions hold."""

import re
import runpy
from pathlib import Path

import torch

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_whole_page(backend, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    path = tmp_path / "tutorial.py"
    path.write_text(code.replace('device = "cpu"', f'device = "{backend.device}"'))
    torch.manual_seed(0)
    assert runpy.run_path(str(path))["sums"].device.type == backend.device


def test_the_page_on_gradients(tmp_path):
    page = TUTORIAL.with_name("autodiff.md").read_text()
    path = tmp_path / "gradients.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    names = runpy.run_path(str(path))
    x, weight = names["x"], names["weight"]
    by_hand = names["normalize"].vjp((x, weight), torch.ones_like(x))
    assert names["normalize"].has_custom_backward
    torch.testing.assert_close(by_hand, (x.grad, weight.grad))
