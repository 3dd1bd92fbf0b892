"""Keeps what `play` plays, and writes it as demonstrations."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optree

from alf_like._process.memory import describe_bytes, free_bytes
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data import Episode, save_demonstrations
from alf_like.data._demonstrations.episode import Array
from alf_like.environments._actions import batch_converter
from alf_like.environments._spaces import Leaf
from alf_like.environments.batched import BatchedEnvironment

# Free memory is looked at each time that this much more is held, and the reserve is for saving.
_CHECK_BYTES, _RESERVE_BYTES = 2**24, 2**28


def writable_new_file(name: str) -> Path:
    """The path for `--save_demonstrations`, refused now if saving there later would fail."""
    path = Path(os.path.expanduser(name))
    if not name or name.endswith(os.sep) or os.path.isdir(path):
        raise ConfigError(
            f"--save_demonstrations takes a file name such as demos.npz, not {name!r}."
        )
    try:
        with contextlib.suppress(FileNotFoundError):
            path.lstat()
            raise ConfigError(
                f"--save_demonstrations: {path} exists already. Choose another name, or delete it."
            )
        folder = next(folder for folder in path.parents if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f"--save_demonstrations: cannot write {path}: {error.strerror}. Choose another place."
        ) from None
    return path


class Recording:
    """The time steps of episodes, in the order of their starts, as one buffer for each field."""

    def __init__(self, environment: BatchedEnvironment, path: Path) -> None:
        self._interface = environment._interface
        self._path = path
        self._now = environment._table.arrays
        self._leaves, self._structure = optree.tree_flatten(self._now)
        self._episodes: list[list[bytearray]] = []
        self._playing: dict[int, list[bytearray]] = {}
        self._row_bytes = environment._table.used_bytes
        self._num_bytes = self._checked_at = 0

    def note(self, row: int) -> None:
        """Keep the time step that an environment shows now."""
        if self._now.step_type[row] == StepType.FIRST:
            self._playing[row] = [bytearray() for _ in self._leaves]
            self._episodes.append(self._playing[row])
        for buffer, leaf in zip(self._playing[row], self._leaves):
            buffer += leaf[row].tobytes()
        self._num_bytes += self._row_bytes
        if self._num_bytes >= self._checked_at + _CHECK_BYTES:
            self._checked_at = self._num_bytes
            self._check_memory()

    def _check_memory(self) -> None:
        if free_bytes() >= _RESERVE_BYTES:
            return
        raise ConfigError(
            f"--save_demonstrations: memory is running out, with {describe_bytes(self._num_bytes)} "
            f"recorded. That much is saved in {self.save()}, with the unfinished episodes as time "
            "limits. Record the rest into other files, each with a --random_seed of its own."
        )

    def save(self) -> Path:
        """Write the file, under a numbered name if another has taken its place in the meantime."""
        wanted = self._path
        numbered = (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2))
        path = next(p for p in itertools.chain([wanted], numbered) if not os.path.lexists(p))
        episodes = (self._episode(self._steps(buffers)) for buffers in self._episodes)
        save_demonstrations(path, (episode for episode in episodes if len(episode.rewards)))
        return path

    def _steps(self, buffers: list[bytearray]) -> Any:
        return self._structure.unflatten(
            np.frombuffer(buffer, leaf.dtype).reshape(-1, *leaf.shape[1:])
            for buffer, leaf in zip(buffers, self._leaves)
        )

    def _episode(self, steps: TimeStep) -> Episode:
        taken = map_structure(lambda part: part[1:], steps.prev_action)
        return Episode(
            map_structure(_as_given, steps.observation, self._interface.observation_space),
            batch_converter(self._interface.action_space)(taken),
            steps.reward[1:],
            terminated=bool(steps.discount[-1] == 0),
        )


def _as_given(observations: Array, space: Leaf) -> Array:
    """Back in the space's numbering and type. Widening float32 would bring no digits back."""
    if space.kind != "Box":
        return (observations + space.low).astype(space.dtype)
    return (
        observations if space.dtype == "float64" else observations.astype(space.dtype, copy=False)
    )
