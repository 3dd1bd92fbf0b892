"""Decides, before anything is built or written, what a command means for its folder."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

from alf_like._storage.checkpoints import Checkpoint, CheckpointStore, Damaged
from alf_like._storage.record import Change, RunRecord, refuse
from alf_like._storage.saver import saved_progress
from alf_like.core.schedulers import _LIMITS, Progress
from alf_like.trainers._ending import THRESHOLD_SETTINGS, Threshold, spent_limit
from alf_like.trainers._resume.changes import current_record, is_another_experiment, is_phase_length
from alf_like.trainers.config import TrainerConfig


@dataclasses.dataclass(frozen=True)
class Finished:
    """The last checkpoint of a finished run, its counters, why it ended and what would go on."""

    checkpoint: Checkpoint
    progress: Progress
    reason: str
    remedy: str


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
    limits: Any = {limit: getattr(config, limit) or 0 for limit in _LIMITS}
    return Progress(**limits)


def wanted_record(config: TrainerConfig, seed: int, stored: RunRecord) -> RunRecord:
    """Until things are built their defaults are not known, so the stored ones stand in."""
    wanted = current_record(config, seed)
    return dataclasses.replace(wanted, defaults=stored.defaults + wanted.defaults)


def plan_start(config: TrainerConfig, root: Path) -> Start:
    """Raises `ConfigError` if `config` would mix another experiment into the folder."""
    stored = RunRecord.read(root)
    if stored is None:
        return Start(secrets.randbelow(2**31) if config.random_seed is None else config.random_seed)
    seed = stored.seed if config.random_seed is None else config.random_seed
    wanted = wanted_record(config, seed, stored)
    changes = stored.changes_in(wanted)
    if foreign := [change for change in changes if is_another_experiment(change)]:
        raise refuse(foreign, f"{root} holds another experiment. Give this one a new --root_dir:")
    last = _last_checkpoint_if_finished(root)
    if last is None:
        return Start(seed, stored, bool(CheckpointStore(root).folders()))
    checkpoint, progress = last
    changes = RunRecord(**checkpoint.manifest["run"]).changes_in(wanted)
    finished = _still_finished(checkpoint, progress, config, changes)
    if finished is not None and changes:
        raise refuse(
            changes,
            f"the run in {root} has finished: {finished.reason}. To go on with these changes, "
            f"{finished.remedy} too; to start again, use a new --root_dir:",
        )
    return Start(seed, stored, True, finished)


def _still_finished(
    last: Checkpoint, progress: Progress, config: TrainerConfig, changes: list[Change]
) -> Finished | None:
    # A limit that the command leaves as it was keeps the value that live.gin may have given it.
    changed = {change.key.removeprefix("TrainerConfig.") for change in changes}
    if any(map(is_phase_length, changes)):  # Their sum may be the budget.
        changed.add("num_iterations")
    budget: Any = {name: getattr(config, name) or 0 for name in _LIMITS if name in changed}
    bounds = {name: getattr(config, name) for name in THRESHOLD_SETTINGS if name in changed}
    threshold = Threshold.of(last.manifest.get("threshold", {}) | bounds)
    passed = threshold.passed_by(last.manifest.get("metrics", {}).get(threshold.stop_metric))
    spent = spent_limit(dataclasses.replace(progress, **budget))
    reason = passed or spent
    remedies = [spent and "raise its budget", passed and "make its threshold stricter or None"]
    remedy = " and ".join(filter(None, remedies))
    return None if reason is None else Finished(last, progress, reason, remedy)


def _last_checkpoint_if_finished(root: Path) -> tuple[Checkpoint, Progress] | None:
    folders = CheckpointStore(root).folders()
    try:
        checkpoint = Checkpoint.open(folders[0][2]) if folders else None
        if checkpoint is None or not checkpoint.manifest["finished"]:
            return None
        checkpoint.read("policy")
        return checkpoint, saved_progress(checkpoint, checkpoint.read("training"))
    except Damaged:
        return None
