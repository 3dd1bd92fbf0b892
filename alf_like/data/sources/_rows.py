"""The cells of chosen columns, from CSV, TSV or JSON Lines."""

import csv
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from alf_like.core.errors import ConfigError, _suggest
from alf_like.data.sources._text_file import TextFile

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20
_QUOTING = 'Put a text that holds the separator or a " in quotes, and write each " inside as "".'

Columns = Mapping[str, str]  # The name of each column, by the parameter that gave it.


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(file: TextFile, columns: Columns, delimiter: str | None) -> list[Row]:
    """Each row's cells in `columns`, without surrounding blanks. None of them is empty."""
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(
            f"text_table.delimiter must be one character, such as ';' or '\\t', not {delimiter!r}.",
            "text_table.delimiter",
        )
    lines = file.lines()
    first = next((line.strip() for line in lines if line.strip()), "")
    if not first:
        raise file.error(None, "the file is empty.")
    is_json = file.suffix in (".jsonl", ".ndjson", ".json") or first.startswith('{"')
    usual_limit = csv.field_size_limit(2**31 - 1)  # A cell may have any length.
    try:
        if is_json:
            rows = list(_json_rows(file, lines, columns))
        else:
            rows = list(_delimited_rows(file, lines, columns, delimiter))
    finally:
        csv.field_size_limit(usual_limit)
    if not rows:
        raise file.error(None, "there are no rows below the header.")
    for line, cells in rows:
        if not all(cells):
            name = list(columns.values())[cells.index("")]
            raise file.error(line, f"'{name}' is empty. Fill it in, or remove the row.")
    return rows


def _matches(name: str, names: Sequence[str]) -> list[int]:
    """The places of `name` as it is spelled or, failing that, in any letter case."""
    return [i for i, other in enumerate(names) if other == name] or [
        i for i, other in enumerate(names) if other.strip().casefold() == name.strip().casefold()
    ]


def _places(file: TextFile, line: int, names: Sequence[str], columns: Columns) -> list[int]:
    places: list[int] = []
    for parameter, name in columns.items():
        found = _matches(name, names)
        if not found:
            shown = ", ".join(repr(other[:40]) for other in names[:20])
            hint = "" if len(names) > 1 else ", or text_table.delimiter to what separates them"
            cause = f"there is no column '{name}', only {shown}.{_suggest(name, names)}"
            remedy = f"Set text_table.{parameter} to a column's name{hint}."
            raise file.error(line, f"{cause} {remedy}", parameter)
        if len(found) > 1:
            raise file.error(line, f"{len(found)} columns are named '{name}'. Rename the others.")
        if found[0] in places:
            cause = f"'{name}' is both the text and the label."
            raise file.error(line, f"{cause} Set text_table.{parameter} to another.", parameter)
        places += found
    return places


def _json_rows(file: TextFile, lines: Sequence[str], columns: Columns) -> Iterator[Row]:
    decoder = json.JSONDecoder(
        object_pairs_hook=tuple,  # A dictionary would hide a key that comes twice.
        parse_int=str,
        parse_float=str,
        parse_constant=lambda _: None,
        strict=False,
    )
    remedy = "JSON Lines has one whole {...} on each line."
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            pairs = decoder.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise file.error(number, f"this is not JSON ({cause}). {remedy}") from None
        if not isinstance(pairs, tuple):
            raise file.error(number, f"this is no JSON object. {remedy}")
        if pairs:
            places = _places(file, number, [key for key, _ in pairs], columns)
            yield Row(number, [_json_cell(file, number, *pairs[place]) for place in places])


def _json_cell(file: TextFile, line: int, key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        raise file.error(line, f"'{key}' is a list or an object. Give one text or number.")
    cell = json.dumps(value) if isinstance(value, bool) else value or ""
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        cause = f"'{key}' holds half of a character, {cell[error.start]!a}."
        raise file.error(line, f"{cause} Remove it.") from None
    return cell.replace("\r\n", "\n").strip()


def _delimited_rows(
    file: TextFile, lines: Sequence[str], columns: Columns, delimiter: str | None
) -> Iterator[Row]:
    usual = "\t" if file.suffix == ".tsv" else ","
    end, delimiter, header = _header(lines, columns, delimiter or usual + _DELIMITERS)
    places = _places(file, end, header, columns)
    width = len(header)
    while end < len(lines):
        line = end + 1
        cells, end = _record(file, lines, end, delimiter, width)
        # Files that were joined repeat the header.
        if not any(cells) or (width > 1 and cells[:width] == header):
            continue
        if len(cells) < width or any(cells[width:]):
            cause = f"the header has {width} cells and this row has {len(cells)}."
            remedy = _QUOTING if len(cells) > width else "Complete the row, or remove it."
            raise file.error(line, f"{cause} {remedy}")
        yield Row(line, [cells[place] for place in places])


def _header(lines: Sequence[str], columns: Columns, delimiters: str) -> tuple[int, str, list[str]]:
    """The number, delimiter and cells of the first line that names the most of `columns`."""
    candidates = []
    filled = (pair for pair in enumerate(lines, 1) if pair[1].strip())
    widest = 0
    for number, line in itertools.islice(filled, _HEADER_WITHIN):
        above = widest
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in cells]
            while len(cells) > 1 and not cells[-1]:
                cells.pop()
            named = sum(bool(_matches(name, cells)) for name in columns.values())
            # One name alone, below rows that are as wide, is likelier a text than a header.
            if named == 1 and len(cells) <= above:
                named = 0
            widest = max(widest, len(cells) if any(cells) else 0)
            candidates.append(((named, not named and len(cells) > 1), (number, delimiter, cells)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _record(
    file: TextFile, lines: Sequence[str], start: int, delimiter: str, width: int
) -> tuple[list[str], int]:
    """The cells of the row that starts at `lines[start]`, and the index of the next."""
    plain = [cell.strip() for cell in lines[start].split(delimiter)]
    if '"' not in lines[start]:
        return plain, start + 1
    rest = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    # Many TSV files know no quoting, so that a quote mark there may be part of the text.
    may_be_plain = delimiter == "\t" and len(plain) >= width and not any(plain[width:])
    try:
        cells = [cell.strip() for cell in next(reader)]
    except csv.Error:
        if may_be_plain:
            return plain, start + 1
        cause = "a quote is not closed at the end of its cell."
        raise file.error(start + 1, f"{cause} {_QUOTING}") from None
    end = start + reader.line_num
    swallows_rows = any(line.count("\t") + 1 >= width for line in lines[start + 1 : end])
    if may_be_plain and swallows_rows and width == 1:
        cause = f"the lines up to {end} may be one quoted text or several texts."
        raise file.error(start + 1, f"{cause} Save the file as CSV or JSON Lines.")
    if may_be_plain and (swallows_rows or len(cells) < width):
        return plain, start + 1
    return cells, end
