"""Reads images with all their bits, and as they are stored, so that labels lie on their pixels."""

import contextlib
import os
from collections.abc import Iterator

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from alf_like._segmentation.tiff import TiffImage
from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.data.sources._image_files import open_image, unreadable
from alf_like.data.sources._pixels import shape_of

_Path = str | os.PathLike[str]
_MAX_PIXELS = 20_000_000
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow.


def _is_tiff(path: _Path) -> bool:
    return os.fspath(path).lower().endswith((".tif", ".tiff"))


@contextlib.contextmanager
def _tiff(path: _Path, as_labels: bool) -> Iterator[TiffImage]:
    try:
        with tifffile.TiffFile(path) as file:
            image = TiffImage(file, as_stored=as_labels or _rules.version() < 2)
            if image.is_stack:
                raise ConfigError(
                    f"{path}: this is a stack of images. Save each as a file or, if they are "
                    "channels, save them with the axes 'CYX'."
                )
            yield image
    except ConfigError:
        raise
    except Exception as error:  # Decoders raise errors of many types.
        raise unreadable(path, error) from None


def header(path: _Path, as_labels: bool = False) -> tuple[int, int, int]:
    """`(C, H, W)`, without alpha."""
    if _is_tiff(path):
        with _tiff(path, as_labels) as tiff:
            shape = tiff.shape
    else:
        with open_image(path) as image:
            shape = (shape_of(image)[0], image.height, image.width)
    check_size(str(path), shape[1] * shape[2])
    return shape


def check_size(name: str, num_pixels: int) -> None:
    if num_pixels > _MAX_PIXELS:
        raise ConfigError(
            f"{name}: the image has {num_pixels:,} pixels, and up to {_MAX_PIXELS:,} can be "
            "segmented. Cut it into pieces."
        )


def read(path: _Path, as_labels: bool = False) -> np.ndarray:
    """`[H, W, C]`, without alpha. A palette's indices are labels, and its colours an image."""
    header(path, as_labels)
    if _is_tiff(path):
        with _tiff(path, as_labels) as tiff:
            return tiff.read()
    with open_image(path) as image:
        if image.format == "PNG" and image.mode in ("RGB", "RGBA"):  # Pillow keeps only 8 bits.
            return without_alpha(imagecodecs.imread(path, codec="png"))
        return from_pillow(image, as_labels)


def from_pillow(image: Image.Image, as_labels: bool = False) -> np.ndarray:
    is_plain = image.mode[0] in "IF" or image.mode == "L" or (as_labels and image.mode == "P")
    return np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))


def without_alpha(values: np.ndarray) -> np.ndarray:
    """Of grey or RGB values, `[H, W, C]`."""
    return values[..., : 3 if values.shape[2] > 2 else 1]


def as_planes(values: np.ndarray, channels: int, name: str) -> np.ndarray:
    """`[H, W, C]` as `[channels, H, W]`. Grey and RGB stand in for each other."""
    planes = values.transpose(2, 0, 1)
    if len(planes) != channels and {len(planes), channels} != {1, 3}:
        raise ConfigError(
            f"{name}: the image has {len(planes)} channels, and those of training had {channels}. "
            "Give it the same channels."
        )
    if planes.dtype.kind == "f" and not np.isfinite(planes).all():
        raise ConfigError(f"{name}: the image has NaN or infinite pixels. Fill them in.")
    if len(planes) > channels:
        planes = np.tensordot(_LUMA, planes, 1)[None].astype(np.float32)
    planes = planes.view(np.uint8).clip(0, 1) if planes.dtype == bool else planes
    return np.broadcast_to(planes, (channels, *planes.shape[1:]))


def read_label_values(path: _Path) -> np.ndarray:
    """`[H, W]` whole numbers. Each colour is one, and black is 0."""
    values = read(path, as_labels=True)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise ConfigError(f"{path}: the labels are not whole numbers. Export them again.")
    values = values.astype(np.int64)
    return values[..., :3] @ np.array([2**32, 2**16, 1]) if values.shape[2] > 2 else values[..., 0]
