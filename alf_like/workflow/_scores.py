"""What a finished run is judged by, in sweeps and reports."""

import re
from collections.abc import Collection
from pathlib import Path

from alf_like.runtime._checkpoints import CheckpointStore

# The test split is not among them, so that no choice is made by it.
PREFERRED = (
    "eval/Metrics/AverageReturn",
    "eval/validation_acc",
    "eval/validation_loss",
    "train/Metrics/AverageReturn",
    "train/Metrics/Loss",
)


def default_metric(tags: Collection[str]) -> str:
    return next((tag for tag in PREFERRED if tag in tags), PREFERRED[0])


def sign_of(metric: str) -> int:
    """-1 if less of it is better, to judge by its name."""
    return -1 if re.search("loss|error|variation_of", metric, re.IGNORECASE) else 1


def final_metrics(root: Path) -> dict[str, float]:
    """By the tags of `stop_metric`. A run that has not finished has none."""
    newest = next(CheckpointStore(root).readable(), None)
    return {} if newest is None else newest.manifest.get("metrics", {})
