"""Supervised data from a folder of images, which are read as they are needed."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError
from alf_like.data._digests import digest_of_files
from alf_like.data.samples import Data, DataFormat, Indices, Samples
from alf_like.data.sources._image_files import image_names, open_image
from alf_like.data.sources._image_layout import ROOT, layout
from alf_like.data.sources._pixels import common_shape, pixels, shape_of

_Path = str | os.PathLike[str]
_Side = Annotated[int, Range(1, 4096)]


@configurable
def image_folder(
    root: _Path,
    size: _Side | tuple[_Side, _Side] | None = None,
    channels: Literal[1, 3] | None = None,
) -> Data:
    """A folder for each class, in `root` or in its `train/`, `validation/` and `test/`.

    Args:
        root: May also hold `unlabeled/`.
        size: A side, or `(height, width)`, that images are stretched to. By default their median
            size, shrunk to at most 64 pixels a side.
        channels: By default 1 if every image is grey, and otherwise 3.
    """
    if not isinstance(root, str | os.PathLike) or not root:
        raise ConfigError(f"{ROOT} must be a folder's path in quotes, not {root!r}.", ROOT)
    folder = Path(root).expanduser().absolute()
    labeled, unlabeled = layout(folder, image_names(folder, ROOT))
    names = {split: [n for own in labeled[split].values() for n in own] for split in labeled}
    every = (f"{folder}/{name}" for own in (*names.values(), unlabeled) for name in own)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        inferred = common_shape([_header(path) for path in every])
    sides = (size, size) if isinstance(size, int) else size or inferred[1:]
    shape = [channels or inferred[0], *sides]

    numbers = {name: number for number, name in enumerate(sorted(labeled["train"]))}
    splits = {"unlabeled": _ImageSamples(folder, unlabeled, None, shape)} if unlabeled else {}
    for split, classes in labeled.items():
        labels = np.array([numbers[name] for name, own in classes.items() for _ in own], np.int64)
        splits[split] = _ImageSamples(folder, names[split], labels, shape)
    return Data(DataFormat("image", ["uint8", shape], tuple(numbers)), **splits)


def image_files(folder: _Path) -> list[Path]:
    """The images in `folder` and its subfolders, sorted, without hidden and stray files."""
    root = Path(folder).expanduser()
    return [root / name for name in image_names(root)]


def read_images(paths: Sequence[_Path], shape: Sequence[int]) -> Tensor:
    """uint8 `[B, C, H, W]` for the `shape` `[C, H, W]`, prepared exactly as in training."""
    batch = np.empty((len(paths), *shape), np.uint8)
    for row, path in enumerate(paths):
        with open_image(path) as image:
            batch[row] = pixels(image, shape)
    return torch.from_numpy(batch)


def _header(path: str) -> tuple[int, int, int]:
    with open_image(path) as image:
        return shape_of(image)


class _ImageSamples(Samples):
    def __init__(
        self, root: Path, names: list[str], labels: Indices | None, shape: Sequence[int]
    ) -> None:
        self._root, self._names, self.labels, self._shape = str(root), names, labels, shape

    def __len__(self) -> int:
        return len(self._names)

    def take(self, indices: Indices) -> tuple[Tensor, Tensor | None]:
        paths = [f"{self._root}/{self._names[index]}" for index in indices.tolist()]
        targets = None if self.labels is None else torch.from_numpy(self.labels[indices])
        return read_images(paths, self._shape), targets

    def keys(self) -> Sequence[str]:
        return self._names

    def _digest(self) -> str:
        return digest_of_files([f"{self._root}/{name}" for name in self._names])
