"""Labelled texts from a CSV, TSV or JSON Lines file."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.data.samples import Data, DataFormat, Indices, Samples
from alf_like.data.sources._classes import class_names, class_numbers
from alf_like.data.sources._punctuation import texts_of
from alf_like.data.sources._rows import Row, read_rows
from alf_like.data.sources._text_file import TextFile

__all__ = ["read_texts", "text_table"]


class _Texts(Samples):
    labels: Indices

    def __init__(
        self, file: TextFile, rows: Sequence[Row], names: Sequence[str], is_plain: bool | None
    ) -> None:
        self._texts = texts_of(rows, file.path, is_plain)
        self.labels = np.array(class_numbers(file, rows, names), np.int64)

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, indices: Indices) -> tuple[list[str], Tensor]:
        return [self._texts[index] for index in indices], torch.from_numpy(self.labels[indices])

    def keys(self) -> Sequence[str]:
        return self._texts


@configurable
def text_table(
    path: str | os.PathLike[str],
    text_column: str = "text",
    label_column: str = "label",
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    test_path: str | os.PathLike[str] | None = None,
    plain_punctuation: bool | None = None,
) -> Data:
    """Texts and their classes, which are the sorted labels.

    Args:
        path: A CSV or TSV file with a header, or JSON Lines, of up to 1 GB.
        text_column: The name of the column, or the JSON key, that holds the texts.
        label_column: That of the labels. Letter case, blanks and number spelling do not count.
        delimiter: What separates cells. Unset, the comma, tab, semicolon or bar in the header.
        encoding: The files' encoding.
        test_path: A second such file, to test on.
        plain_punctuation: Whether no-break spaces, curly quotes and long dashes become plain ones,
            in predictions too. Unset, they are kept, with a warning.
    """
    columns = {"text_column": text_column, "label_column": label_column}
    file = TextFile(path, encoding, "path")
    rows = read_rows(file, columns, delimiter)
    names = class_names(file, rows)
    test = None
    if test_path is not None:
        test_file = TextFile(test_path, encoding, "test_path")
        test = _Texts(test_file, read_rows(test_file, columns, delimiter), names, plain_punctuation)
    return Data(
        DataFormat("text", None, names), _Texts(file, rows, names, plain_punctuation), test=test
    )


def read_texts(
    path: str | os.PathLike[str],
    text_column: str = "text",
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
) -> list[str]:
    """The texts of a table that needs no labels, or the lines of a `.txt` that are not blank."""
    file = TextFile(path, encoding)
    if file.suffix != ".txt":
        return [row.cells[0] for row in read_rows(file, {"text_column": text_column}, delimiter)]
    if texts := [text for line in file.lines() if (text := line.strip())]:
        return texts
    raise file.error(None, "the file is empty.")
