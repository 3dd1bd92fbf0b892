"""Fills the marked blocks of README.md and docs/ from the stored results.

A block lies between the lines `<!-- results: ITEMS -->` and `<!-- end -->`. The items are:

    SUITE        The suite's findings, in words.
    SUITE.TABLE  One of its tables. A table of `other` that has only findings is put as words.
    examples     The table of examples. The page's own first two columns stay.
    scoreboard   The table of the long examples in examples/baselines/. `seeds` is for the others.
    fastest      The README's table of the fastest peer on each workload.

Commas separate items, and each is given with its command and processor. A page shows a figure once,
from the processor that measured it last. Only the speeds beside the peers come from every
processor, since they differ so much between makers.
"""

import dataclasses
import re
import statistics
import textwrap
from collections.abc import Callable
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import store
from benchmarks.harness.processes import ROOT, Failure
from benchmarks.harness.store import UNKNOWN, Result
from benchmarks.harness.tables import Row, Table, Tables, column, figures, markdown, number, span
from benchmarks.workloads import scoreboard

BLOCK = re.compile(r"(?ms)^(<!-- results: ([^\n]+?) -->\n)(.*?)^(?=<!-- end -->)")
WIDTH = 100
MOST_IN_A_PARAGRAPH = 2  # Findings. More are put as a list.
ON_EVERY_PROCESSOR = ("speed.training", "whole_loop.races")
SB3_WORKLOADS = ("`ppo`", "`dqn`", "`sac_small`", "`sac_large`")
SB3_RATIOS = ("Compiled / SB3", "Compiled / SBX")


@dataclasses.dataclass
class Piece:
    """What an item puts on a page, and the command and processor that it comes from."""

    rows: list[Row]
    findings: list[str]
    source: str


def every_page() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def filled(text: str) -> str:
    return BLOCK.sub(lambda match: f"{match[1]}{block(match[2], match[3])}\n", text)


def block(items: str, old: str) -> str:
    if items == "examples":
        return examples(old)
    if items in SPECIAL:
        return SPECIAL[items]()
    pieces = [piece for item in items.split(",") for piece in pieces_of(item.strip())]
    tables = [markdown(piece.rows) for piece in pieces if piece.rows]
    return "\n\n".join([*tables, words(pieces)])


def words(pieces: list[Piece]) -> str:
    """A paragraph for each source, which it names at its end. Several paragraphs make a list."""
    by_source: dict[str, list[str]] = {}
    for piece in pieces:
        by_source.setdefault(piece.source, []).extend(piece.findings)
    paragraphs = [
        " ".join([*findings, f"From {source}."]) if findings else f"The table is from {source}."
        for source, findings in by_source.items()
    ]
    if len(paragraphs) > 1:
        return bullets(paragraphs)
    [(source, findings)] = by_source.items()
    if len(findings) > MOST_IN_A_PARAGRAPH:
        return f"{bullets(findings)}\n\nFrom {source}."
    return wrapped(paragraphs[0])


def bullets(texts: list[str]) -> str:
    return "\n".join(wrapped(f"- {text}", "  ") for text in texts)


def wrapped(text: str, indent: str = "") -> str:
    """A line never breaks inside code or short brackets."""
    joined = re.sub(r"`.*?`|\([^()]{,20}\)", lambda whole: whole[0].replace(" ", "\0"), text)
    options = {"subsequent_indent": indent, "break_on_hyphens": False, "break_long_words": False}
    return textwrap.fill(joined, WIDTH, **options).replace("\0", " ")


def findings_of(name: str, tables: Tables) -> list[str]:
    return getattr(suites.load(name), "findings", lambda _: [])(tables)


def by_processor(results: list[Result]) -> dict[str, Tables]:
    """In the order of the processors' names. Rows of tables with one name are put together."""
    merged: dict[str, Tables] = {}
    for result in sorted(results, key=lambda result: result["processor"]):
        for name, rows in result["tables"].items():
            merged.setdefault(result["processor"], {}).setdefault(name, []).extend(rows)
    return merged


def newest(results: list[Result]) -> dict[str, Tables]:
    """As `by_processor`, but each table is only under the processor that measured it last."""
    last = {name: result["processor"] for result in results for name in result["tables"]}
    return {
        processor: {name: rows for name, rows in tables.items() if last[name] == processor}
        for processor, tables in by_processor(results).items()
        if processor in last.values()
    }


def pieces_of(item: str) -> list[Piece]:
    name, _, table = item.partition(".")
    results = [result for result in store.read(name) if not table or table in result["tables"]]
    if not results or not (table or name in suites.NAMES):
        raise Failure(f"benchmarks/results/{name}.json has no {table or 'findings'} for the docs.")
    command, processor = results[-1]["command"], results[-1]["processor"]
    if not table:
        return [
            Piece([], findings, origin(command, processor))
            for processor, tables in newest(results).items()
            if (findings := findings_of(name, tables))
        ]
    if item in ON_EVERY_PROCESSOR:
        rows = [
            {"Processor": "" if place else processor} | row
            for processor, tables in by_processor(results).items()
            for place, row in enumerate(tables[table])
        ]
        return [Piece(rows, [], f"`{command}`")]
    rows = by_processor(results)[processor][table]
    if list(rows[0]) == ["Finding"]:
        return [Piece([], column(rows, "Finding"), origin(command, processor))]
    return [Piece(rows, [], origin(command, processor))]


def origin(command: str, processor: str) -> str:
    how = "runs outside the suites" if command == UNKNOWN else f"`{command}`"
    return f"{how} on {processor.replace(UNKNOWN, 'an unrecorded processor')}"


def examples(old: str) -> str:
    """Its rows come from the scoreboard, the `examples` suite and those of the slow examples."""
    results = [result for name in store.names() for result in store.read(name)]
    known = {row["Example"]: row for r in results for row in r["tables"].get("examples", [])}
    for entry in scoreboard.ENTRIES.values():
        if entry.is_usual_task and (stored := entry.stored()):
            score = short(statistics.median(entry.scores(stored))) + "%" * ("acc" in entry.metric)
            cells = {"Last evaluation": score, "Seconds": f"{60 * stored['core_minutes']:,.0f}"}
            known[f"`{entry.example}`"] = cells
    lines = [line for line in old.splitlines() if line.startswith("|")][2:]
    rows = []
    for line in lines:
        example, shows = (cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:3])
        found = known.get(example, {"Last evaluation": "not measured", "Seconds": ""})
        rows.append({"Example": example, "Shows": shows} | found)
    return markdown(rows)


def fastest() -> str:
    """Its ratios keep both decimals, so that a narrow loss is not rounded to a draw."""
    rows: dict[tuple[str, str], Row] = {}

    def add(workload: str, environment: str, processor: str, ratio: str, peer: str) -> None:
        row = {"Workload": workload, "Environment": environment}
        row = rows.setdefault((workload, environment), row)
        row[f"On {processor.split()[0]}"] = f"{figures(ratio)[0]} x {peer}"

    for processor, tables in by_processor(store.read("whole_loop")).items():
        for row in tables["races"]:
            add(row["Workload"], row["Environment"], processor, row["Times as fast"], row["Peer"])
    num_races = len(rows)
    for processor, tables in by_processor(store.read("speed")).items():
        ratios = {row["Figure"]: row for row in tables["training"]}
        for workload in SB3_WORKLOADS:
            figure = min(SB3_RATIOS, key=lambda figure: number(ratios[figure][workload]))
            add(workload, "Gymnasium", processor, ratios[figure][workload], figure.split()[-1])
    note = (
        f"The first {num_races} rows are from `python -m benchmarks whole_loop`. The others, on "
        "which only Stable-Baselines3 (SB3) and SBX were raced, are from "
        "`python -m benchmarks speed`."
    )
    return f"{markdown(list(rows.values()))}\n\n{wrapped(note)}"


def scores(entries: list[scoreboard.Entry], header: list[str], cells: Callable[..., list]) -> str:
    """`cells` gives the middle of a row, from an entry, its file's contents and its scores."""
    rows, processors = [], set()
    for entry in entries:
        row = [*[""] * (len(header) - 1), "not measured", "", ""]
        if stored := entry.stored():
            seeds = [run["seed"] for run in stored["runs"]]
            middle = cells(entry, stored, entry.scores(stored))
            row = [*middle, span(map(str, seeds)), f"{stored['core_minutes']:.1f}"]
            processors.add(stored["processor"])
        rows.append([f"`{entry.example}`", *row])
    table = Table("scores", ["Example", *header, "Seeds", "Core-minutes"], rows)
    source = origin("python -m benchmarks scoreboard", " and ".join(sorted(processors)))
    return f"{markdown(table.rows)}\n\n{wrapped(f'From {source}.')}"


def short(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.{1 + (abs(score) <= 1)}f}"


def long_scores() -> str:
    def cells(entry: scoreboard.Entry, stored: Result, found: list[float]) -> list[str]:
        published = f"{entry.published:,} ({entry.source})"
        each = f" ({', '.join(map(short, found))})" * (len(found) > 1)
        median = short(statistics.median(found)) + each
        return [stored["task"], published, f"{entry.target:,}", median]

    return scores(scoreboard.LONG, ["Task", "Published", "Target", "Median (each seed)"], cells)


def short_scores() -> str:
    def cells(entry: scoreboard.Entry, stored: Result, found: list[float]) -> list[str]:
        reaching = f"{entry.num_reaching(stored)} of {len(found)}"
        return [entry.target, short(statistics.median(found)), short(min(found)), reaching]

    return scores(scoreboard.SHORT, ["Target", "Median", "Lowest", "Reach the target"], cells)


SPECIAL = {"fastest": fastest, "scoreboard": long_scores, "seeds": short_scores}
