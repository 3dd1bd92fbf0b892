"""Applies a run's model to the inputs, and writes its answers as CSV."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from alf_like.core.batch import Prediction
from alf_like.core.errors import ConfigError
from alf_like.workflow._csv import csv_bytes, write_csv
from alf_like.workflow._predict.input_files import read_input
from alf_like.workflow.model import Model, load_model


def predict(root_dir: str, checkpoint: str | None, source: str, output: str | None) -> None:
    """Write a row of CSV for each input in `source`, or label images for a segmentation run."""
    path = Path(os.path.expanduser(source))
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of it.
        model = load_model(root_dir, checkpoint)
    if not os.path.exists(path):
        raise ConfigError(f"{path}: there is no such file or folder. Correct --input.")
    if not isinstance(model, Model):
        from alf_like._segmentation.label_files import predict_labels  # It needs an extra.

        return predict_labels(model, path, output or os.path.join(root_dir, "predictions"))
    heading, given = read_input(path, model)
    inputs, names = model._inputs(given), model.class_names
    if not inputs.size:
        raise ConfigError(f"{path}: the array has no rows. Give another --input.")
    texts = given if isinstance(given, list) else []
    if output is not None:
        tables = [model._table_settings.get(key, "") for key in ("path", "test_path")]
        _refuse_to_replace(output, [path, *tables, *(texts if heading == "path" else ())])
    answers = model._answers(inputs)
    pieces = _pieces(heading, texts or range(inputs.size), answers, names, output is not None)
    write_csv(output, pieces, all(map(str.isascii, (*texts, *(names or ())))))
    if output is not None:
        count = f"{inputs.size:,} prediction{'s' * (inputs.size > 1)}"
        print(f"Wrote {count} to {output}, with the model of epoch {model.iteration}.")


def _refuse_to_replace(output: str, sources: Iterable[str | Path]) -> None:
    target = os.path.expanduser(output)
    for source in sources if os.path.exists(target) else ():
        with contextlib.suppress(OSError):
            if os.path.samefile(target, os.path.expanduser(source)):
                raise ConfigError(f"--output would replace the data in {source}. Choose another.")


def _pieces(
    heading: str,
    keys: Sequence[str | int],
    answers: Iterator[Prediction],
    names: Sequence[str] | None,
    shows_progress: bool,
) -> Iterator[bytes]:
    done = 0
    with tqdm(total=len(keys), disable=None if shows_progress else True, leave=False) as bar:
        while done < len(keys):
            with contextlib.redirect_stdout(sys.stderr):
                answer = next(answers)
            size = len(answer.output)
            columns = {heading: keys[done : done + size], **_columns(answer, names)}
            header = "" if done else f"{','.join(columns)}\n"
            yield header.encode() + csv_bytes(zip(*columns.values()))
            done += size
            bar.update(size)


def _columns(answer: Prediction, names: Sequence[str] | None) -> dict[str, Sequence[Any]]:
    output = answer.output.float()
    columns: dict[str, Sequence[Any]] = {}
    if names is None:
        width = math.prod(output.shape[1:])
        for number, values in enumerate(output.reshape(-1, width).T):
            columns["value" if width == 1 else f"value_{number}"] = _numbers(values)
    else:
        chosen = answer.classes()
        columns["class"] = [names[number] for number in chosen.tolist()]
        columns["probability"] = _numbers(output.softmax(-1).gather(1, chosen[:, None])[:, 0])
    if answer.uncertainty is not None:
        columns["uncertainty"] = _numbers(answer.uncertainty)
    return columns


def _numbers(values: Tensor) -> list[float]:
    """With no more digits than float32 has."""
    return [float(str(value)) for value in values.float().numpy()]
