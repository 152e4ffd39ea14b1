"""List or clear the cache of compiled kernels and of tunings."""

import argparse

from deuteron import Error, _core

_SHELVES = {"kernels": False, "tunings": True}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("--only", choices=list(_SHELVES), help="default: both")


def run(options: argparse.Namespace) -> int:
    shelves = {name: it for name, it in _SHELVES.items() if options.only in (None, name)}
    folder = _core.cache_directory()
    print(f"{folder or 'No folder'}, for at most {_core.cache_limit_bytes() / 1e6:g} MB")
    for name, shelf in shelves.items():
        sizes = _core.cache_sizes(shelf)
        if options.action == "clear" and (left := _core.cache_clear(shelf)):
            raise Error(f"{left} {name} cannot be removed\nhelp: check who may write to {folder}")
        verb = "Removed " if options.action == "clear" else ""
        print(f"{verb}{len(sizes)} {name}, {sum(sizes) / 1e6:.1f} MB")
    if "tunings" in shelves:
        for kernel, device, tuned, untuned, config in sorted(_core.stored_tunings(), key=str):
            print(f"  {kernel} on {device}, from {untuned:.1f} to {tuned:.1f} us: {config!r}")
    return 0
