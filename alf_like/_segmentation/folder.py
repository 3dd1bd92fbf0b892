"""Images with a label image each, from a folder."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from skimage import measure

from alf_like._segmentation import raw_images
from alf_like._segmentation.tiles import _Tiles, image_tiles
from alf_like.core import _rules
from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError
from alf_like.data.samples import Data
from alf_like.data.sources._image_files import image_names

_Path = str | os.PathLike[str]
_ROOT = "segmentation_folder.root"
_KEPT_PIXELS = 2**27  # Of images that have been read: about 500 MB, if they are grey.
_PARTS_OF_A_LONE_IMAGE = 4

# A run's environments each open the folder, and share what has been read of it.
_readers: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


@configurable
def segmentation_folder(root: _Path) -> Data:
    """`images/` and `labels/` in `root`, whose files match by name, as `image_tiles`.

    In a label image 0 is the background, and each connected patch of another value is an object.
    """
    if not isinstance(root, str | os.PathLike) or not root:
        raise ConfigError(f"{_ROOT} must be a folder's path in quotes, not {root!r}.", _ROOT)
    folder = Path(root).expanduser().absolute()
    names = image_names(folder, _ROOT)
    images, labels = (_by_stem(folder, names, part) for part in ("images", "labels"))
    areas, counts, rules = {}, {}, _rules.version()
    for stem, name in images.items():
        if stem not in labels:
            raise ConfigError(
                f"{folder / name} has no label image of the same name in labels/. Add one, or "
                "remove the image.",
                _ROOT,
            )
        shape = raw_images.header(folder / name)
        _check_labels(folder / labels[stem], shape[1:], name)
        areas[stem], counts[shape[0]] = shape[1] * shape[2], name
    channels = max(counts)
    if len(counts) > 1 and counts.keys() != {1, 3}:
        raise ConfigError(
            f"{folder / counts[channels]} has {channels} channels, but {counts[min(counts)]} has "
            f"{min(counts)}. Give all images the same channels.",
            _ROOT,
        )

    files = {stem: (folder / name, folder / labels[stem]) for stem, name in images.items()}

    @functools.lru_cache(_KEPT_PIXELS // max(areas.values()))
    def read(stem: str) -> tuple[np.ndarray, np.ndarray]:
        image, labels = files[stem]
        with _rules.following(rules):
            planes = raw_images.as_planes(raw_images.read(image), channels, str(image))
        return planes, _objects(raw_images.read_label_values(labels))

    paths = [path for pair in files.values() for path in pair]
    shared = _readers.setdefault((rules, *((p, p.stat().st_mtime_ns) for p in paths)), read)
    if len(areas) == 1 and max(shape[1:]) >= _PARTS_OF_A_LONE_IMAGE:
        areas, shared = _in_strips(*areas.popitem(), shared)
    data = image_tiles(areas, shared, channels)
    cast(_Tiles, data.train).files = paths
    return data


def _objects(values: np.ndarray) -> np.ndarray:
    """A label for each connected patch of one value, with 0 for the value 0."""
    labels, count = measure.label(values, background=0, return_num=True)
    return labels.astype(np.min_scalar_type(count))


def _in_strips(
    stem: str, area: int, read: Callable[[str], Any]
) -> tuple[dict[str, int], Callable[[str], Any]]:
    """One image as several, so that one of them can be held out."""
    names = [f"{stem}, part {number + 1}" for number in range(_PARTS_OF_A_LONE_IMAGE)]

    def read_strip(name: str) -> tuple[np.ndarray, ...]:
        pair = read(stem)
        axis = int(np.argmax(pair[1].shape)) - 2
        return tuple(np.array_split(array, len(names), axis)[names.index(name)] for array in pair)

    return dict.fromkeys(names, area), read_strip


def _by_stem(folder: Path, names: Sequence[str], part: str) -> dict[str, str]:
    """The files of one subfolder, by their names without letter case and extension."""
    found: dict[str, str] = {}
    for name in names:
        top, _, rest = name.partition("/")
        if top.lower() == part and found.setdefault(stem := _stem(rest), name) != name:
            raise ConfigError(
                f"{folder / name} and {found[stem]} differ only in letter case or extension, so "
                "they cannot be matched. Rename or remove one.",
                _ROOT,
            )
    if not found:
        raise ConfigError(
            f"{folder} has no images in {part}/. It needs the folders images/ and labels/, with "
            "PNG or TIFF files of matching names.",
            _ROOT,
        )
    return found


def _stem(name: str) -> str:
    return os.path.splitext(name)[0].lower()


def _check_labels(path: Path, size: tuple[int, ...], image_name: str) -> None:
    if path.suffix.lower() not in (".png", ".tif", ".tiff", ".bmp"):
        raise ConfigError(
            f"{path}: labels must be PNG, TIFF or BMP, which keep every value as it is. Export "
            "them again.",
            _ROOT,
        )
    _, height, width = raw_images.header(path, as_labels=True)
    if (height, width) != size:
        raise ConfigError(
            f"{path} is {width} x {height} pixels, but {image_name} is {size[1]} x {size[0]}. Give "
            "them one size.",
            _ROOT,
        )
