"""Weights & Biases."""

import os
import shutil
from pathlib import Path
from typing import Any

from alf_like._storage.scalars import ENV_STEPS_GROUP, Point
from alf_like._storage.tracking.job import Job

# Even offline, wandb reports its errors, and its system monitor may ask a cloud's metadata address.
_QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_CONSOLE": "off",
}


class WandbRun:
    """A server says which step it has reached. An offline run cannot be added to, so each start
    writes it anew, and removes the old copy."""

    def __init__(self, job: Job) -> None:
        arguments = dict(job.arguments)
        if mode := arguments.pop("mode"):
            os.environ["WANDB_MODE"] = mode
        os.environ.pop("WANDB_SERVICE", None)  # That of a run in the user's own process.
        defaults = {"WANDB_DIR": str(job.root), "WANDB_NAME": job.root.name}
        for name, value in (_QUIET | defaults | {"WANDB_X_STATS_PID": str(os.getppid())}).items():
            os.environ.setdefault(name, value)
        import wandb

        self._is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        arguments["resume"] = None if self._is_offline else "allow"
        self._run = run = wandb.init(id=job.run_id, **arguments)
        folder = Path(run.dir).parent
        for older in folder.parent.glob(f"offline-run-*-{job.run_id}*") if self._is_offline else ():
            if older != folder:
                shutil.rmtree(older, ignore_errors=True)
        run.config.update(job.config, allow_val_change=True)
        (file := Path(run.dir, "configured.gin")).write_text(job.gin_text, errors="replace")
        run.save(str(file), base_path=run.dir, policy="now")
        for prefix in ("", "eval/"):
            run.define_metric(f"{prefix}{ENV_STEPS_GROUP}*", step_metric="env_steps")
        self._first_step = self._step = run.step
        self._row: dict[str, Any] = {}

    def log(self, points: list[Point]) -> None:
        """W&B takes each step once, so a step's row waits until the next one begins."""
        for point in points:
            if point.step < self._first_step:
                continue
            if point.step > self._step:
                self._commit()
                self._step = point.step
            self._row |= {point.tag: point.value, "_timestamp": point.time}
            if point.env_steps is not None:
                self._row["env_steps"] = point.env_steps

    def _commit(self) -> None:
        if self._row:
            self._run.log(self._row, step=self._step, commit=True)
        self._row = {}

    def finish(self, state: str) -> None:
        if self._is_offline or state != "interrupted":  # A resume may add this step's evaluation.
            self._commit()
        self._run.finish(exit_code=int(state == "failed"))
