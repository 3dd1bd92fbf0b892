"""What the `predict` command's --input holds."""

import os
import re
from pathlib import Path

from alf_like.core.errors import ConfigError
from alf_like.data.sources._image_files import SUFFIXES, image_names
from alf_like.data.sources._text_file import TextFile
from alf_like.data.sources.table import read_texts
from alf_like.workflow._model_inputs import is_npy
from alf_like.workflow.model import Model

_WANTED = {
    "image": "images. Give an image or a folder of them",
    "text": "texts. Give a CSV, TSV, JSON Lines or .txt file",
    "array": "arrays. Give a .npy file with a row for each sample",
}
_GIN_ADVICE = re.compile(r", or set text_table\.encoding \(.*\)| Set text_table\.text_column .*")


def read_input(path: Path, model: Model) -> tuple[str, list[str] | Path]:
    """The name of the output's first column, and the inputs as the model takes them."""
    kind = model._format.kind
    if kind != "text" and is_npy(path):
        if not isinstance(model._format.inputs, list):
            raise ConfigError(f"{path}: the model takes several arrays. Use alf_like.load_model.")
        return "row", path
    if kind == "image" and path.is_dir():
        if names := image_names(path, "--input"):
            return "path", [os.path.join(path, name) for name in names]
        raise ConfigError(f"{path}: the folder holds no images. Give another --input.")
    is_image = path.suffix.lower() in SUFFIXES
    if kind == "image" and (is_image or not path.suffix):
        return "path", [str(path)]
    if kind == "text" and not (is_image or is_npy(path) or path.is_dir()):
        return "text", _texts(path, model._table_settings)
    raise ConfigError(f"{path}: the model was trained on {_WANTED[kind]} as --input.")


def _texts(path: Path, settings: dict[str, str]) -> list[str]:
    """Read with the run's settings where they fit the file, and otherwise with the defaults."""
    columns = dict.fromkeys([settings.get("text_column", "text"), "text"])
    encoding = _encoding(path, settings.get("encoding"))
    missing = []
    for column in columns:
        errors = []
        for delimiter in dict.fromkeys([settings.get("delimiter"), None]):
            try:
                return read_texts(path, column, delimiter, encoding)
            except ConfigError as error:
                errors.append(error)
        if faults := [e for e in errors if e.parameter != "text_table.text_column"]:
            raise ConfigError(_GIN_ADVICE.sub("", faults[0].message))
        missing.append(_GIN_ADVICE.sub("", errors[-1].message))
    names = " or ".join(map(repr, columns))
    raise ConfigError(f"{missing[0]} Name the texts' column {names}, or give a .txt file.")


def _encoding(path: Path, own: str | None) -> str:
    """UTF-8 comes first, since an encoding such as cp1252 would garble it without an error."""
    if own not in (None, "utf-8-sig"):
        try:
            TextFile(path, "utf-8-sig").lines()
        except ConfigError:
            return str(own)
    return "utf-8-sig"
