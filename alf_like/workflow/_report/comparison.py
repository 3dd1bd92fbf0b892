"""Groups the runs of one task by their bindings, and works out what may be said of each group."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from alf_like.workflow._report.curves import resampled
from alf_like.workflow._report.runs import Run
from alf_like.workflow._report.statistics import Estimate, chance_to_beat, estimated_iqm
from alf_like.workflow._scores import default_metric, sign_of
from alf_like.workflow._text_table import shortened

ENOUGH_SEEDS = 5
MOST_COMPARED = 10
_GRID_POINTS = 200
_ALGORITHM = "TrainerConfig.algorithm_ctor"


@dataclasses.dataclass(eq=False)
class Group:
    """
    Attributes:
        bindings: Those in which the groups differ.
        counted: The finished runs with a score, one for each seed. Only they enter statistics.
    """

    bindings: dict[str, str]
    runs: list[Run]
    counted: list[Run]
    scores: np.ndarray
    name: str = ""

    @functools.cached_property
    def iqm(self) -> Estimate:
        return (
            estimated_iqm(self.scores) if self.counted else Estimate(math.nan, math.nan, math.nan)
        )

    @property
    def is_baseline(self) -> bool:
        return self.runs[0].is_baseline

    @property
    def marks(self) -> list[str]:
        unfinished = sum(not run.is_finished for run in self.runs)
        repeated = len(self.runs) - unfinished - len(self.counted)
        return [
            *[self.runs[0].name] * self.is_baseline,
            *["too few seeds"] * (len(self.counted) < ENOUGH_SEEDS),
            *[f"{unfinished} unfinished"] * bool(unfinished),
            *[f"{repeated} without a score or a seed of its own"] * bool(repeated),
        ]

    def label(self, length: int, keys: Collection[str] | None = None) -> str:
        """The bindings in few words, with the algorithm first. `keys` chooses some."""
        parts = []
        for key, text in self.bindings.items():
            scope, slash, rest = key.rpartition("/")
            if text != "unset" and (keys is None or key in keys):
                parts.append(f"{scope}{slash}{rest.rpartition('.')[2]} = {text}")
        parts.sort(key=lambda part: not part.startswith("algorithm_ctor"))
        return shortened(", ".join(parts), length)

    @functools.cache  # noqa: B019  The command ends with the report.
    def band(self, tag: str, axis: str) -> tuple[np.ndarray, Estimate] | None:
        """Over the stretch that all its runs cover, so that every point rests on the same ones."""
        curves = [run.curves[tag] for run in self.counted if tag in run.curves]
        if not curves:
            return None
        xs = [getattr(curve, axis) for curve in curves]
        end = min(x[-1] for x in xs)
        grid = np.linspace(min(end, max(x[0] for x in xs)), end, _GRID_POINTS)
        return grid, estimated_iqm(
            np.stack([resampled(x, c.values, grid) for x, c in zip(xs, curves)])
        )


class Comparison:
    """`groups` has the best first."""

    def __init__(self, runs: Sequence[Run], first_number: int = 0) -> None:
        self.runs, self.task = runs, runs[0].task
        own = [run for run in runs if not run.is_baseline] or runs
        judged = [run for run in own if run.is_finished] or own
        usual = default_metric({tag for run in judged for tag in (*run.curves, *run.finals)})
        goals = {run.goal for run in own}
        self.metric, self.sign = (len(goals) == 1 and goals.pop()) or (usual, sign_of(usual))
        bound = sorted({key for run in own for key in run.bound})
        self.keys = [key for key in bound if len({run.value(key) for run in own}) > 1]
        self.common = {key: own[0].value(key) for key in bound if key not in self.keys}
        alike = collections.defaultdict(list)
        for run in runs:
            values = () if run.is_baseline else tuple(map(run.value, self.keys))
            alike[values, run.is_baseline and run.folder].append(run)
        groups = [self._group(values, members) for (values, _), members in alike.items()]
        self.groups = sorted(
            groups, key=lambda g: -self.sign * g.iqm.value if g.counted else math.inf
        )
        for number, group in enumerate(self.groups, first_number):
            group.name = _letters(number)

    def _group(self, values: Sequence[str], runs: list[Run]) -> Group:
        scored = (run for run in runs if run.is_finished and math.isfinite(run.score(self.metric)))
        by_seed = {run.seed: run for run in scored}
        counted = [by_seed[seed] for seed in sorted(by_seed)]
        scores = np.array([run.score(self.metric) for run in counted])
        return Group(dict(zip(self.keys, values)), runs, counted, scores)

    @property
    def shown(self) -> list[Group]:
        """The best, of which at most half are baselines if the user's own groups need the room."""
        own = [group for group in self.groups if not group.is_baseline]
        stored = [group for group in self.groups if group.is_baseline]
        stored = stored[: max(MOST_COMPARED // 2, MOST_COMPARED - len(own))]
        chosen = [*stored, *own][:MOST_COMPARED]
        return [group for group in self.groups if group in chosen]

    def legend(self, group: Group, length: int) -> str:
        """A group's algorithm if there are several, and what sets it apart within that one."""
        if group.is_baseline:
            return shortened(group.runs[0].name, length)
        own = [other.bindings for other in self.groups if not other.is_baseline]
        alike = [each for each in own if each.get(_ALGORITHM) == group.bindings.get(_ALGORITHM)]
        keys = [key for key in self.keys if len({each[key] for each in alike}) > 1]
        text = group.label(length, [_ALGORITHM, *keys]) or group.runs[0].value(_ALGORITHM)
        return text.removeprefix("algorithm_ctor = ").replace("@", "")

    @functools.cached_property
    def chances(self) -> dict[tuple[str, str], Estimate]:
        """For each pair of the shown groups, that a run of the first beats one of the second."""
        found = {}
        for ours, theirs in itertools.combinations([g for g in self.shown if g.counted], 2):
            value, low, high = chance_to_beat(self.sign * ours.scores, self.sign * theirs.scores)
            found[ours.name, theirs.name] = Estimate(value, low, high)
            found[theirs.name, ours.name] = Estimate(1 - value, 1 - high, 1 - low)
        return found


def _letters(number: int) -> str:
    more, letter = divmod(number, 26)
    return (_letters(more - 1) if more else "") + chr(ord("A") + letter)


def compare(runs: Sequence[Run]) -> list[Comparison]:
    by_task = collections.defaultdict(list)
    for run in runs:
        by_task[run.task].append(run)
    comparisons: list[Comparison] = []
    for task in sorted(by_task):
        comparisons.append(Comparison(by_task[task], sum(len(c.groups) for c in comparisons)))
    return comparisons
