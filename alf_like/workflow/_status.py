"""The work of the `status` command. It only reads, and does not load torch."""

import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from alf_like._storage.run_folder import read_status
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import Progress
from alf_like.workflow._text_table import aligned, printable

_HEADER = ("run", "state", "progress", "iteration", "env steps", "score", "best", "checkpoints")
# The first that a run has is what its best checkpoint is chosen by, with this sign.
_SCORES = {"Metrics/AverageReturn": 1, "eval/validation_acc": 1, "eval/validation_loss": -1}
# A live run writes its status every 2 s. The rest allows for clocks and network file systems.
_SILENT_SECONDS = 60


def runs_under(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        is_run = "run.json" in files or (
            "status.json" in files and "pid" in read_status(Path(folder))
        )
        subfolders[:] = [] if is_run else sorted(s for s in subfolders if not s.startswith("."))
        if is_run:
            yield Path(folder)


def state_of(status: dict[str, Any]) -> str:
    if status.get("state") != "running":
        return status.get("state", "unknown")
    is_here = status["host"] == socket.gethostname()
    is_silent = time.time() - status["time"] > _SILENT_SECONDS
    if is_here and not psutil.pid_exists(status["pid"]):
        return "killed"
    return "silent" if is_silent else f"running (pid {status['pid']})"


def progress_of(status: dict[str, Any]) -> Progress:
    return Progress(**{key: status[key] for key in vars(Progress()) if key in status})


def _score_text(score: float | None) -> str:
    return "-" if score is None else format(score, ".3g" if 0 < abs(score) < 1 else ",.1f")


def _row(name: str, run: Path, status: dict[str, Any]) -> tuple[str, ...]:
    progress = progress_of(status)
    latest = status.get("eval", {})
    scores = (sign * latest[tag] for tag, sign in _SCORES.items() if latest.get(tag) is not None)
    count = len(list(run.glob("checkpoints/ckpt-*")))
    newest = status.get("checkpoint_iteration")
    return (
        name,
        state_of(status),
        f"{progress.fraction:.0%}" if progress.has_budget else "-",
        f"{progress.iteration:,}",
        f"{progress.env_steps:,}",
        _score_text(next(scores, None)),
        _score_text((status.get("best") or {}).get("score")),
        f"{count}, newest at {newest}" if count and newest is not None else str(count),
    )


def describe_runs(root_dir: str) -> str:
    """A table of the runs under a folder, with notes on errors, early ends and inexact resumes."""
    root = Path(root_dir).expanduser()
    rows: list[tuple[str, ...]] = [_HEADER]
    notes = []
    for run in runs_under(root):
        name = printable(str(run if run == root else run.relative_to(root)))
        status = read_status(run)
        rows.append(_row(name, run, status))
        if status.get("error"):
            notes.append(f"{name}: {printable(status['error'].splitlines()[0])}")
        is_early = status.get("state") == "finished" and progress_of(status).fraction < 1
        if is_early and status.get("stop_reason"):
            notes.append(f"{name}: {printable(status['stop_reason'])}.")
        if status.get("exact_resume") is False:
            notes.append(f"{name}: a resume was not exact; see status.json.")
    if len(rows) == 1:
        raise ConfigError(f"there is no run in or under {root}. Give another --root_dir.")
    return "\n".join([aligned(rows), *[""] * bool(notes), *notes])
