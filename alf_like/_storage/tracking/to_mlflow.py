"""MLflow."""

import contextlib
import os
import posixpath
import re
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from alf_like._storage.scalars import Point
from alf_like._storage.tracking.job import Job

_ID_TAG = "alf_like.run_id"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain relative path."""
    plain = posixpath.normpath("/" + re.sub(r"[^/\w.\- :]", "_", name)[:_LONGEST_KEY])
    return plain.lstrip("/") or "_"


def _create_database(uri: str) -> None:
    """Whole or not at all. MLflow's many steps survive neither a kill nor a second creator."""
    import mlflow

    path = Path(uri.removeprefix("sqlite:///"))
    if not uri.startswith("sqlite:///") or "?" in uri or path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        mlflow.MlflowClient(f"sqlite:///{folder}/new.db")
        with contextlib.suppress(OSError):  # Another run was first, or there are no links here.
            os.link(f"{folder}/new.db", path)


class MlflowRun:
    """The run is found again by a tag, and says itself how far each curve has come."""

    def __init__(self, job: Job) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # It starts with the import.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # For a URI that is a folder.
        import mlflow

        uri = job.arguments["tracking_uri"] or mlflow.get_tracking_uri()
        _create_database(uri)
        self._entities, self._client = mlflow.entities, mlflow.MlflowClient(uri)
        run = self._find_or_create(job)
        self._id, self._last_steps = run.info.run_id, dict[str, int]()
        self._keys, self._is_folder = dict[str, str](), urlparse(uri).scheme in ("", "file")
        self._stored_keys = set(run.data.metrics)
        self._client.update_run(self._id, "RUNNING")
        self._log_config(job, run.data.params, run.data.tags)

    def _find_or_create(self, job: Job) -> Any:
        import mlflow

        client, arguments = self._client, job.arguments
        name = arguments["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name)
            except mlflow.MlflowException:
                if client.get_experiment_by_name(name) is None:  # Or another run was first.
                    raise
        experiment = client.get_experiment_by_name(name).experiment_id
        for run in client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{job.run_id}'"):
            return run
        tags = arguments["tags"] | {_ID_TAG: job.run_id}
        return client.create_run(experiment, tags=tags, run_name=arguments["name"] or job.root.name)

    def _log_config(self, job: Job, stored: dict[str, str], changed: dict[str, str]) -> None:
        """A parameter cannot change, so a resume's new value becomes a tag."""
        values = {_key(key): str(value)[:_LONGEST_VALUE] for key, value in job.config.items()}
        params = [self._entities.Param(k, value) for k, value in values.items() if k not in stored]
        tags = [
            self._entities.RunTag(key, value)
            for key, value in values.items()
            if value != changed.get(key, stored.get(key, value))
        ]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        self._client.log_text(self._id, job.gin_text, "configured.gin")

    def _key_of(self, tag: str) -> str:
        """In a folder a metric is a file, so `loss` and `loss/actor` cannot both be there."""
        if tag not in self._keys:
            key = _key(tag)
            for other in self._keys.values() if self._is_folder else ():
                if key.startswith(f"{other}/"):
                    key = f"{other}_/{key.removeprefix(f'{other}/')}"
                elif other.startswith(f"{key}/"):
                    key = f"{key}_"
            self._keys[tag] = key
        return self._keys[tag]

    def log(self, points: list[Point]) -> None:
        metrics = []
        for point in points:
            key = self._key_of(point.tag)
            step = point.step if point.env_steps is None else point.env_steps
            if key not in self._last_steps:
                stored = key in self._stored_keys and self._client.get_metric_history(self._id, key)
                self._last_steps[key] = max((metric.step for metric in stored or ()), default=-1)
            if step > self._last_steps[key]:
                self._last_steps[key] = step
                metrics.append(self._entities.Metric(key, point.value, int(1e3 * point.time), step))
        if metrics:
            self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[state])
