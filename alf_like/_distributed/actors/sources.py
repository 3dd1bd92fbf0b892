"""Finds the user's own modules, for actors on machines that lack them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from alf_like.core.errors import ConfigError

_MOST_BYTES = 100_000_000


def user_sources(folders: Sequence[str]) -> dict[str, bytes]:
    """The Python files of each loaded module or package in `folders` or on `PYTHONPATH`."""
    given = [*folders, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    roots = {Path(folder).resolve() for folder in given if folder}
    roots = {root for root in roots if root.name not in ("site-packages", "dist-packages")}
    files: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("alf_like", "__main__"):
            continue
        attributes = getattr(module, "__dict__", {})
        places = attributes.get("__path__") or [attributes.get("__file__")]
        for place in (Path(p).absolute() for p in places if isinstance(p, str)):
            if place.parent.resolve() in roots:
                found = place.rglob("*.py") if place.is_dir() else [place]
                files |= {str(f.relative_to(place.parent)): f for f in found if f.suffix == ".py"}
    if sum(file.stat().st_size for file in files.values()) > _MOST_BYTES:
        raise ConfigError(
            f"your modules have more than {_MOST_BYTES // 10**6} MB of source, too much to send to "
            "actors. Install them as a package on every machine of the cluster.",
            "TrainerConfig.ray_address",
        )
    return {name: file.read_bytes() for name, file in files.items()}
