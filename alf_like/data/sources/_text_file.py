"""A text file's lines, and errors that point at one of them."""

import dataclasses
import os
import re
from pathlib import Path

from alf_like.core.errors import ConfigError

_MAX_BYTES = 10**9
_LINE_END = re.compile(r"\r\n?|\n")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".zip", ".gz")


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file, and the parameter of `text_table` that named it, if one did."""

    path: str | os.PathLike[str]
    encoding: str
    parameter: str | None = None

    @property
    def suffix(self) -> str:
        return Path(str(self.path)).suffix.lower()

    def error(self, line: int | None, message: str, parameter: str | None = None) -> ConfigError:
        where = f"{self.path}, line {line}" if line else self.path
        parameter = parameter or self.parameter
        return ConfigError(f"{where}: {message}", parameter and f"text_table.{parameter}")

    def lines(self) -> list[str]:
        """The lines, without their ends."""
        remedy = "Save the file as UTF-8, or set text_table.encoding ('cp1252', 'utf-16', ...)."
        content = self._bytes()
        try:
            text = content.decode(self.encoding)
        except LookupError:
            cause = f"'{self.encoding}' is no text encoding."
            raise self.error(None, f"{cause} {remedy}", "encoding") from None
        except UnicodeDecodeError as error:
            line = len(_LINE_END.split(error.object[: error.start].decode(self.encoding, "ignore")))
            raise self.error(line, f"this is not {self.encoding}. {remedy}", "encoding") from None
        if "\0" in text:
            line = len(_LINE_END.split(text.partition("\0")[0]))
            raise self.error(line, f"there is a NUL character. {remedy}", "encoding")
        return _LINE_END.split(text.removeprefix("\ufeff"))

    def _bytes(self) -> bytes:
        if self.suffix in _NOT_TEXT:
            raise self.error(None, "this is no text file. Save it as CSV, TSV or JSON Lines.")
        path = Path(os.path.expanduser(str(self.path)))
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise self.error(None, "the file is over the limit of 1 GB. Use a part of it.")
            return path.read_bytes()
        except OSError as error:
            remedy = f" Set text_table.{self.parameter} to a table." if self.parameter else ""
            raise self.error(None, f"cannot read the file: {error.strerror}.{remedy}") from None
