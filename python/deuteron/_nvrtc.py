"""Where pip puts NVRTC."""

import os
import sys


def wheel_folders() -> list[bytes]:
    """The folders to search, starting with that of PyTorch's own version of CUDA."""
    roots = list(sys.path)
    packages = ["cu13", "cuda_nvrtc"]
    if torch := sys.modules.get("torch"):
        roots.insert(0, os.path.dirname(torch.__path__[0]))
        if str(torch.version.cuda).startswith("12."):
            packages.reverse()
    folders = (os.path.join(root, "nvidia", name, "lib") for name in packages for root in roots)
    return [os.fsencode(folder) for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
