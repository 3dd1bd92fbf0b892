"""Finds and reads the sources that a setting names."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from alf_like.core.errors import ConfigError
from alf_like.data._demonstrations.episode import Episode, checked_episodes
from alf_like.data._demonstrations.minari_dataset import MINARI_PREFIX
from alf_like.data.demonstrations import load_demonstrations

Source = str | os.PathLike[str] | Callable[[], Iterable[Episode]]
Folders = Iterable[str | os.PathLike[str]]


class Recording:
    """The episodes of some sources. A relative path is looked for here, and then in `folders`.

    Attributes:
        key: The setting that names them.
        sources: What to call each, and its episodes.
        num_rows: Of time steps. An episode of T actions has T + 1.
    """

    def __init__(self, sources: Sequence[Source], folders: Folders, key: str) -> None:
        self.key, folders = key, list(folders)
        with self.blamed():
            self.sources = [_read(source, folders) for source in sources]
        self.name = ", ".join(name for name, _ in self.sources)
        self.num_episodes = len(self.episodes())
        self.num_rows = sum(len(episode.rewards) + 1 for episode in self.episodes())

    def episodes(self) -> list[Episode]:
        return [episode for _, episodes in self.sources for episode in episodes]

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            error.parameter = error.parameter or self.key
            raise


def _read(source: Source, folders: Folders) -> tuple[str, list[Episode]]:
    """What to call the source, and its episodes."""
    if callable(source):
        name = f"{getattr(source, '__name__', type(source).__name__)}()"
        return name, checked_episodes(source(), name)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            "a source of episodes is a path, 'minari:<dataset id>' or a function that "
            "returns Episodes (in gin, @my_expert without parentheses), not "
            f"{type(source).__name__}."
        )
    if not (isinstance(source, str) and source.startswith(MINARI_PREFIX)):
        source = _located(Path(os.path.expanduser(source)), folders)
    return os.fspath(source), load_demonstrations(source)


def _located(path: Path, folders: Folders) -> Path:
    if path.is_absolute() or os.path.exists(path):
        return path
    for folder in folders:
        if os.path.exists(folder / path):
            return folder / path
    searched = " or ".join(dict.fromkeys(map(os.path.abspath, [".", *folders])))
    raise ConfigError(
        f"there is no file {path} in {searched}. Record one with `play --save_demonstrations`, or "
        "write 'minari:<dataset id>' for a Minari dataset."
    )
