"""Images with a label image each, from a folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError
from alf_like.data.samples import Data
from alf_like.data.sources._image_files import image_names
from alf_like.data.sources._pixels import shape_of
from alf_like.data.sources.images import _opened
from alf_like.data.sources.tiles import image_tiles
from alf_like.data.superpixels import _objects

_Array = np.ndarray[Any, Any]
_Path = str | os.PathLike[str]
_ROOT = "segmentation_folder.root"
_MAX_PIXELS = 20_000_000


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
    areas, channels = {}, 1
    for stem, name in images.items():
        if stem not in labels:
            raise ConfigError(
                f"{folder / name} has no label image of the same name in labels/. Add one, or "
                "remove the image.",
                _ROOT,
            )
        shape = _header(folder / name)
        _check_labels(folder / labels[stem], shape[1:], name)
        areas[stem], channels = shape[1] * shape[2], max(channels, shape[0])

    def read(stem: str) -> tuple[_Array, _Array]:
        return _read_image(folder / images[stem], channels), _read_labels(folder / labels[stem])

    return image_tiles(areas, read, channels)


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


def _header(path: _Path) -> tuple[int, int, int]:
    """`(C, H, W)` as stored. Labels match the stored pixels, so no EXIF rotation is applied."""
    with _opened(path) as image:
        shape = (shape_of(image)[0], image.height, image.width)
        is_stack = image.format == "TIFF" and getattr(image, "n_frames", 1) > 1
    if is_stack:
        raise ConfigError(f"{path}: this is a stack of images. Save each as a file of its own.")
    _check_size(str(path), shape[1] * shape[2])
    return shape


def _check_size(name: str, num_pixels: int) -> None:
    if num_pixels > _MAX_PIXELS:
        raise ConfigError(
            f"{name}: the image has {num_pixels:,} pixels, and up to {_MAX_PIXELS:,} can be "
            "segmented. Cut it into pieces."
        )


def _check_labels(path: Path, size: tuple[int, ...], image_name: str) -> None:
    if path.suffix.lower() not in (".png", ".tif", ".tiff", ".bmp"):
        raise ConfigError(
            f"{path}: labels must be PNG, TIFF or BMP, which keep every value as it is. Export "
            "them again.",
            _ROOT,
        )
    _, height, width = _header(path)
    if (height, width) != size:
        raise ConfigError(
            f"{path} is {width} x {height} pixels, but {image_name} is {size[1]} x {size[0]}. Give "
            "them one size.",
            _ROOT,
        )


def _read_image(path: _Path, channels: int) -> _Array:
    _header(path)
    with _opened(path) as image:
        return _pixels(image, channels)


def _pixels(image: Image.Image, channels: int) -> _Array:
    """`[C, H, W]`, with all the bits of a grey image."""
    if image.mode[0] not in "IF":
        image = image.convert("L" if channels == 1 else "RGB")
    values = np.atleast_3d(np.asarray(image, np.float32))
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or infinite pixels")
    return np.broadcast_to(values.transpose(2, 0, 1), (channels, *values.shape[:2]))


def _read_labels(path: Path) -> _Array:
    with _opened(path) as image:
        if len(image.getbands()) > 1:  # Each colour is a value, and black is 0.
            return _objects(np.asarray(image.convert("RGB")) @ np.array([2**16, 2**8, 1]))
        values = np.asarray(image)
        if values.dtype.kind == "f" and (values != values.round()).any():
            raise ValueError("its labels are not whole numbers")
        return _objects(values.astype(np.int64))
