"""Keeps an agent's scheduled values in step with the run."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from alf_like._runtime.agent import Agent
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.followers import Follower
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.schedulers import Progress, Scheduler

_log = logging.getLogger(__name__)


class Schedules:
    """
    Args:
        bounded: The optimizers of phases that have a length, even if the run has no budget.
        local: Takes a run's progress to that of its current phase, which schedules follow.
    """

    def __init__(
        self,
        agent: Agent,
        progress: Progress,
        bounded: Iterable[nn.Module],
        local: Callable[[Progress], Progress] = lambda p: p,
    ) -> None:
        self._bounded = {module for optimizer in bounded for module in optimizer.modules()}
        self._local = local
        self._algorithm = agent.algorithm
        self.by_tag = agent.hyperparameters()
        self._progress = progress
        self.refresh()

    def refresh(self) -> None:
        """Take note of the values' sources, and write them all."""
        progress = self._local(self._progress)
        self._num_assignments = Hyperparameter._num_assignments
        self._scheduled = [h for h in self.by_tag.values() if isinstance(h.source, Scheduler)]
        sources = (hyperparameter.source for hyperparameter in self._scheduled)
        self._followers = {s.memory_name: s for s in sources if isinstance(s, Follower)}
        for tag, hyperparameter in self.by_tag.items():
            source = hyperparameter.source
            is_percent = isinstance(source, Scheduler) and source.progress_type == "percent"
            if is_percent and not self._progress.has_budget and hyperparameter not in self._bounded:
                raise ConfigError(
                    f"the schedule of {tag} follows 'percent' of the budget, and there is none. "
                    "Set TrainerConfig.num_env_steps, num_episodes or num_iterations, or use "
                    "another progress_type.",
                    f"{type(source).__name__}.progress_type",
                )
            hyperparameter.follow(progress)

    def _leading_values(self) -> dict[str, float]:
        tuned = {f"values/{name}": v for name, v in self._algorithm.tuned_values().items()}
        return self.values(()) | {tag: float(value) for tag, value in tuned.items()}

    def check_followers(self, metric_tags: Iterable[str]) -> None:
        """Refuse to follow what the state tree lacks, since a resumed run would then differ."""
        known = [tag.removeprefix("train/") for tag in metric_tags if tag.startswith("train/")]
        known += self._leading_values() if self._followers else ()
        for follower in self._followers.values():
            if follower.metric not in known:
                name = f"{type(follower).__name__}.metric"
                raise ConfigError(
                    f"{name} is {follower.metric!r}, which is no training metric of this run. "
                    "Evaluations and summaries cannot be followed."
                    f"{_suggest(follower.metric, known)} Use one of: {', '.join(known)}.",
                    name,
                )

    def note_metrics(self, metrics: Callable[[], Mapping[str, float]]) -> None:
        """At the end of an iteration, show the followers their metrics."""
        if not self._followers:
            return
        values, followed = {**metrics(), **self._leading_values()}, self._progress.followed
        for name, follower in self._followers.items():
            if math.isfinite(value := values.get(follower.metric, math.nan)):
                followed[name] = follower.remember(followed.get(name, ()), value)

    def advance(self) -> None:
        if self._num_assignments != Hyperparameter._num_assignments:
            self.refresh()
        for hyperparameter in self._scheduled:
            hyperparameter.follow(self._local(self._progress))

    @property
    def are_foreseeable(self) -> bool:
        """Whether the counters alone say what `advance` will write."""
        return not self._followers and self._num_assignments == Hyperparameter._num_assignments

    def tensors(self) -> list[Tensor]:
        """Those that `advance` writes."""
        return [hyperparameter.value for hyperparameter in self._scheduled]

    def values_at(self, progress: Progress) -> list[float]:
        """What it would write then."""
        sources: list[Any] = [hyperparameter.source for hyperparameter in self._scheduled]
        return [source(self._local(progress)) for source in sources]

    def values(self, optimizers: Iterable[nn.Module]) -> dict[str, float]:
        """Those that are set, without the settings of any optimizer but these."""
        in_use = {module for optimizer in optimizers for module in optimizer.modules()}
        return {
            tag: float(h.value)
            for tag, h in self.by_tag.items()
            if h.source is not None and (tag.startswith("values/") or h in in_use)
        }

    def log_jumps(self, before: Progress) -> None:
        """Name each value that jumps because the budget is no longer that of `before`."""
        before, now = self._local(before), self._local(self._progress)
        for tag, hyperparameter in self.by_tag.items():
            source = hyperparameter.source
            if isinstance(source, Scheduler) and source(before) != source(now):
                old, new = source(before), source(now)
                _log.info("With the new budget, %s jumps from %.4g to %.4g.", tag, old, new)
