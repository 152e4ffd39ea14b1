"""The `deuteron` command. A subcommand is a module with `add_arguments` and `run`.

They import PyTorch only inside `run`, so that `--help` is quick and works without it.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from deuteron import Error, __version__

from . import bench, cache, compare, compile, doctor, export, report, run, tune

_COMMANDS = {
    "bench": bench,
    "cache": cache,
    "compare": compare,
    "compile": compile,
    "doctor": doctor,
    "export": export,
    "report": report,
    "run": run,
    "tune": tune,
}
_BENCH_EXTRA = {"numpy", "torch", "tqdm"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deuteron", description="A compiler for tile kernels.")
    parser.add_argument("--version", action="version", version=f"deuteron {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # Without abbreviations, a new flag cannot break a command line that works.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Files and kernels may hold any text.
    options = _parser().parse_args(argv)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except Error as error:
        message = str(error) if error.file else f"deuteron: {error}"
    except ModuleNotFoundError as error:
        if error.name not in _BENCH_EXTRA:
            raise
        message = f"deuteron: this command needs {error.name}\nhelp: pip install 'deuteron[bench]'"
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return 1
    except KeyboardInterrupt:
        print("deuteron: interrupted", file=sys.stderr)
        return 130
    print(message, file=sys.stderr)
    return 1
