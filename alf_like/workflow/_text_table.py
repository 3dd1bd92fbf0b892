"""Tables for a terminal."""

import math
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def shortened(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 3]}..."


def number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [
        [number(c) if isinstance(c, float) else printable(str(c)) for c in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
