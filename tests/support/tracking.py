"""Reads what TensorBoard and the trackers hold, each with its own reader, and keeps them local."""

import json
import os
from pathlib import Path

import numpy as np
import runs

LOCAL_AND_SILENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}

_READ_MLFLOW = """if True:
    import json, sys, mlflow
    client = mlflow.MlflowClient(*sys.argv[1:])
    runs = client.search_runs([found.experiment_id for found in client.search_experiments()])
    print(json.dumps([{
        "name": run.info.run_name,
        "state": run.info.status.lower(),
        "config": run.data.params,
        "tags": run.data.tags,
        "gin": open(client.download_artifacts(run.info.run_id, "configured.gin")).read(),
        "curves": {
            key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))
            for key in run.data.metrics
        },
    } for run in runs]))
"""


def keep_local(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(Path(kind).absolute()) for kind in ("CACHE", "CONFIG")}
    for name, value in (LOCAL_AND_SILENT | folders).items():
        monkeypatch.setenv(name, value)


def curves_of(points):
    """`{tag: [(step, value)]}` from `(tag, step, value)`, at the precision of TensorBoard."""
    curves = {}
    for tag, step, value in points:
        curves.setdefault(tag, []).append((step, float(np.float32(value))))
    return curves


def in_tensorboard(root):
    return curves_of(
        ("eval/" * (part == "eval" and not tag.startswith("eval/")) + tag, step, value)
        for part in ("train", "eval")
        for folder in (Path(root, part), Path(root, part, "env_steps"))
        for tag, points in runs.events(folder).items()
        for step, value in points
        if value.dtype.kind == "f" and not value.ndim
    )


def without_timings(curves):
    measured = ("time/", "eval/time/", "throughput", "memory/")
    return {tag: points for tag, points in curves.items() if not tag.startswith(measured)}


def _json_from(*arguments):
    assert os.environ.items() >= LOCAL_AND_SILENT.items()
    result = runs.python(*arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def in_mlflow(name, *uri):
    (run,) = [run for run in _json_from("-c", _READ_MLFLOW, *uri) if run["name"] == name]
    return run | {"curves": {tag: list(map(tuple, c)) for tag, c in run["curves"].items()}}


def in_wandb(root):
    (file,) = Path(root, "wandb").glob("offline-run-*/*.wandb")
    summary = _json_from("-m", "wandb", "leet", "summary", file)
    history = _json_from("-m", "wandb", "leet", "history", file, "--keys=*", "--limit=1000")
    assert not history["has_more"]
    curves = curves_of(
        (tag, row[history["axes"][tag]], value)
        for row in history["rows"]
        for tag, value in row.items()
        if not tag.startswith(("_", "env_steps"))
    )
    gin = (file.parent / "files" / "configured.gin").read_text()
    return {"state": history["state"], "config": summary["config"], "gin": gin, "curves": curves}
