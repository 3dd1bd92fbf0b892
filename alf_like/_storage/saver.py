"""Saves a run's state tree, and brings it back from the newest checkpoint that is whole."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from alf_like._runtime.agent import Agent, weights_sha256
from alf_like._storage.checkpoints import Checkpoint, CheckpointStore, Damaged
from alf_like._storage.record import Change, refuse
from alf_like._storage.replay_chunks import Chunk, ReplayChunks
from alf_like.core import _ranks
from alf_like.core._plain import decode, encode
from alf_like.core._streams import GlobalStreams, isolated_streams
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import map_structure
from alf_like.core.schedulers import Progress
from alf_like.data.replay_buffer import ReplayBuffer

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
        saved_ranks: After `restore`, how many ranks the checkpoint has.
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
        self._ranks = _ranks.current()
        self.saved_ranks = self._ranks.size
        self._chunks = None if buffer is None else ReplayChunks(root, buffer, self._ranks.rank)
        self._has_drifted = False
        self._unusable: list[Path] = []
        # Taking the state now also finds what cannot be saved, before any work depends on it.
        self._present_shapes()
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
        parameters = dict(self._agent.algorithm.named_parameters())
        for name, value in (policy["weights"] | policy["transformers"]).items():
            # A buffer may well hold an infinity, as a running minimum does at first.
            is_nan = isinstance(value, Tensor) and value.isnan().any()
            if is_nan or (name in parameters and value.isinf().any()):
                raise TrainingError(f"the weights '{name}' are not finite, and were not saved.")
        chunks = self._on_each_rank(self._save_replay)
        if self._ranks.size > 1:
            training["ranks"] = self._gather_ranks(policy, training, parameters)
        manifest = {
            "progress": vars(self._progress).copy(),
            "weights_sha256": weights_sha256(policy),
            **manifest,
            "replay": None if chunks[0] is None else list(itertools.chain(*chunks)),
        }
        parts = {"policy": policy, "training": training}
        return self._on_each_rank(
            lambda: self._ranks.is_first and self._write(manifest, parts, keep_checkpoints)
        )[0]

    def _on_each_rank(self, write: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If one cannot write, all raise its error."""
        try:
            result = write()
        except OSError as error:
            result = error
        results = self._ranks.gather(result)
        for error_of_rank in (each for each in results if isinstance(each, OSError)):
            raise error_of_rank
        return results

    def _save_replay(self) -> list[Chunk] | None:
        if self._buffer is None or self._chunks is None:
            return None
        is_cheap = self._ranks.all(self._buffer.size == 0)
        return self._chunks.save() if self._buffer.enable_checkpoint or is_cheap else None

    def _gather_ranks(
        self, policy: dict[str, Any], training: dict[str, Any], parameters: Collection[str]
    ) -> list[dict[str, Any]]:
        """Each rank's part. From rank 1 on it has `differences` from rank 0's shared parts."""
        own, weights = training["ranks"][0], policy["weights"]
        if not self._ranks.is_first:
            learner = {k: v for k, v in training["shared"]["learner"].items() if k != "optimizers"}
            buffers = {name: value for name, value in weights.items() if name not in parameters}
            own["differences"] = {
                "shared": training["shared"] | {"learner": learner},
                "policy": policy | {"weights": buffers},
            }
        digest = weights_sha256({"weights": {name: weights[name] for name in parameters}})
        on_cpu = map_structure(lambda x: x.cpu() if isinstance(x, Tensor) else x, own)
        digests, parts = zip(*self._ranks.gather((digest, on_cpu)))
        if len(set(digests)) > 1 and not self._has_drifted:
            self._has_drifted = True
            _log.warning(
                "The ranks' weights differ, and those of rank 0 are saved. Either code changes "
                "them outside the optimizers, or the machines are of different kinds."
            )
        return list(parts)

    def _write(
        self, manifest: dict[str, Any], parts: dict[str, Any], keep_checkpoints: int | None
    ) -> Checkpoint:
        checkpoint = self._store.write(manifest, parts)
        with contextlib.suppress(OSError):  # What is left over goes after the next save.
            kept = self._store.prune(keep_checkpoints)
            if self._chunks is not None:
                self._chunks.delete_all_but(c for k in kept[:2] for c in k.manifest["replay"] or ())
        return checkpoint

    def restore(self, changes: Sequence[Change]) -> Checkpoint | None:
        """Load the newest usable checkpoint, if the run has any. It writes nothing."""
        folders = [folder for _, _, folder in self._store.folders()]
        if len(set(map(tuple, self._ranks.gather([folder.name for folder in folders])))) > 1:
            raise ConfigError(
                f"the ranks see different checkpoints in {self._store.folder}. Put --root_dir on a "
                "file system that all machines share."
            )
        if not folders:
            return None
        without_replay = None
        for folder in folders:
            problem = None
            try:
                checkpoint = Checkpoint.open(folder)
                policy, training = checkpoint.read("policy"), checkpoint.read("training")
            except Damaged as damage:
                problem = str(damage)
            if problem := self._first_of_any_rank(problem):
                _log.warning("Skipping a checkpoint: %s.", problem)
                continue
            self._before_loading(training["shared"])
            self._check_fit(self._present_shapes(), _fixed_shapes(policy, training), changes)
            problem_with_replay = self._first_of_any_rank(self._load_replay(checkpoint, training))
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

    def _first_of_any_rank(self, problem: str | None) -> str | None:
        return next(filter(None, self._ranks.gather(problem)), None)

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
        if self._ranks.rank >= len(training["ranks"]):
            return None
        try:
            self._buffer.load_state_dict(training["ranks"][self._ranks.rank]["replay"])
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
        self.saved_ranks, shared = len(training["ranks"]), training["shared"]
        is_new = self._ranks.rank >= self.saved_ranks
        rank = self._as_new_rank(training) if is_new else training["ranks"][self._ranks.rank]
        if (own := rank.get("differences")) is not None:
            policy = own["policy"] | {"weights": policy["weights"] | own["policy"]["weights"]}
            shared = own["shared"] | {"learner": shared["learner"] | own["shared"]["learner"]}
        self._agent.load_policy_state(policy)
        for parts, state in ((self._shared, shared), (self._per_rank, rank)):
            for name, part in parts.items():
                part.load_state_dict(state[name])
        GlobalStreams.load_state_dict(decode(rank["global_streams"]))
        return checkpoint

    def _as_new_rank(self, training: dict[str, Any]) -> dict[str, Any]:
        """The part of a rank that the checkpoint lacks, which keeps its fresh streams."""
        first, fresh = training["ranks"][0], self._training_state()
        own, learner = fresh["ranks"][0], fresh["shared"]["learner"]
        training["shared"]["learner"] |= {
            k: learner[k] for k in ("stream", "running") if k in learner
        }
        if "collector" in own:
            own["collector"] |= {
                k: first["collector"][k] for k in ("recent_episodes", "refill_until")
            }
        return own | {name: first[name] for name in ("dataset",) if name in own}

    def start_writing(self, root: Path) -> None:
        """Also sets aside the checkpoints that `restore` skipped, as the run lives them again."""
        self._store = CheckpointStore(root)
        if self._chunks is not None:
            self._chunks.move_to(root)
        for folder in self._unusable if self._ranks.is_first else ():
            self._store.set_aside(self._store.folder / folder.name)
