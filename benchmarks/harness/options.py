"""The command-line options that several suites have."""

import argparse
import shutil
from collections.abc import Collection
from pathlib import Path

from benchmarks.harness.processes import ROOT, Failure

Parser = argparse.ArgumentParser
PEERS = ("sbx", "rltools", "rejax", "d3rlpy")  # Each has an environment of its own.


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_subset(parser: Parser, flag: str, names: Collection[str]) -> None:
    """A flag that picks some of `names`. By default all run."""
    parser.add_argument(flag, nargs="+", choices=names, default=list(names))


def add_repeats(parser: Parser, default: int = 3) -> None:
    parser.add_argument("--repeats", type=count, default=default, help="rounds")


def add_seconds(parser: Parser, default: float = 5) -> None:
    parser.add_argument("--seconds", type=float, default=default, help="the least to time in a run")


def add_jobs(parser: Parser, default: int = 1) -> None:
    parser.add_argument("--jobs", type=count, default=default, help="runs at a time")


def add_seeds(parser: Parser) -> None:
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of the suite's own")


def add_bindings(parser: Parser) -> None:
    parser.add_argument("--gin_param", action="append", default=[], help="for every alf_like run")


def add_root_dir(parser: Parser) -> None:
    words = "keep each finished run here, so that the same command continues after a break"
    parser.add_argument("--root_dir", type=Path, help=words)


def add_clock(parser: Parser) -> None:
    words = "cpu_seconds suits a busy machine"
    parser.add_argument(
        "--clock", choices=["seconds", "cpu_seconds"], default="seconds", help=words
    )


def add_python(parser: Parser, peer: str) -> None:
    default = str(ROOT / f".venv-{peer}/bin/python")
    parser.add_argument(f"--{peer}_python", default=default, help=f"by default of `make {peer}`")


def python_of(peer: str, options: argparse.Namespace) -> str:
    """The interpreter of a peer's own environment."""
    python = getattr(options, f"{peer}_python")
    if not shutil.which(python):
        raise Failure(f"there is no {python}. Run `make {peer}`, or give --{peer}_python.")
    return python
