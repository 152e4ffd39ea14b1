"""Writing files that others may be reading."""

import contextlib
import os
import shutil


def publish(path: str, data: bytes) -> None:
    """The file changes in one step, or not at all. It keeps its permissions."""
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
