"""What a result was measured on."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path

import torch

import deuteron

from .results import Results

# Under these, a time says nothing of the device.
_STAND_INS = {"DEUTERON_INTERPRET": " (interpreted)", "DEUTERON_EMULATE": " (emulated)"}


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _device_name(device: str) -> str:
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        name = f"{_processor()}, {torch.get_num_threads()} threads"
    notes = [note for key, note in _STAND_INS.items() if os.environ.get(key, "") not in ("", "0")]
    if device == "cuda" and (arch := os.environ.get("DEUTERON_ARCH")):
        notes.append(f" (as {arch})")
    return name + "".join(notes)


def _git(*words: str) -> str:
    command = ["git", "-C", str(Path(__file__).parent), *words]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return output.decode(errors="replace").strip()


def _commit() -> str:
    """The checkout's commit, or the version of an installed package."""
    try:
        # An installed package may lie inside some other checkout, which does not track it.
        _git("ls-files", "--error-unmatch", Path(__file__).name)
        source = ("--", ":/include", ":/python", ":/src")
        changes = _git("status", "--porcelain", *source) + _git("diff", "HEAD", *source)
        digest = hashlib.sha256(changes.encode()).hexdigest()[:8]
        return _git("rev-parse", "HEAD") + (f"-{digest}-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return f"v{deuteron.__version__}"


def _versions(device: str) -> dict[str, str]:
    versions = {"deuteron": deuteron.__version__, "torch": str(torch.__version__)}
    if device == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        for package in ("triton", "liger-kernel", "helion"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
    return versions


def empty_results(device: str, commit: str | None = None) -> Results:
    return Results(_device_name(device), commit or _commit(), _versions(device))
