"""From a Pillow image of any size and mode to pixels of one shape."""

import contextlib
import functools
import logging
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from alf_like.core import _rules

_log = logging.getLogger(__name__)

_MAX_INFERRED_SIDE = 64
_BACKGROUND = (128, 128, 128, 255)  # Both black and white drawings show on it.


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    """`(C, H, W)` of the upright image, from its header alone."""
    is_grey = Image.getmodebase(image.mode) == "L"
    if image.mode == "P" and image.palette is not None:
        mode, colours = image.palette.getdata()
        is_grey = mode == "RGB" and colours[0::3] == colours[1::3] == colours[2::3]
    width, height = image.size
    if "exif" in image.info:
        with contextlib.suppress(Exception):  # Damaged metadata does not spoil the pixels.
            if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                width, height = height, width
    return 1 if is_grey else 3, height, width


def common_shape(shapes: Sequence[tuple[int, int, int]]) -> tuple[int, int, int]:
    """Colour if any has it, and the median size, shrunk in proportion if it is large."""
    table = np.array(shapes)
    size = np.median(table[:, 1:], axis=0)
    height, width = (size * min(1, _MAX_INFERRED_SIDE / size.max())).round().clip(1)
    return int(table[:, 0].max()), int(height), int(width)


def pixels(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """uint8 of `shape`, `[C, H, W]`: upright, opaque and stretched to fit. May alter `image`."""
    channels, height, width = shape
    image.draft(None, (max(height, width),) * 2)
    image.load()
    if "exif" in image.info:
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    rows = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels)
    return rows.transpose(2, 0, 1)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255 instead of scaling."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= (brightest := values.max()) <= white:
        raise ValueError(f"its values are not all from 0 to {white}")
    if white > 255 >= brightest > 0:
        # Nobody fills 32 bits, so only the values say what white is. A PGM of 16 bits opens as I.
        if image.mode == "I" and image.format != "PPM" and _rules.version() >= 2:
            white = 255
        else:
            _warn_of_darkness()
    grey = (values * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = _BACKGROUND[0]
    return Image.fromarray(grey)


@functools.cache
def _warn_of_darkness() -> None:
    _log.warning(
        "An image whose white is 65,535 has no value above 255, so it is read as nearly black. If "
        "255 is meant to be white, save the images with 8 bits."
    )
