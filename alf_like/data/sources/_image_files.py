"""Finds the images under a folder."""

import heapq
import os
from pathlib import Path

from alf_like.core.errors import ConfigError

# Pillow cannot read HEIC, but a phone's photographs should be reported, not passed over.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
)
_HIDDEN = (".", "__MACOSX", "@eaDir")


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
