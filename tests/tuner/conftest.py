import pytest


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def cache(compiled_kernels, monkeypatch, tmp_path):
    """Each test starts without tunings, and leaves none to the others."""
    folder = tmp_path / "cache"
    folder.mkdir()
    (folder / "kernels-1").symlink_to(compiled_kernels)
    monkeypatch.setenv("DEUTERON_CACHE_DIR", str(folder))
    return folder
