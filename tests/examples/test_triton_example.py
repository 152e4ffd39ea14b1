import runpy
from pathlib import Path


def test_every_form_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "triton_interop.py"))["main"]()
    assert capsys.readouterr().out.count(" doubles on ") == 7
