"""Runs a suite of benchmarks, shows its stored results, or fills the docs from them."""

import argparse
import shlex
import sys
import textwrap
import time

from benchmarks import suites
from benchmarks.harness import pages, store
from benchmarks.harness.options import PEERS
from benchmarks.harness.processes import Failure
from benchmarks.harness.tables import Table, markdown

COMMAND = "python -m benchmarks"
USAGE = f"""\
{COMMAND} SUITE          Run it, and store the result in benchmarks/results/.
{COMMAND} SUITE --quick  A tiny trial, which only shows that the suite works.
{COMMAND} SUITE --help   Its method, targets and options.
{COMMAND} show SUITE     All its stored figures, and where and when they were measured.
{COMMAND} docs           Fill the docs' tables and picture from the stored figures.

A run with other options than the defaults is a trial: it goes to runs/benchmarks/, and leaves the
stored figures alone. A suite exits with 1 if it misses a target. Timings need an idle machine.
The times below are estimates. `pip install -c constraints.txt -e ".[dev,benchmark]"` installs every
extra. A suite that needs another package for its data says how to install it."""
# These say where things are, and do not change what is measured.
PLACES = {"root_dir", *(f"{peer}_python" for peer in PEERS)}


def listing() -> str:
    lines = [USAGE]
    for group, names in suites.GROUPS.items():
        lines += ["", f"{group}:"]
        for name in names:
            suite = suites.load(name)
            words = f"{suite.__doc__.splitlines()[0]} Takes {suite.TAKES}. Needs {suite.NEEDS}."
            indents = {"initial_indent": f"  {name:18}", "subsequent_indent": " " * 20}
            lines.append(textwrap.fill(words, 100, **indents))
    return "\n".join(lines)


def parse(name: str, arguments: list[str]) -> tuple[argparse.Namespace, bool]:
    """A suite's options, and whether they are the ones that its published figures have."""
    suite = suites.load(name)
    parser = argparse.ArgumentParser(
        f"{COMMAND} {name}",
        description=suite.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--quick", action="store_true", help="a tiny trial")
    suite.add_options(parser)
    options = parser.parse_args(arguments)
    changed = {key for key, value in vars(options).items() if value != parser.get_default(key)}
    if options.quick:
        parser.set_defaults(**suite.QUICK)
        options = parser.parse_args(arguments)
    return options, getattr(suite, "IS_PUBLISHED", True) and changed <= PLACES


def run(name: str, arguments: list[str]) -> int:
    options, is_published = parse(name, arguments)
    command = f"{COMMAND} {name} {'' if is_published else shlex.join(arguments)}".strip()
    result, misses, start = store.new_result(command), [], time.monotonic()
    # A tiny trial is too short to reach a speed or a score, but a check must hold at any size.
    has_targets = not options.quick or suites.NAMES[name] == "checks"
    try:
        for item in suites.load(name).run(options):
            if isinstance(item, Table):
                result["tables"][item.name] = item.rows
                print(f"\n{markdown(item.rows)}", flush=True)
            elif has_targets:
                misses.append(item)
    finally:  # What a long run has measured before it fails is too slow to lose.
        result |= {"missed": misses, "minutes": round((time.monotonic() - start) / 60, 1)}
        if result["tables"]:
            path = store.keep_trial(name, result)
            print(f"\nThis run's figures are in {path}.")
    if is_published:
        print(f"They are stored in {store.publish(name, result)}. Now run `{COMMAND} docs`.")
    for finding in pages.findings_of(name, result["tables"]):
        print(f"\n{textwrap.fill(finding, 100)}")
    for miss in misses:
        print(f"Missed: {miss}.")
    return int(bool(misses))


def show(name: str) -> None:
    for result in store.read(name):
        print(f"\n{store.describe(result)}")
        for table, rows in result["tables"].items():
            print(f"\n{table}:\n{markdown(rows)}")


def write_docs() -> None:
    from benchmarks.harness import picture  # It needs matplotlib.

    for page in pages.every_page():
        if (text := pages.filled(old := page.read_text("utf-8"))) != old:
            page.write_text(text, "utf-8")
            print(f"Filled {page}.")
    print(f"Drew {picture.draw()} and {picture.draw_scoreboard()}.")


def main(arguments: list[str]) -> int:
    match arguments:
        case [] | ["list" | "--help" | "-h"]:
            print(listing())
        case ["docs"]:
            write_docs()
        case ["show", name] if name in store.names():
            show(name)
        case ["show", *_]:
            raise Failure(f"`show` takes one of {', '.join(store.names())}.")
        case [name, *options] if name in suites.NAMES:
            return run(name, options)
        case _:
            raise Failure(f"there is no suite `{shlex.join(arguments)}`. `{COMMAND}` lists them.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except Failure as failure:
        print(f"Error: {failure}", file=sys.stderr)
        sys.exit(2)
