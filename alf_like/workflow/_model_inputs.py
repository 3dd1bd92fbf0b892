"""Checks what a user gives to a model, and brings it into the form of the training samples."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.data.samples import DataFormat
from alf_like.data.sources._npy import open_npy
from alf_like.data.sources._pixels import pixels
from alf_like.data.sources.images import read_images

_LONE = (str, os.PathLike, Image.Image)


class Inputs(NamedTuple):
    """How many there are, and a function that reads a slice of them."""

    size: int
    take: Callable[[slice], Nest]


def model_inputs(given: Any, form: DataFormat, strips_texts: bool) -> Inputs:
    if isinstance(given, list | tuple) and not given:
        return Inputs(0, lambda rows: ())
    if form.kind == "text":
        texts = _listed(given, str, "a text")
        if strips_texts:
            texts = [text.replace("\r\n", "\n").strip() for text in texts]
        return Inputs(len(texts), texts.__getitem__)
    if form.kind == "image" and not (is_npy(given) or _holds_numbers(given)):
        images, shape = _listed(given, _LONE, "an image's path or a PIL image"), form.inputs[1]
        return Inputs(
            len(images), lambda rows: torch.stack([_read(x, shape) for x in images[rows]])
        )
    arrays = _arrays(given, form.inputs, "the inputs")
    sizes = sorted({len(leaf.array) for leaf in flatten(arrays)})
    if len(sizes) > 1:
        raise ConfigError(f"the inputs' parts have {sizes} rows. Give each one row for a sample.")
    return Inputs(sizes[0], lambda rows: map_structure(lambda leaf: leaf.take(rows), arrays))


def is_npy(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and str(given).lower().endswith(".npy")


def _holds_numbers(given: Any) -> bool:
    is_array = isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
    return is_array or isinstance(given, Tensor)


def _listed(given: Any, kind: Any, noun: str) -> list[Any]:
    # Iterating over a dictionary or a data frame would give the names of its columns.
    is_table = isinstance(given, Mapping) or hasattr(given, "columns")
    is_lone = is_table or isinstance(given, (*_LONE, bytes)) or not isinstance(given, Iterable)
    items = [given] if is_lone else list(given)
    for number, item in enumerate(items):
        if not isinstance(item, kind):
            raise ConfigError(
                f"input {number} (counted from 0) is of type {type(item).__name__}. Give this "
                f"model a list in which each is {noun}."
            )
    return items


def _read(image: Any, shape: list[int]) -> Tensor:
    if isinstance(image, Image.Image):
        # A JPEG that is not decoded yet is shrunk in decoding, which only its own file repeats.
        path = getattr(image, "filename", "")
        if image.format == "JPEG" and getattr(image, "tile", None) and os.path.isfile(path):
            return _read(path, shape)
        try:
            copy = image.copy()
            copy.format = image.format
            return torch.tensor(pixels(copy, shape))
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path or image} cannot be read: {error}. Replace it.") from None
    path = os.path.expanduser(image)
    if not os.path.isfile(path):
        raise ConfigError(f"{path}: there is no such file. Give a list of the images' paths.")
    return read_images([path], shape)[0]


def _arrays(given: Any, layout: Nest, name: str) -> Nest:
    if isinstance(layout, dict):
        if not isinstance(given, Mapping) or given.keys() != layout.keys():
            raise ConfigError(f"{name} must be a dictionary of arrays, with keys {list(layout)}.")
        return {key: _arrays(given[key], layout[key], f"{name}[{key!r}]") for key in layout}
    if isinstance(layout, tuple):
        if not isinstance(given, tuple) or len(given) != len(layout):
            raise ConfigError(f"{name} must be a tuple of {len(layout)} arrays.")
        return tuple(_arrays(given[i], inner, f"{name}[{i}]") for i, inner in enumerate(layout))
    return _Array(given, layout[0], tuple(layout[1]), name)


class _Array:
    """An array, or a .npy file, with a row for each sample."""

    def __init__(self, given: Any, dtype: str, shape: tuple[int, ...], name: str) -> None:
        self._name, self._dtype = str(given) if is_npy(given) else name, dtype
        sides = ", ".join(map(str, ("N", *shape)))
        wanted = f"Give numbers of the shape [{sides}] for N samples, as an array or a .npy file."
        try:
            given = given.detach().cpu() if isinstance(given, Tensor) else given
            self.array = open_npy(os.path.expanduser(given)) if is_npy(given) else np.asarray(given)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise self._error(f"{str(error).rstrip('.')}. {wanted}") from None
        found = self.array.dtype
        if found.kind not in "biuf":
            raise self._error(f"these are no numbers. {wanted}")
        if not self.array.ndim or self.array.shape[1:] != shape:
            raise self._error(f"the shape is {list(self.array.shape)}. {wanted}")
        # Models read uint8 as pixels from 0 to 255, and floats as they are.
        if found == np.uint8 if dtype == "float32" else found.kind == "f":
            raise self._error(
                f"the type is {found}, and the model was trained on {dtype}. Give that type, on "
                "the scale of the training data."
            )

    def _error(self, message: str) -> ConfigError:
        return ConfigError(f"{self._name}: {message}")

    def take(self, rows: slice) -> Tensor:
        given = self.array[rows]
        with np.errstate(over="ignore"):
            batch = np.array(given, self._dtype, order="C")
        fits = np.isfinite(batch) if self._dtype == "float32" else batch == given
        if not fits.all():
            place = np.unravel_index(fits.argmin(), fits.shape)
            raise self._error(
                f"row {rows.start + place[0]} (counted from 0) holds {given[place]}, which is no "
                f"finite {self._dtype}. Correct or remove the row."
            )
        return torch.from_numpy(batch)
