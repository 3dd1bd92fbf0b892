"""Writes CSV that is safe to open in a spreadsheet, to stdout or to a file that appears whole."""

import codecs
import contextlib
import csv
import io
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from alf_like.core.errors import ConfigError
from alf_like.workflow._output import appearing_whole

_FORMULA_STARTS = (*"=+-@", *"\uff1d\uff0b\uff0d\uff20")  # Some locales take the wide ones too.


def _inert(cell: str | float) -> str | float:
    if not isinstance(cell, str):
        return cell
    rest = cell.lstrip()
    blanks = cell[: len(cell) - len(rest)]
    is_formula = rest.startswith(_FORMULA_STARTS) or "\t" in blanks or "\r" in blanks
    return f"'{cell}" if is_formula else cell


def csv_bytes(rows: Iterable[Sequence[str | float]]) -> bytes:
    """Every text is quoted, because many spreadsheets split at semicolons or tabs as well."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def write_csv(name: str | None, pieces: Iterable[bytes], is_ascii: bool) -> None:
    """Write to `--output`, which is opened before the first piece is asked for, or to stdout.

    A file that is not ASCII gets the byte-order mark by which Excel knows UTF-8.
    """
    mark = b"" if is_ascii else codecs.BOM_UTF8
    path = Path(os.path.expanduser(name or ""))
    try:
        if name is None:
            _stream(sys.stdout.buffer, mark, pieces)
        elif name.endswith(os.sep) or path.is_dir():
            raise ConfigError(f"--output takes a file name such as predictions.csv, not {name!r}.")
        elif path.exists() and not path.is_file():
            with path.open("wb") as device:
                _stream(device, mark, pieces)
        else:
            with appearing_whole(path) as partial, partial.open("wb") as file:
                _stream(file, mark, pieces)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise ConfigError(
            f"cannot write {name or 'to stdout'}: {error.strerror}. Choose another --output."
        ) from None


def _stream(file: BinaryIO, mark: bytes, pieces: Iterable[bytes]) -> None:
    with contextlib.suppress(io.UnsupportedOperation):
        status = os.fstat(file.fileno())
        file.write(mark if stat.S_ISREG(status.st_mode) and not status.st_size else b"")
    file.writelines(pieces)
    file.flush()


def save_table(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """NaN leaves its cell empty."""
    content = csv_bytes(["" if cell != cell else cell for cell in row] for row in rows)
    with appearing_whole(path) as partial:
        partial.write_bytes(content if content.isascii() else codecs.BOM_UTF8 + content)
