"""What word processors and web pages put in the place of plain blanks, quotes and dashes."""

import logging
from collections.abc import Sequence

from alf_like.data.sources._rows import Row

_log = logging.getLogger(__name__)

_STAND_INS = {" ": "\u00a0\u202f", "'": "\u2018\u2019", '"': "\u201c\u201d", "-": "\u2013\u2014"}
_PLAIN = str.maketrans({mark: plain for plain, marks in _STAND_INS.items() for mark in marks})


def made_plain(text: str) -> str:
    return text if text.isascii() else text.translate(_PLAIN)


def texts_of(rows: Sequence[Row], source: object, plain_punctuation: bool | None) -> list[str]:
    """A tokenizer tells the two kinds apart, so a table that has such marks needs a choice."""
    if plain_punctuation:
        return [made_plain(row.cells[0]) for row in rows]
    marked = [row.line for row in rows if made_plain(row.cells[0]) != row.cells[0]]
    if marked and plain_punctuation is None:
        _log.warning(
            "%s has no-break spaces, curly quotes or long dashes in %d texts, the first on line "
            "%d. They are kept. text_table.plain_punctuation = True replaces them with plain ones, "
            "and False keeps them without this warning.",
            source,
            len(marked),
            marked[0],
        )
    return [row.cells[0] for row in rows]
