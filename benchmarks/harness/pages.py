"""Fills the marked blocks of README.md and docs/ from the stored results.

A block lies between the lines `<!-- results: ITEMS -->` and `<!-- end -->`. The items are:

    SUITE        The suite's summary in words, with its command and processor.
    SUITE.TABLE  That table as well. A table of `other` that has only findings is put as words.
    examples     The table of examples. The page's own first two columns stay.
    headline     The README's table of speeds.

Commas separate items. Their tables come first, and then their words, as a list.
"""

import decimal
import re
import textwrap
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import store
from benchmarks.harness.processes import ROOT, Failure
from benchmarks.harness.store import UNKNOWN, Result
from benchmarks.harness.tables import Row, Tables, figures, markdown

BLOCK = re.compile(r"(?ms)^(<!-- results: ([^\n]+?) -->\n)(.*?)^(?=<!-- end -->)")
WIDTH = 120
HEADLINE_COLUMNS = {
    "`ppo`": "PPO",
    "`dqn`": "DQN",
    "`sac_small`": "SAC, small",
    "`sac_large`": "SAC, large",
}
HEADLINE_ROWS = {"Compiled / SB3": "Stable-Baselines3", "Compiled / SBX": "SBX, its JAX port"}


def every_page() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(text: str) -> str:
    return BLOCK.sub(lambda match: f"{match[1]}{block(match[2], match[3])}\n", text)


def block(items: str, old: str) -> str:
    if items == "examples":
        return examples(old)
    if items == "headline":
        return headline()
    pieces = [piece(*item.strip().split(".", 1)) for item in items.split(",")]
    tables, texts = [markdown(rows) for rows, _ in pieces if rows], [text for _, text in pieces]
    lines = [wrapped(f"- {text}", "  ") for text in texts] if texts[1:] else [wrapped(texts[0])]
    return "\n\n".join([*tables, "\n".join(lines)])


def wrapped(words: str, indent: str = "") -> str:
    """A line never breaks inside code."""
    joined = re.sub(r"`.*?`", lambda code: code[0].replace(" ", "\0"), words)
    options = {"subsequent_indent": indent, "break_on_hyphens": False, "break_long_words": False}
    return textwrap.fill(joined, WIDTH, **options).replace("\0", " ")


def summary(name: str, tables: Tables) -> str:
    return getattr(suites.load(name), "summary", lambda _: "")(tables)


def by_processor(results: list[Result]) -> dict[str, Tables]:
    merged: dict[str, Tables] = {}
    for result in results:
        for name, rows in result["tables"].items():
            merged.setdefault(result["processor"], {}).setdefault(name, []).extend(rows)
    return merged


def piece(name: str, table: str | None = None) -> tuple[list[Row], str]:
    """An item's rows, and the words below them."""
    results = store.read(name)
    if name not in suites.NAMES:
        results = [result for result in results if table in result["tables"]]
    if not any(table is None or table in result["tables"] for result in results):
        raise Failure(f"benchmarks/results/{name}.json has no {table or 'result'} for the docs.")
    rows, words, measured = [], [], by_processor(results)
    is_mixed = sum(table in tables for tables in measured.values()) > 1
    for processor, tables in measured.items():
        rows += [{"Processor": processor} | r if is_mixed else r for r in tables.get(table, [])]
        if name in suites.NAMES and (said := summary(name, tables)):
            words.append(f"On {processor}: {said}" if len(measured) > 1 else said)
    if rows and list(rows[0]) == ["Finding"]:
        rows, words = [], [row["Finding"] for row in rows]
    return rows, " ".join([*words, origin(results)])


def origin(results: list[Result]) -> str:
    """The command and the processors, and the commit where it is known."""
    places = {}
    for result in results:
        processor = result["processor"].replace(UNKNOWN, "an unrecorded processor")
        commit = f" at commit {result['commit']}" * (result["commit"] != UNKNOWN)
        places[f"on {processor}{commit}"] = None
    command = results[-1]["command"]
    how = "Measured without a suite" if command == UNKNOWN else f"From `{command}`"
    return f"{how} {', and '.join(places)}."


def examples(old: str) -> str:
    """The `examples` suite has most rows. The slow examples' come from the suites that run them."""
    results = [result for name in store.names() for result in store.read(name)]
    known = {row["Example"]: row for r in results for row in r["tables"].get("examples", [])}
    lines = [line for line in old.splitlines() if line.startswith("|")][2:]
    rows = []
    for line in lines:
        example, shows = (cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:3])
        found = known.get(example, {"Last evaluation": "not measured", "Seconds": ""})
        rows.append({"Example": example, "Shows": shows} | found)
    return f"{markdown(rows)}\n\n{wrapped(origin(store.read('examples')[-1:]))}"


def headline() -> str:
    def rounded(cell: str) -> str:
        return str(
            decimal.Decimal(figures(cell)[0]).quantize(decimal.Decimal("0.1"), "ROUND_HALF_UP")
        )

    rows = [
        {"Times as fast as": peer, "On one core of": processor}
        | {title: rounded(row[workload]) for workload, title in HEADLINE_COLUMNS.items()}
        for figure, peer in HEADLINE_ROWS.items()
        for processor, tables in by_processor(store.read("speed")).items()
        for row in tables["training"]
        if row["Figure"] == figure
    ]
    return markdown(rows)
