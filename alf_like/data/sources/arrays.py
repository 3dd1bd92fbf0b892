"""Supervised data from arrays and .npy files, and a small built-in set of digits."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core.checks import Count
from alf_like.core.errors import ConfigError, _missing_extra
from alf_like.data._digests import digest_of_arrays
from alf_like.data.samples import Data, DataFormat, Indices, Samples
from alf_like.data.sources._npy import open_npy

_CHUNK_BYTES = 1 << 24


@configurable
def arrays(
    inputs: Any,
    targets: Any,
    test_inputs: Any = None,
    test_targets: Any = None,
    unlabeled_inputs: Any = None,
) -> Data:
    """Samples as rows. Each argument is an array, or the path of a .npy file.

    Inputs become float32, except that uint8 stays. Integer, bool and string targets are classes,
    named after their values. Float targets ask for regression.
    """
    if (test_inputs is None) != (test_targets is None):
        unset = "arrays.test_inputs" if test_inputs is None else "arrays.test_targets"
        raise ConfigError(f"{unset} is not set. A test split needs inputs and targets.", unset)
    x, y = _Rows("inputs", inputs), _Rows("targets", targets)
    classes = None if y.array.dtype.kind == "f" else np.unique(y.labels())

    def samples(rows: _Rows, answers: _Rows | None) -> Samples:
        rows.check_numbers(like=x)
        if rows.dtype != x.dtype:
            raise rows.error(
                f"it is {rows.array.dtype}, but arrays.inputs is {x.array.dtype}. uint8 is read "
                "as pixels, so give both one type."
            )
        if answers is None:
            return _ArraySamples(rows, None)
        if len(answers.array) != len(rows.array):
            raise answers.error(
                f"it has {len(answers.array)} rows, but {rows.parameter} has {len(rows.array)}. "
                "Give one target for each input."
            )
        if classes is not None:
            return _ArraySamples(rows, answers.class_numbers(classes))
        answers.check_numbers(like=y)
        return _ArraySamples(rows, np.array(answers.array[:], np.float32))

    train, test, unlabeled = samples(x, y), None, None
    if test_inputs is not None:
        test = samples(_Rows("test_inputs", test_inputs), _Rows("test_targets", test_targets))
    if unlabeled_inputs is not None:
        unlabeled = samples(_Rows("unlabeled_inputs", unlabeled_inputs), None)
    layout = [x.dtype, list(x.array.shape[1:])]
    if classes is None:
        return Data(
            DataFormat("array", layout, None, y.array.shape[1:]), train, None, test, unlabeled
        )
    if len(classes) < 2:
        raise y.error(f"every target is {classes[0]}. A classifier needs two classes or more.")
    return Data(DataFormat("array", layout, tuple(map(str, classes))), train, None, test, unlabeled)


@configurable
def digits(classes: Sequence[Count] | None = None) -> Data:
    """scikit-learn's 1,797 digits, or those of `classes`, as float32 `[1, 8, 8]` from 0 to 1."""
    if classes is not None and not (len(set(classes)) > 1 and max(classes) <= 9):
        raise ConfigError(
            f"digits.classes must list two or more of the digits 0 to 9, not {classes}.",
            "digits.classes",
        )
    package = importlib.util.find_spec("sklearn")  # Importing it would take a second.
    if package is None or package.origin is None:
        raise _missing_extra("the digits data set", "digits")
    path = Path(package.origin).parent / "datasets/data/digits.csv.gz"
    table = np.loadtxt(path, np.uint8, delimiter=",")
    if classes is not None:
        table = table[np.isin(table[:, -1], classes)]
    images = table[:, :-1].reshape(-1, 1, 8, 8) / np.float32(16)
    values, labels = np.unique(table[:, -1], return_inverse=True)
    return Data(
        DataFormat("array", ["float32", [1, 8, 8]], tuple(map(str, values))),
        _ArraySamples(_Rows("inputs", images), labels),
    )


class _Rows:
    """One argument of `arrays`, which knows what to call itself in an error."""

    def __init__(self, name: str, source: Any) -> None:
        self.parameter = f"arrays.{name}"
        is_path = isinstance(source, str | os.PathLike)
        self._path = Path(source).expanduser().absolute() if is_path else None
        try:
            self.array: np.ndarray = open_npy(self._path) if self._path else np.asarray(source)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise self.error(
                f"{str(error).rstrip('.')}. Give an array, or a .npy file that numpy.save wrote "
                "from numbers or strings."
            ) from None
        if self.array.ndim == 0 or self.array.size == 0:
            raise self.error(f"its shape is {self.array.shape}. Give one row for each sample.")
        self.dtype = "uint8" if self.array.dtype == np.uint8 else "float32"

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process opens the file again, instead of receiving a copy."""
        return _Rows, (self.parameter.removeprefix("arrays."), self._path or self.array)

    def error(self, message: str) -> ConfigError:
        source = f"{self._path} ({self.parameter})" if self._path else self.parameter
        return ConfigError(f"{source}: {message}", self.parameter)

    def check_numbers(self, like: "_Rows") -> None:
        array = self.array
        if array.dtype.kind not in "biuf":
            raise self.error(f"it holds {array.dtype}. Convert it to numbers.")
        if array.shape[1:] != like.array.shape[1:]:
            raise self.error(
                f"its rows have the shape {array.shape[1:]}. Give them that of "
                f"{like.parameter}, {like.array.shape[1:]}."
            )
        step = max(1, _CHUNK_BYTES // array[:1].nbytes)
        for start in range(0, len(array) if array.dtype.kind == "f" else 0, step):
            with np.errstate(over="ignore"):
                finite = np.isfinite(array[start : start + step].astype(np.float32, copy=False))
            if not finite.all():
                row = start + np.unravel_index(finite.argmin(), finite.shape)[0]
                raise self.error(
                    f"row {row} (counted from 0) holds NaN, or a number too large for float32. "
                    "Fill it in or remove the row."
                )

    def labels(self) -> np.ndarray:
        if self.array.size != len(self.array):
            raise self.error(
                f"its shape is {self.array.shape}. Give one class for each row (argmax turns "
                "one-hot rows into classes), or floats for regression."
            )
        labels = self.array[:].reshape(-1)
        if labels.dtype.kind in "biuf":
            return labels
        for row, label in enumerate(labels.tolist()):
            if not (isinstance(label, str | bytes) and label.strip()):
                raise self.error(
                    f"row {row} (counted from 0) holds {label!r}, which names no class. "
                    "Label or remove the row."
                )
        return np.array([os.fsdecode(label) for label in labels.tolist()])

    def class_numbers(self, classes: np.ndarray) -> Indices:
        labels = self.labels()
        if len(unknown := np.flatnonzero(~np.isin(labels, classes))):
            raise self.error(
                f"row {unknown[0]} (counted from 0) has the class {labels[unknown[0]].item()!r}, "
                "which arrays.targets lacks. Correct it, or add training samples of that class."
            )
        return np.searchsorted(classes, labels).astype(np.int64)


class _ArraySamples(Samples):
    def __init__(self, inputs: _Rows, targets: np.ndarray | None) -> None:
        self._inputs, self._targets = inputs, targets
        self.labels = targets if targets is not None and targets.dtype.kind == "i" else None

    def __len__(self) -> int:
        return len(self._inputs.array)

    def take(self, indices: Indices) -> tuple[Tensor, Tensor | None]:
        inputs = np.ascontiguousarray(self._inputs.array[indices], self._inputs.dtype)
        targets = None if self._targets is None else torch.from_numpy(self._targets[indices])
        return torch.from_numpy(inputs), targets

    def _digest(self) -> str:
        return digest_of_arrays(x for x in (self._inputs.array, self._targets) if x is not None)
