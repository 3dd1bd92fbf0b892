"""Supervised data from any map-style torch `Dataset`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from alf_like.core._configurable import configurable
from alf_like.core._table import as_array
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.data._digests import digest_of_arrays
from alf_like.data.samples import Data, DataFormat, Indices, Samples
from alf_like.data.sources._pixels import common_shape, pixels, shape_of

_MAX_SCANNED = 100_000
_NUM_MEASURED = 32


@configurable
def torch_dataset(
    train: Any,
    validation: Any = None,
    test: Any = None,
    unlabeled: Any = None,
    class_names: Sequence[str] | None = None,
) -> Data:
    """Datasets of `(input, target)`, each built already or a constructor without arguments.

    An input is a tensor, an array, a dictionary or tuple of them, a PIL image or a `str`.
    Integer, bool and string targets are classes, and float targets ask for regression.

    Args:
        unlabeled: Its samples may be bare inputs.
        class_names: The names of the classes 0, 1, ... By default the dataset's `classes`, or
            else the values of its targets.
    """
    given = {"train": train, "validation": validation, "test": test, "unlabeled": unlabeled}
    splits = {
        name: _DatasetSamples(dataset, f"torch_dataset.{name}")
        for name, dataset in given.items()
        if dataset is not None or name == "train"
    }
    return _described(splits, class_names)


def as_data(built: Any) -> Data:
    """What `TrainerConfig.data_ctor` gave, as `Data`. A bare dataset is the training split."""
    if isinstance(built, Data):
        return built
    return _described({"train": _DatasetSamples(built, "TrainerConfig.data_ctor")}, None)


def _described(splits: dict[str, "_DatasetSamples"], names: Sequence[str] | None) -> Data:
    train = splits["train"]
    first, target = train.pair(0)
    kind, layout = train.input_format(first)
    numbers: dict[Any, int] | None = None
    if (target := as_array(target)).dtype.kind == "f" and names is None:
        data_format = DataFormat(kind, layout, None, target.shape)
    else:
        names = _listed(names) or _listed(_declared(train.dataset, "classes"))
        if names is None:
            numbers = {value: n for n, value in enumerate(sorted(set(train.scan()), key=_by_type))}
            names = list(numbers)
        else:
            numbers = {key: n for n, name in enumerate(names) for key in (n, str(name))}
        if len(names) < 2:
            raise train.error(f"its classes are {list(names)}. A classifier needs two or more.")
        data_format = DataFormat(kind, layout, tuple(map(str, names)))
    for name, samples in splits.items():
        samples.adopt(data_format, numbers, is_labeled=name != "unlabeled")
    return Data(data_format, **splits)


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _by_type(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value


def _declared(dataset: Any, name: str) -> Any:
    """The dataset's `targets` or `classes`, if they are known without reading samples."""
    if type(dataset) is Subset:
        whole = _declared(dataset.dataset, name)
        if whole is None or name == "classes":
            return whole
        return [whole[index] for index in dataset.indices]
    if type(dataset) is TensorDataset and name == "targets":
        return dataset.tensors[-1]
    is_transformed = getattr(dataset, "target_transform", None) is not None
    return None if is_transformed else getattr(dataset, name, None)


def _tensors(value: Any) -> Nest:
    if isinstance(value, Mapping):
        return {key: _tensors(inner) for key, inner in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and not all(map(np.isscalar, value))):
        return tuple(map(_tensors, value))
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor.float() if tensor.is_floating_point() else tensor


def _layout(tensors: Nest) -> Nest:
    return map_structure(lambda x: [str(x.dtype).removeprefix("torch."), list(x.shape)], tensors)


class _DatasetSamples(Samples):
    is_random = True
    _is_checked = False  # Whether a sample has been found to be in the format.

    def __init__(self, dataset: Any, parameter: str) -> None:
        if inspect.isclass(dataset) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
            dataset = dataset()
        self.dataset, self._parameter = dataset, parameter
        self._targets: list[Any] | None = None
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, IterableDataset | str) or not is_indexed:
            raise self.error(
                "splitting, shuffling and resuming need a map-style Dataset. Give one with "
                "__len__ and __getitem__."
            )
        if not len(dataset):
            raise self.error("it is empty. Give a dataset that has samples.")
        targets = _declared(dataset, "targets")
        if targets is not None and len(targets) == len(dataset):
            self._targets = list(_listed(targets))

    def __len__(self) -> int:
        return len(self.dataset)

    def error(self, message: str) -> ConfigError:
        name = type(self.dataset).__name__
        return ConfigError(f"{name} ({self._parameter}): {message}", self._parameter)

    def pair(self, index: int) -> Sequence[Any]:
        sample = self.dataset[index]
        if not (isinstance(sample, tuple | list) and len(sample) == 2):
            raise self.error(f"sample {index} is no pair. Return (input, target).")
        return sample

    def input_format(self, first: Any) -> tuple[Any, Nest]:
        if isinstance(first, str):
            return "text", None
        if not isinstance(first, Image.Image):
            return "array", _layout(self._as_tensors(0, first))
        spread = np.unique(np.linspace(0, len(self) - 1, _NUM_MEASURED, dtype=int)).tolist()
        shape = common_shape([shape_of(self.pair(index)[0]) for index in spread])
        return "image", ["uint8", list(shape)]

    def scan(self) -> list[Any]:
        """Every sample's class, as the dataset writes it."""
        if self._targets is None:
            if len(self) > _MAX_SCANNED:
                raise self.error(
                    f"it has over {_MAX_SCANNED:,} samples, too many to read for their classes. "
                    "Give it a `targets` attribute, or set torch_dataset.class_names."
                )
            self._targets = [self.pair(index)[1] for index in range(len(self))]
        return [self._class(index, target) for index, target in enumerate(self._targets)]

    def adopt(self, form: DataFormat, numbers: dict[Any, int] | None, is_labeled: bool) -> None:
        """Read samples in the format, and with the class numbers, of the training split."""
        self._format, self._numbers, self._is_labeled = form, numbers, is_labeled
        if is_labeled and numbers is not None and self._targets is not None:
            self.labels = np.array([self._target(*item) for item in enumerate(self._targets)])
        self._targets = None
        self.take(np.array([0]))
        self._is_checked = True

    def take(self, indices: Indices) -> tuple[Nest, Tensor | None]:
        if type(self.dataset) is TensorDataset and (batch := self._sliced(indices)):
            return batch
        inputs, targets = [], []
        for index in indices.tolist():
            if self._is_labeled:
                value, target = self.pair(index)
                targets.append(self._target(index, target))
            else:
                value = self._without_target(self.dataset[index])
            inputs.append(self._input(index, value))
        if self._format.kind != "text":
            inputs = map_structure(lambda *leaves: torch.stack(leaves), *inputs)
        return inputs, torch.from_numpy(np.array(targets)) if self._is_labeled else None

    def _sliced(self, indices: Indices) -> tuple[Tensor, Tensor] | None:
        """A `TensorDataset`'s batch in one step. None where a sample has to be looked at."""
        if not (self._is_checked and self._is_labeled):
            return None
        inputs, targets = (tensor[torch.tensor(indices)] for tensor in self.dataset.tensors)
        if self.labels is not None:
            return _tensors(inputs), torch.from_numpy(self.labels[indices])
        targets = targets.detach().float()
        return (_tensors(inputs), targets) if targets.isfinite().all() else None

    def _digest(self) -> str | None:
        is_plain = type(self.dataset) is TensorDataset
        return digest_of_arrays(self.dataset.tensors) if is_plain else None

    def _without_target(self, sample: Any) -> Any:
        if not isinstance(sample, tuple | list):
            return sample
        if isinstance(self._format.inputs, tuple):
            return sample[0] if isinstance(sample[0], tuple | list) else sample
        return sample[0] if isinstance(sample, tuple) else sample

    def _as_tensors(self, index: int, value: Any) -> Nest:
        try:
            return _tensors(value)
        except (TypeError, ValueError):
            raise self.error(
                f"the input of sample {index}, a {type(value).__name__}, is not made of numbers. "
                "Return a tensor, an array, a dictionary or tuple of them, a PIL image or a str."
            ) from None

    def _input(self, index: int, value: Any) -> Nest:
        kind, expected = self._format.kind, self._format.inputs
        if kind == "text" and isinstance(value, str):
            return value
        if kind == "image" and isinstance(value, Image.Image):
            return torch.tensor(pixels(value, expected[1]))
        tensors = self._as_tensors(index, value)
        if _layout(tensors) != expected:
            raise self.error(
                f"the input of sample {index} is {_layout(tensors)}, but that of the first "
                f"training sample is {expected or kind}. Resize or pad inputs to one shape."
            )
        return tensors

    def _class(self, index: int, target: Any) -> Any:
        array = as_array(target)
        if array.size != 1 or array.dtype.kind not in "biuU" or array.item() == "":
            raise self.error(
                f"the target of sample {index}, {target!r:.60}, is no class. Return one integer "
                "or name for every sample, or floats for every sample for regression."
            )
        return array.item()

    def _target(self, index: int, target: Any) -> Any:
        if self._numbers is None:
            values = np.array(as_array(target), np.float32)
            if values.shape != self._format.target_shape or not np.isfinite(values).all():
                raise self.error(
                    f"the target of sample {index} is {target!r:.60}. Return finite numbers of "
                    f"the shape {self._format.target_shape}."
                )
            return values
        if (value := self._class(index, target)) not in self._numbers:
            raise self.error(
                f"sample {index} has the class {value!r}, which is not one of the training "
                "classes. Correct it, or list all classes in torch_dataset.class_names."
            )
        return self._numbers[value]
