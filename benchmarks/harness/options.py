"""The command-line options that several suites have."""

import argparse
import shutil
from collections.abc import Collection
from pathlib import Path

from benchmarks.harness.processes import ROOT, Failure

Parser = argparse.ArgumentParser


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


def add_sbx_python(parser: Parser) -> None:
    default = str(ROOT / ".venv-sbx/bin/python")
    parser.add_argument("--sbx_python", default=default, help="by default that of `make sbx`")


def require_sbx(options: argparse.Namespace) -> None:
    if not shutil.which(options.sbx_python):
        raise Failure(f"there is no {options.sbx_python}. Run `make sbx`, or give --sbx_python.")
