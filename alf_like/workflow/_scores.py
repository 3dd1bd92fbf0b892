"""What a finished run is judged by, in sweeps and reports."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.files import replace_text, to_json
from alf_like.core.errors import ConfigError

# The test split is not among them, so that no choice is made by it.
PREFERRED = {
    "eval/Metrics/AverageReturn": "evaluation return",
    "eval/validation_acc": "validation accuracy, %",
    "eval/validation_loss": "validation loss",
    "train/Metrics/AverageReturn": "training return",
    "train/Metrics/Loss": "training loss",
}
# These change neither what is learned nor what is measured.
INCIDENTAL = {
    f"TrainerConfig.{name}"
    for name in (
        *("random_seed", "max_wall_time", "unused_bindings", "min_free_memory_mb", "profiling"),
        *("num_checkpoints", "keep_checkpoints", "checkpoint_interval_seconds", "rank_timeout"),
        *("summary_interval", "debug_summaries", "summarize_grads_and_vars", "actor_timeout"),
    )
}
_FORMAT_VERSION = 1


def name_of(metric: str) -> str:
    return PREFERRED.get(metric, metric)


def default_metric(tags: Collection[str]) -> str:
    return next((tag for tag in PREFERRED if tag in tags), next(iter(PREFERRED)))


def sign_of(metric: str) -> int:
    """-1 if less of it is better, to judge by its name."""
    return -1 if re.search("loss|error|variation_of", metric, re.IGNORECASE) else 1


def final_metrics(root: Path) -> dict[str, float]:
    """By the tags of `stop_metric`. A run that has not finished has none."""
    newest = next(CheckpointStore(root).readable(), None)
    return {} if newest is None else newest.manifest.get("metrics", {})


def read_sweep(root: Path) -> dict[str, Any]:
    """The contents of `sweep.json`, or nothing."""
    try:
        content = json.loads((root / "sweep.json").read_bytes())
        return content if content["format_version"] <= _FORMAT_VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def note_sweep(root: Path, **changes: Any) -> None:
    content = read_sweep(root) | changes | {"format_version": _FORMAT_VERSION}
    replace_text(root / "sweep.json", to_json(content))


def seed_folders(root: Path) -> dict[int, Path]:
    """The runs that `train --seeds` has begun in `root`, in the order of their seeds."""
    found = (re.fullmatch(r"seed_(0|[1-9][0-9]*)", each.name) for each in root.glob("seed_*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in found if match))


def best_seed_folder(root: Path) -> Path | None:
    """Of the seeds that have finished. None if `root` is not the folder of `train --seeds`."""
    if "seeds" not in (stored := read_sweep(root)):
        return None
    folders = seed_folders(root).values()
    scores = {each: final_metrics(each).get(stored["metric"], math.nan) for each in folders}
    if not (finished := [each for each in folders if math.isfinite(scores[each])]):
        raise ConfigError(
            f"no seed in {root} has finished with a score. Give the folder of one as --root_dir, "
            f"such as {next(iter(folders), root / 'seed_0')}."
        )
    return max(finished, key=lambda each: stored["sign"] * scores[each])
