"""Saves a run's state tree, and brings it back from the newest checkpoint that is whole."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from alf_like.core._plain import decode, encode
from alf_like.core._streams import GlobalStreams, isolated_streams
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.schedulers import Progress
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.runtime._agent import Agent, weights_sha256
from alf_like.runtime._checkpoints import Checkpoint, CheckpointStore, Damaged
from alf_like.runtime._python_state import Snapshot
from alf_like.runtime._replay_chunks import ReplayChunks
from alf_like.trainers._record import Change, refuse

_log = logging.getLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _shapes(state: Any, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(state, Tensor):
        yield path, tuple(state.shape)
    elif isinstance(state, dict | list):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _shapes(item, f"{path}/{key}" if path else str(key))


def _fixed_shapes(policy: dict[str, Any], training: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors whose shapes follow from the configuration."""
    rank = training["ranks"][0]
    fixed = {
        "weights": policy["weights"],
        "transformers": policy["transformers"],
        "optimizers": training["shared"]["learner"]["optimizers"],
        "actor": rank.get("collector", {}).get("actor"),
        "replay": {"newest": rank.get("replay", {}).get("newest")},
    }
    return dict(_shapes(fixed, ""))


def saved_progress(checkpoint: Checkpoint, training: dict[str, Any]) -> Progress:
    """The counters and the budget of a checkpoint, whose `training` part has been read."""
    saved = checkpoint.manifest["progress"]
    if "episodes" not in saved:  # Format 1 may have the count with the collector instead.
        saved = saved | {"episodes": training["ranks"][0]["collector"]["num_episodes"]}
    return Progress(**saved)


class Saver:
    """
    Args:
        shared: The parts of the state tree that all ranks of a run have in common.
        per_rank: The parts that each has for itself.
        before_loading: Gets a checkpoint's shared part, and gives the tree the shape that it had.

    Attributes:
        lost_replay: After `restore`, why the replay buffer is empty, if it should not be.
    """

    def __init__(
        self,
        root: Path,
        agent: Agent,
        progress: Progress,
        shared: dict[str, Stateful],
        per_rank: dict[str, Stateful],
        buffer: ReplayBuffer | None,
        before_loading: Callable[[dict[str, Any]], None],
    ) -> None:
        self._before_loading = before_loading
        self._store = CheckpointStore(root)
        self._agent = agent
        self._progress = progress
        self._shared, self._per_rank = shared, per_rank
        self._buffer = buffer
        self._chunks = None if buffer is None else ReplayChunks(root, buffer)
        self._unusable: list[Path] = []
        self._watch_attributes()
        # Taking the state now also finds what cannot be saved, before any work depends on it.
        self._present_shapes()
        self._warned = agent.declared_names()
        self.lost_replay: str | None = None

    def _present_shapes(self) -> dict[str, tuple[int, ...]]:
        return _fixed_shapes(self._agent.policy_state(), self._training_state())

    def _training_state(self) -> dict[str, Any]:
        rank = {name: part.state_dict() for name, part in self._per_rank.items()}
        rank["global_streams"] = encode(GlobalStreams.state_dict())
        if self._buffer is not None:
            rank["replay"] = self._buffer.state_dict()
        shared = {name: part.state_dict() for name, part in self._shared.items()}
        return {"shared": shared, "ranks": [rank]}

    def save(self, manifest: dict[str, Any], keep_checkpoints: int | None) -> Checkpoint:
        """Write a checkpoint. If that raises `OSError`, the earlier ones are as they were."""
        with isolated_streams():
            policy, training = self._agent.policy_state(), self._training_state()
        self._warn_of_undeclared_state(policy)
        parameters = dict(self._agent.algorithm.named_parameters())
        for name, value in (policy["weights"] | policy["transformers"]).items():
            # A buffer may well hold an infinity, as a running minimum does at first.
            is_nan = isinstance(value, Tensor) and value.isnan().any()
            if is_nan or (name in parameters and value.isinf().any()):
                raise TrainingError(f"the weights '{name}' are not finite, and were not saved.")
        chunks = None
        if self._buffer is not None and self._chunks is not None:
            is_cheap = self._buffer.size == 0
            chunks = self._chunks.save() if self._buffer.enable_checkpoint or is_cheap else None
        manifest = {
            "progress": vars(self._progress).copy(),
            "weights_sha256": weights_sha256(policy),
            **manifest,
            "replay": chunks,
        }
        checkpoint = self._store.write(manifest, {"policy": policy, "training": training})
        with contextlib.suppress(OSError):  # What is left over goes after the next save.
            kept = self._store.prune(keep_checkpoints)
            if self._chunks is not None:
                self._chunks.delete_all_but(c for k in kept[:2] for c in k.manifest["replay"] or ())
        return checkpoint

    def _watch_attributes(self) -> None:
        roots = {"algorithm": self._agent.algorithm, "data transformer": self._agent.transformers}
        self._attributes = {k: Snapshot(root, tensor_values=True) for k, root in roots.items()}

    def _warn_of_undeclared_state(self, policy: dict[str, Any]) -> None:
        self._warned.update(policy["weights"], policy["transformers"])
        for owner, snapshot in self._attributes.items():
            for name in sorted({*snapshot.changes(), *snapshot.iterators} - self._warned):
                self._warned.add(name)
                _log.warning(
                    "The %s's attribute '%s' changes in training but is not saved, so a resumed "
                    "run will differ. Make it a buffer%s.",
                    owner,
                    name,
                    ", or name it in declare_state" if owner == "algorithm" else "",
                )

    def restore(self, changes: Sequence[Change]) -> Checkpoint | None:
        """Load the newest usable checkpoint, if the run has any. It writes nothing."""
        folders = [folder for _, _, folder in self._store.folders()]
        if not folders:
            return None
        without_replay = None
        for folder in folders:
            try:
                checkpoint = Checkpoint.open(folder)
                policy, training = checkpoint.read("policy"), checkpoint.read("training")
            except Damaged as problem:
                _log.warning("Skipping a checkpoint: %s.", problem)
                continue
            self._before_loading(training["shared"])
            self._check_fit(self._present_shapes(), _fixed_shapes(policy, training), changes)
            problem_with_replay = self._load_replay(checkpoint, training)
            if problem_with_replay is None:
                self.lost_replay = None
                return self._load(checkpoint, policy, training, folders)
            if without_replay is not None:
                break  # Only the newest two have replay.
            without_replay, self.lost_replay = (checkpoint, policy, training), problem_with_replay
            if checkpoint.manifest["replay"] is None:
                break
            _log.warning("The replay of %s is unusable: %s.", folder.name, problem_with_replay)
        if without_replay is None:
            raise ConfigError(
                f"every checkpoint in {self._store.folder} is damaged. Restore them from a backup, "
                "or start again with a new --root_dir."
            )
        assert self._buffer is not None
        self._buffer._forget()
        return self._load(*without_replay, folders)

    def _check_fit(
        self, expected: dict[str, Any], saved: dict[str, Any], changes: Sequence[Change]
    ) -> None:
        for name in sorted(expected.keys() | saved.keys()):
            if expected.get(name) != saved.get(name):
                then, now = (shapes.get(name, "absent") for shapes in (saved, expected))
                cause = "these changes" if changes else "the change to the code"
                raise refuse(
                    changes,
                    f"the checkpoint does not fit: '{name}' was {then} and is now {now}. Use a new "
                    f"--root_dir, or undo {cause}{':' if changes else '.'}",
                )

    def _load_replay(self, checkpoint: Checkpoint, training: dict[str, Any]) -> str | None:
        if self._buffer is None or self._chunks is None:
            return None
        if checkpoint.manifest["replay"] is None:
            return "ReplayBuffer.enable_checkpoint is off"
        try:
            self._buffer.load_state_dict(training["ranks"][0]["replay"])
            self._chunks.load(checkpoint.manifest["replay"])
        except Damaged as problem:
            return str(problem)
        return None

    def _load(
        self,
        checkpoint: Checkpoint,
        policy: dict[str, Any],
        training: dict[str, Any],
        folders: list[Path],
    ) -> Checkpoint:
        self._unusable = folders[: folders.index(checkpoint.folder)]
        self._progress.load_state_dict(saved_progress(checkpoint, training).state_dict())
        self._agent.load_policy_state(policy)
        rank = training["ranks"][0]
        for parts, state in ((self._shared, training["shared"]), (self._per_rank, rank)):
            for name, part in parts.items():
                part.load_state_dict(state[name])
        GlobalStreams.load_state_dict(decode(rank["global_streams"]))
        self._watch_attributes()
        return checkpoint

    def set_aside_unusable(self) -> None:
        """Move the checkpoints that `restore` skipped, which the run is about to live again."""
        for folder in self._unusable:
            self._store.set_aside(folder)
