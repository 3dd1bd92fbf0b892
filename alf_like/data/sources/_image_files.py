"""Finds the images under a folder, and opens them."""

import contextlib
import heapq
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from alf_like.core.errors import ConfigError

# Pillow cannot read HEIC, but a phone's photographs should be reported, not passed over.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
)
_HIDDEN = (".", "__MACOSX", "@eaDir")
_MAX_PIXELS = 80_000_000


def image_names(root: Path, parameter: str | None = None) -> list[str]:
    """Sorted paths relative to `root`, with forward slashes.

    A folder is listed once, by the path with the fewest links, and no link leads above `root`.
    """
    names, pending = [], [(0, 0, "")]
    seen = set(Path(os.path.realpath(root)).parents)
    while pending:
        num_links, depth, prefix = heapq.heappop(pending)
        folder = Path(os.path.realpath(root / prefix))
        if folder in seen:
            continue
        seen.add(folder)
        try:
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(_HIDDEN)]
        except OSError as error:
            raise ConfigError(
                f"{root / prefix}: {error.strerror}. {parameter or 'The path'} must name a "
                "readable folder of images.",
                parameter,
            ) from None
        for entry in entries:
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                heapq.heappush(pending, (num_links + is_link, depth + 1, f"{prefix}{entry.name}/"))
            elif entry.name.lower().endswith(SUFFIXES) and (is_link or entry.is_file()):
                names.append(prefix + entry.name)
    return sorted(names)


@contextlib.contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ConfigError(
            f"{path}: the image has over {_MAX_PIXELS:,} pixels. Shrink or remove it."
        ) from None
    except UnidentifiedImageError:
        raise ConfigError(
            f"{path}: this is no image that Pillow can read. Convert it to PNG or JPEG, or "
            "remove it."
        ) from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise unreadable(path, error) from None


def unreadable(path: str | os.PathLike[str], error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(f"{path}: the image cannot be read: {cause}. Replace or remove it.")
