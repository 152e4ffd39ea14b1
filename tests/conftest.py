"""Fixtures that all the Python tests share."""

import os
from dataclasses import dataclass

import pytest

SWITCHES = {"interpreter": "DEUTERON_INTERPRET", "emulator": "DEUTERON_EMULATE"}
BACKENDS = ["interpreter", "cpu", "emulator"]
if os.environ.get("DEUTERON_TEST_DEVICE") == "cuda":
    BACKENDS.append("cuda")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test once for each back end. Put its tensors on `backend.device`.

    To choose some: `@pytest.mark.parametrize("backend", ["cpu"], indirect=True)`.
    """
    for name, variable in SWITCHES.items():
        monkeypatch.setenv(variable, "1" if name == request.param else "0")
    return Backend(request.param, "cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Gives a run, with all its workers, one empty cache, unless DEUTERON_CACHE_DIR names one."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    with pytest.MonkeyPatch.context() as patch:
        if "DEUTERON_CACHE_DIR" not in os.environ:
            patch.setenv("DEUTERON_CACHE_DIR", str(root / "kernel-cache"))
        yield
