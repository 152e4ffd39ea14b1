"""The flags of `deuteron bench`: our own, TritonBench's, and those of Helion's runner."""

import argparse
import re
from pathlib import Path

from ._arguments import at_least

MODES = ["fwd", "bwd", "fwd_bwd", "fwd_no_grad"]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("write I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


def _add_names(group: argparse._ArgumentGroup, *flags: str, help: str) -> None:
    group.add_argument(*flags, type=_names, action="extend", default=[], metavar="A,B", help=help)


def _add_selection(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    _add_names(group, "--op", "--kernel", help="operators; NAME-bwd is a backward (default: all)")
    add("--op-collection", choices=["default", "liger", "all"], help="liger: those that Liger has")
    _add_names(group, "--variant", help="variants; the unnamed one is 'default' (default: all)")
    _add_names(
        group,
        "--only",
        help="implementations, or their families: deuteron,eager,torch_compile,triton,helion",
    )
    _add_names(group, "--skip", help="implementations or families to leave out")
    add("--only-match-mode", choices=["exact", "prefix-with-baseline"], default="exact")
    add("--mode", choices=MODES, default="fwd", help="default: fwd")
    for mode in MODES[1:]:
        add(f"--{mode.replace('_', '-')}", dest="mode", action="store_const", const=mode)
    add(
        "--precision",
        "--dtype",
        default="bypass",
        help="fp32, tf32, fp16, bf16, fp8, amp, amp_fp16 or amp_bf16 (default: bypass)",
    )
    add("--device", "-d", choices=["cuda", "cpu"], help="default: cuda, if there is a GPU")
    add(
        "--shapes",
        choices=["tiny", "aligned", "suite", "sweep"],
        help="default: suite on a GPU, tiny on a CPU",
    )
    add("--input-id", type=int, default=0, metavar="I", help="first shape; -1 is the largest")
    add("--num-inputs", type=at_least(1, int), metavar="N", help="how many shapes (default: all)")
    add("--input-sample-mode", choices=["first-k", "equally-spaced-k"], default="first-k")
    add(
        "--input-shard",
        type=_shard,
        metavar="I/N",
        help="the Ith of N parts of each list of shapes",
    )
    add(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="more operators or implementations",
    )
    add(
        "--config",
        action="append",
        default=[],
        metavar="JSON",
        help='time our kernels under this config too, such as {"threads": 256}',
    )


def _add_method(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--warmup", type=at_least(0, float), default=25, metavar="MS", help="default: 25")
    add("--iter", "--rep", type=at_least(0, float), default=100, metavar="MS", help="default: 100")
    add("--cudagraph", action="store_true", help="time replays of CUDA graphs")
    add(
        "--baseline",
        default="eager",
        metavar="NAME",
        help="what speedup refers to (default: eager)",
    )
    for flag in ("--rtol", "--atol"):
        add(flag, type=at_least(0, float), help="give both, to check each element instead")
    add(
        "--tuned-from",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="try only the rivals' configs that won in these results; later files override",
    )
    add("--jobs", type=at_least(1, int), metavar="N", help="worker processes (default: cores)")
    add("--isolate", action="store_true", help="use worker processes even on one core")
    # What these ask for is always so.
    for flag in ("--keep-going", "--bypass-fail", "--measure-compile-time"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    add("--latency-measure-mode", choices=["triton_do_bench"], help=argparse.SUPPRESS)


def _add_output(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--list", action="store_true", help="list operators, variants, shapes and implementations")
    add("--list-metrics", action="store_true")
    add("--list-backends", action="store_true", help="list each operator's implementations")
    _add_names(group, "--metrics", help="default: latency,copy_share,read_share,ratio")
    add("--csv", action="store_true", help="print CSV, separated by semicolons")
    add("--skip-print", action="store_true", help="print no tables")
    add("--simple-output", action="store_true", help="print no summary")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="TritonBench's CSV; for a .json file, Helion's dashboard records",
    )
    add("--append-to-output", action="store_true", help="keep the dashboard records that are there")
    add("--output-json", type=Path, metavar="FILE", help="TritonBench's JSON")
    add("--output-dir", type=Path, metavar="FOLDER", help="OP.json for each, or with --csv OP.csv")
    add("--results", type=Path, metavar="FILE", help="save rows here, and skip those that it has")
    add("--commit", help="record this commit, in a copy of the source that has no Git history")
    add(
        "--merge",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="measure nothing: print these results files, and add them to --results",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser.add_argument_group("what to run"))
    _add_method(parser.add_argument_group("how to run it"))
    _add_output(parser.add_argument_group("what to write"))
