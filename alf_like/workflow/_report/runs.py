"""What a report needs of each run. It only reads."""

import dataclasses
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alf_like._config.statements import UNNAMED, Reference, map_leaves, to_text
from alf_like._storage.journal import Journal
from alf_like._storage.record import RunRecord
from alf_like._storage.run_folder import is_offline, read_status
from alf_like.core.errors import ConfigError
from alf_like.workflow import _status
from alf_like.workflow._report.curves import Curve, read_curves, thinned
from alf_like.workflow._scores import INCIDENTAL, PREFERRED, final_metrics, read_sweep

MOST_RUNS = 10_000
_KEPT_POINTS = 1000
_RETURN = "Metrics_vs_EnvironmentSteps/AverageReturn"


@dataclasses.dataclass
class Run:
    """
    Attributes:
        bound: What the user has set, as gin text by key, and what else makes a run differ.
        defaults: The values of the other parameters.
        curves: By the tags of `stop_metric`, against `step_name`.
        is_baseline: Whether it comes from a baseline's file, which is then its `folder`.
    """

    folder: Path
    name: str
    state: str
    status: dict[str, Any]
    seed: int
    bound: dict[str, str]
    defaults: dict[str, str]
    finals: dict[str, float]
    curves: dict[str, Curve]
    is_baseline: bool = False

    @property
    def is_finished(self) -> bool:
        return self.state == "finished"

    @property
    def step_name(self) -> str:
        if self.status.get("env_steps"):
            return "environment steps"
        return "updates" if self.counts_updates else "epochs"

    @property
    def counts_updates(self) -> bool:
        is_set = self.value("TrainerConfig.update_counter_every_mini_batch") == "True"
        return is_set or is_offline(self.status)

    @property
    def is_rl(self) -> bool:
        return bool(self.status.get("env_steps")) or is_offline(self.status)

    @property
    def goal(self) -> tuple[str, int] | None:
        """The metric that its sweep ranks by, and 1 if more of that is better or else -1."""
        sweep = read_sweep(self.folder.resolve().parent.parent)
        return (sweep["metric"], sweep["sign"]) if "metric" in sweep else None

    def value(self, key: str) -> str:
        return self.bound.get(key) or self.defaults.get(key, "unset")

    @property
    def task(self) -> str:
        """Scores are compared within one."""
        name = self.bound.get("create_environment.env_name") or self.status.get("env_name")
        data = self.bound.get("TrainerConfig.offline_data") if is_offline(self.status) else None
        if data:
            return " from ".join(text.strip("'@\"") for text in (name or "learning", data))
        name = name or self.bound.get("TrainerConfig.data_ctor", f"the task of {self.name}")
        sources = (
            "image_folder.root",
            "segmentation_folder.root",
            "text_table.path",
            "torch_dataset.train",
        )
        return " ".join(
            t.strip("'@\"") for t in (name, *filter(None, map(self.bound.get, sources)))
        )

    def score(self, metric: str) -> float:
        """At its end or, for one that has not finished, so far."""
        if self.is_finished and metric in self.finals:
            return self.finals[metric]
        return float(self.curves[metric].values[-1]) if metric in self.curves else math.nan


def read_runs(roots: Sequence[str]) -> tuple[list[Run], list[str]]:
    """Those in and under the folders, and a note on each that cannot be read."""
    folders: dict[Path, Path] = {}
    for root in (Path(os.path.expanduser(root)) for root in roots):
        if not (found := list(itertools.islice(_status.runs_under(root), MOST_RUNS + 1))):
            raise ConfigError(f"there is no run in or under {root}. Give another --root_dir.")
        folders |= {folder.resolve(): folder for folder in found}
        if len(folders) > MOST_RUNS:
            raise ConfigError(f"a report takes {MOST_RUNS:,} runs at most. Give fewer folders.")
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs, notes = [], []
    for resolved, folder in folders.items():
        name = str(resolved.relative_to(common))
        try:
            runs.append(_read(folder, name))
        except (ConfigError, OSError) as error:
            notes.append(f"{name} is left out: {error}")
    if not runs:
        raise ConfigError(f"no run can be read. {notes[0]}")
    return runs, notes


def _shown(leaf: Any) -> Any:
    """0.0 is no other setting than 0, and an object without a name goes by its description."""
    if isinstance(leaf, Reference) and leaf.name == UNNAMED and leaf.arguments:
        return leaf.arguments[0][1]
    return int(leaf) if type(leaf) is float and leaf % 1 == 0 else leaf


def _read(folder: Path, name: str) -> Run:
    status, record = read_status(folder), RunRecord.read(folder)
    if record is None:
        raise ConfigError(status.get("error") or "its run.json is damaged.")
    bound, defaults = (
        {key: to_text(map_leaves(_shown, value)) for key, value in values.items()}
        for values in record.values()
    )
    bound = {k: text for k, text in bound.items() if k not in INCIDENTAL and k not in record.idle}
    changes = [
        f"{change} at iteration {entry.iteration}"
        for entry in Journal(folder).entries
        for change in entry.changes
        if change.partition(":")[0] not in INCIDENTAL and ": " in change
        if not change.startswith(("TrainerConfig.num_env_steps", "TrainerConfig.num_iterations"))
        or entry.bindings
    ]
    bound |= {"changed": "; ".join(changes)} if changes else {}
    bound |= {"ranks": str(count)} if (count := status.get("num_ranks", 1)) > 1 else {}
    bound |= {f"code of {name}": digest for name, digest in record.code.items()}
    defaults |= {"changed": "nothing", "ranks": "1"}
    curves = {tag: thinned(c, _KEPT_POINTS) for tag, c in _score_curves(folder, status).items()}
    state = _status.state_of(status).partition(" ")[0]
    return Run(
        folder, name, state, status, record.seed, bound, defaults, final_metrics(folder), curves
    )


def _score_curves(folder: Path, status: dict[str, Any]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for part in ("eval", "train"):
        if status.get("env_steps"):
            found = read_curves(folder / part / "env_steps", [_RETURN])
            curves |= {f"{part}/Metrics/AverageReturn": curve for curve in found.values()}
        else:
            starts = ["eval/validation_", "Metrics/Loss", "Metrics/AverageReturn"]
            found = read_curves(folder / part, starts)
            curves |= {f"{part}/{tag.removeprefix('eval/')}": c for tag, c in found.items()}
    return {tag: curves[tag] for tag in PREFERRED if tag in curves}
