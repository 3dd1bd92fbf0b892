"""A confusion matrix, as a picture and as text for TensorBoard."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from alf_like.core import summary

_Array = np.ndarray[Any, Any]

MOST_CLASSES = 1000
_MOST_LABELLED = 30
_CELL, _MARGIN, _NAME_LENGTH = 34, 112, 16
_BLUE = np.array([8, 48, 107])


def summarize_confusion(tag: str, counts: _Array, names: Sequence[str]) -> None:
    """`counts[i, j]` samples of class i were taken for class j."""
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    # The root makes a rare mistake visible.
    colours = (255 + np.sqrt(shares)[..., None] * (_BLUE - 255)).astype(np.uint8)
    if len(names) > _MOST_LABELLED:
        summary.image(tag, colours)
        return
    summary.image(tag, _labelled(colours, counts, names))
    rows = [["true \\ predicted", *names], *([n, *map(str, r)] for n, r in zip(names, counts))]
    widths = [max(map(len, column)) for column in zip(*rows)]
    summary.text(f"{tag}_counts", "\n".join("  ".join(map(str.rjust, r, widths)) for r in rows))


def _labelled(colours: _Array, counts: _Array, names: Sequence[str]) -> _Array:
    side = _CELL * len(names)
    picture = Image.new("RGB", (_MARGIN + side,) * 2, "white")
    picture.paste(_names(names, "rm", _MARGIN - 6), (0, _MARGIN))
    picture.paste(_names(names, "lm", 6).rotate(90, expand=True), (_MARGIN, 0))
    cells = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
    picture.paste(cells, (_MARGIN, _MARGIN))
    pen = ImageDraw.Draw(picture)
    pen.text((6, _MARGIN - 40), "rows: true\ncolumns: predicted", "grey")
    for row, column in np.argwhere(counts):
        ink = "white" if colours[row, column, 0] < 128 else "black"
        centre = (_MARGIN + (column + 0.5) * _CELL, _MARGIN + (row + 0.5) * _CELL)
        pen.text(centre, str(counts[row, column]), ink, anchor="mm")
    return np.asarray(picture)


def _names(names: Sequence[str], anchor: str, x: int) -> Image.Image:
    strip = Image.new("RGB", (_MARGIN, _CELL * len(names)), "white")
    for row, name in enumerate(names):
        text = " ".join(name.split())[:_NAME_LENGTH]
        ImageDraw.Draw(strip).text((x, (row + 0.5) * _CELL), text, "black", anchor=anchor)
    return strip
