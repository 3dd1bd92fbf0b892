"""Saving and loading demonstrations: whole episodes, as a Gymnasium environment saw them."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from alf_like.core.errors import ConfigError
from alf_like.data._demonstrations.episode import Episode, checked_episodes
from alf_like.data._demonstrations.minari_dataset import MINARI_PREFIX, read_minari
from alf_like.data._demonstrations.npz import read_episodes, write_episodes

__all__ = ["Episode", "load_demonstrations", "save_demonstrations"]


def save_demonstrations(path: str | os.PathLike[str], episodes: Iterable[Episode]) -> None:
    """Write an `.npz` file at exactly `path`. One that is there is replaced whole or not at all."""
    checked = checked_episodes(episodes, f"cannot save {os.fspath(path)}")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not target.is_file():
            raise ConfigError(f"cannot save {os.fspath(path)}: it is not a file. Give a file name.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            with Path(folder, target.name).open("wb") as file:
                write_episodes(file, checked)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise ConfigError(
            f"cannot save {os.fspath(path)}: {error.strerror}. Choose another place."
        ) from None


def load_demonstrations(source: str | os.PathLike[str]) -> list[Episode]:
    """The episodes of an `.npz` file, or of a local Minari dataset as `'minari:<dataset id>'`."""
    if isinstance(source, str) and source.startswith(MINARI_PREFIX):
        return checked_episodes(read_minari(source), source)
    path = Path(os.path.expanduser(source))
    return checked_episodes(read_episodes(path), str(path))
