"""Fixtures that all the Python tests share."""

import os
import re
from dataclasses import dataclass

import pytest
import torch

SM_COUNT = 132
SWITCHES = {"interpreter": "DEUTERON_INTERPRET", "emulator": "DEUTERON_EMULATE"}
BACKENDS = ["interpreter", "cpu", "emulator"]
if os.environ.get("DEUTERON_TEST_DEVICE") == "cuda":
    BACKENDS.append("cuda")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_only: `backend` is the emulator or a GPU")
    config.addinivalue_line("markers", "gpu: needs a GPU; set on every test whose back end is one")


def parameter_of(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    def is_wanted(item):
        name = parameter_of(item, "backend")
        return name not in ("interpreter", "cpu") or not item.get_closest_marker("cuda_only")

    items[:] = filter(is_wanted, items)
    for item in items:
        if "cuda" in (parameter_of(item, "backend"), parameter_of(item, "device")):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs a test once for each back end. Put its tensors on `backend.device`.

    To choose some: `@pytest.mark.parametrize("backend", ["cpu"], indirect=True)`.
    """
    for name, variable in SWITCHES.items():
        monkeypatch.setenv(variable, "1" if name == request.param else "0")
    yield Backend(request.param, "cuda" if request.param == "cuda" else "cpu")
    if request.param == "cuda":
        torch.cuda.empty_cache()  # The workers share one GPU.


@pytest.fixture
def all_but_two_sms(backend):
    """As `persistent_reserved_sms`, it gives a small problem the schedule of a large one."""
    on_gpu = backend.device == "cuda"
    return (torch.cuda.get_device_properties().multi_processor_count if on_gpu else SM_COUNT) - 2


@pytest.fixture
def randn(backend):
    """Seeded tensors on the back end's device."""
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(backend.device, dtype)


@pytest.fixture
def ptxas_faults(tmp_path, monkeypatch):
    """Compiles for an H100, and gives what ptxas complains of. The cache keeps its reports."""
    monkeypatch.setenv("DEUTERON_CACHE_DIR", str(tmp_path))

    def compile_and_read(kernel, args, **options):
        kernel.reset()
        kernel.bind(args).compile("sm_90a", **options)
        entries = [path.read_bytes() for path in tmp_path.glob("kernels-*/*")]
        reports = [entry[entry.index(b"ptxas info") :].decode("latin-1") for entry in entries]
        assert reports and all("bytes stack frame" in report for report in reports)
        complaint = r"\b[1-9]\d* bytes (?:stack frame|spill \w+)|Performance Loss.*|.*serialized.*"
        return re.findall(complaint, "\n".join(reports))

    return compile_and_read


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
