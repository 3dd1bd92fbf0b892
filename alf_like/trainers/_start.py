"""Decides, before anything is built or written, what a command means for its folder."""

from __future__ import annotations

import dataclasses
import secrets
from pathlib import Path

from alf_like.core.schedulers import _LIMITS, Progress
from alf_like.runtime._checkpoints import Checkpoint, CheckpointStore, Damaged
from alf_like.trainers._record import Change, RunRecord, current_record, refuse
from alf_like.trainers._saver import saved_progress
from alf_like.trainers.config import TrainerConfig


@dataclasses.dataclass(frozen=True)
class Finished:
    """The last checkpoint of a finished run, and its counters."""

    checkpoint: Checkpoint
    progress: Progress


@dataclasses.dataclass(frozen=True)
class Start:
    """
    Attributes:
        stored: The record of the run that the folder holds.
        has_checkpoint: Whether there is anything to resume from.
        finished: How that run ended, if there is nothing left to do.
    """

    seed: int
    stored: RunRecord | None = None
    has_checkpoint: bool = False
    finished: Finished | None = None


def budget_of(config: TrainerConfig) -> Progress:
    return Progress(**{limit: getattr(config, limit) or 0 for limit in _LIMITS})


def plan_start(config: TrainerConfig, root: Path) -> Start:
    """Raises `ConfigError` if `config` would mix another experiment into the folder."""
    stored = RunRecord.read(root)
    if stored is None:
        return Start(secrets.randbelow(2**31) if config.random_seed is None else config.random_seed)
    seed = stored.seed if config.random_seed is None else config.random_seed
    # Until things are built their defaults are not known, so the stored ones stand in.
    wanted = current_record(config, seed)
    wanted = dataclasses.replace(wanted, defaults=stored.defaults + wanted.defaults)
    changes = stored.changes_in(wanted)
    if foreign := [change for change in changes if change.is_another_experiment]:
        raise refuse(foreign, f"{root} holds another experiment. Give this one a new --root_dir:")
    last = _finished(root)
    if last is None:
        return Start(seed, stored, bool(CheckpointStore(root).folders()))
    changes = RunRecord(**last.checkpoint.manifest["run"]).changes_in(wanted)
    # A limit that the command leaves as it was keeps the value that live.gin may have given it.
    progress, budget = last.progress, budget_of(config)
    for limit in _LIMITS:
        if any(change.key == f"TrainerConfig.{limit}" for change in changes):
            setattr(progress, limit, getattr(budget, limit))
    if not progress._parts_done(1):
        return Start(seed, stored, True)
    if changes:
        raise refuse(
            changes,
            f"the run in {root} has finished. To go on with these changes, raise its budget too; "
            "to start again, use a new --root_dir:",
        )
    return Start(seed, stored, True, last)


def _finished(root: Path) -> Finished | None:
    folders = CheckpointStore(root).folders()
    try:
        checkpoint = Checkpoint.open(folders[0][2]) if folders else None
        if checkpoint is None or not checkpoint.manifest["finished"]:
            return None
        checkpoint.read("policy")
        return Finished(checkpoint, saved_progress(checkpoint, checkpoint.read("training")))
    except Damaged:
        return None


def check_changes(
    root: Path, stored: RunRecord, wanted: RunRecord, environment_selectors: set[str]
) -> list[Change]:
    """The changes to a run that is about to resume. Refuses those that cannot be applied."""
    changes = stored.changes_in(wanted)
    fixed = [
        change
        for change in changes
        if change.is_structural
        or (
            getattr(change.configurable, "selector", None) in environment_selectors
            and not change.key.startswith("eval/")
        )
    ]
    if not fixed and stored.start_sha256 != wanted.start_sha256:
        # They set a starting value, which the checkpoint would overwrite.
        fixed = [change for change in changes if not change.key.startswith("TrainerConfig.")]
    if fixed and CheckpointStore(root).folders():
        raise refuse(
            fixed,
            f"the run in {root} cannot take these changes. Undo them, or use a new --root_dir:",
        )
    return changes
