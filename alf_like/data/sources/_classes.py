"""From labels as people spell them to numbered classes."""

import collections
import decimal
import logging
import re
import unicodedata
from collections.abc import Sequence

from alf_like.core.errors import _suggest
from alf_like.data.sources._rows import Row
from alf_like.data.sources._text_file import TextFile

_MAX_CLASSES = 10_000
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|\d+,\d\d?)")
_ZERO_DECIMALS = re.compile(r"^(-?\d+)(\.0+|,00?)$")


def _identity(label: str) -> str | decimal.Decimal:
    """What all spellings of a label share."""
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    folded = folded.rstrip(".") or folded
    return decimal.Decimal(folded.replace(",", ".")) if _NUMBER.fullmatch(folded) else folded


def class_names(file: TextFile, rows: Sequence[Row]) -> tuple[str, ...]:
    """The commonest spelling of each label, sorted. A row's label is its last cell."""
    counts = collections.Counter(row.cells[-1] for row in rows)
    spellings = collections.defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings[_identity(label)].append(label)
    remedy = "Check that text_table.label_column names the column of classes."
    if len(spellings) == 1:
        cause = f"every row from here on has the label {rows[0].cells[-1][:40]!r}"
        raise file.error(rows[0].line, f"{cause}, and a classifier needs two classes. {remedy}")
    if len(spellings) > _MAX_CLASSES:
        cause = f"there are {len(spellings):,} different labels, and the limit is {_MAX_CLASSES:,}."
        raise file.error(None, f"{cause} {remedy}", "label_column")
    for group in spellings.values():
        if len(group) > 1:
            logging.getLogger(__name__).warning(
                "%s: the labels %s count as one class.", file.path, ", ".join(map(repr, group))
            )
    return tuple(sorted(_ZERO_DECIMALS.sub(r"\1", group[0]) for group in spellings.values()))


def class_numbers(file: TextFile, rows: Sequence[Row], names: Sequence[str]) -> list[int]:
    """The place of each row's label in `names`."""
    places = {_identity(name): place for place, name in enumerate(names)}
    numbers = {label: places.get(_identity(label), -1) for label in {r.cells[-1] for r in rows}}
    for line, (*_, label) in rows:
        if numbers[label] < 0:
            cause = f"no training row has the label {label[:40]!r}.{_suggest(label, names)}"
            raise file.error(line, f"{cause} Correct it, or add such rows to text_table.path.")
    return [numbers[row.cells[-1]] for row in rows]
