"""Tables of figures. A row is a dictionary of cells, and a cell is text, as the docs show it."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, str]
Tables = dict[str, list[Row]]
Runs = Sequence[dict[str, Any]]


class Table:
    """What a suite yields. The docs ask for it by its name."""

    def __init__(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.name = name
        self.rows = [dict(zip(header, map(str, row), strict=True)) for row in rows]


class ExampleRows(Table):
    """A suite's part of the table of examples."""

    def __init__(self, rows: Iterable[Sequence[object]]) -> None:
        super().__init__("examples", ["Example", "Last evaluation", "Seconds"], rows)


def markdown(rows: Sequence[Row]) -> str:
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = [header, ["---"] * len(header), *([row.get(c, "") for c in header] for row in rows)]
    return "\n".join("|" + "".join(f" {c} |" if c else " |" for c in line) for line in lines)


def median(runs: Runs, name: str = "steps_per_second") -> float:
    return statistics.median(run[name] for run in runs)


class Ratio:
    """Of the medians of two lists of runs. `low` and `high` are of single rounds."""

    def __init__(self, ours: Runs, theirs: Runs, name: str = "steps_per_second") -> None:
        rounds = [a[name] / b[name] for a, b in zip(ours, theirs)]
        self.value = median(ours, name) / median(theirs, name)
        self.low, self.high = min(rounds), max(rounds)

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def by_seed(runs: Runs, name: str, layout: str) -> str:
    return " / ".join(format(run[name], layout) for run in runs)


def figures(cell: str) -> list[str]:
    """The numbers in a cell, as they are written."""
    return re.findall(r"-?\d(?:[\d,]*\d)?(?:\.\d+)?%?", cell)


def number(cell: str) -> float:
    """The first number in a cell."""
    return float(figures(cell)[0].replace(",", "").rstrip("%"))


def span(cells: Iterable[str]) -> str:
    """From the lowest to the highest number in the cells, leaving out those in brackets."""
    ordered = sorted((f for cell in cells for f in figures(cell.partition("(")[0])), key=number)
    return " to ".join(dict.fromkeys(ordered[:1] + ordered[-1:]))


def column(rows: Sequence[Row], name: str) -> list[str]:
    return [row[name] for row in rows]


def grouped(rows: Sequence[Row], by: str, name: str) -> dict[str, list[str]]:
    """The cells of one column, for each value of another."""
    return {key: [row[name] for row in rows if row[by] == key] for key in column(rows, by)}


def sentences(tables: Tables, **templates: str) -> list[str]:
    """Each template, filled with the cells of each row of the table that has its name."""
    return [
        template.format_map(row)
        for name, template in templates.items()
        for row in tables.get(name, [])
    ]
