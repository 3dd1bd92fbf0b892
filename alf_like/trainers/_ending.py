"""Whether a run has finished, and why: its budget is spent, or a metric has passed a threshold."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.schedulers import _LIMITS, Progress
from alf_like.trainers._timetable import Timetable
from alf_like.trainers.config import TrainerConfig

if TYPE_CHECKING:
    from alf_like.trainers._parts import Parts

_log = logging.getLogger(__name__)

THRESHOLD_SETTINGS = ("stop_metric", "stop_above", "stop_below")


@dataclasses.dataclass(frozen=True)
class Threshold:
    """The settings of `TrainerConfig` with these names."""

    stop_metric: str = TrainerConfig.stop_metric
    stop_above: float | None = None
    stop_below: float | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Threshold:
        return cls(**{name: settings[name] for name in THRESHOLD_SETTINGS if name in settings})

    @property
    def is_set(self) -> bool:
        return self.stop_above is not None or self.stop_below is not None

    def check(self, known_tags: Collection[str]) -> None:
        """Refuse a threshold that could never be passed, or that every value passes."""
        tag, above, below = self.stop_metric, self.stop_above, self.stop_below
        if above is not None and below is not None and below >= above:
            raise ConfigError(
                f"every value is at least TrainerConfig.stop_above ({above:g}) or at most "
                f"stop_below ({below:g}). Make stop_below the smaller, or unset one of them.",
                "TrainerConfig.stop_below",
            )
        if tag in known_tags or self == Threshold():
            return
        is_off = tag.startswith("eval/") and not any(t.startswith("eval/") for t in known_tags)
        problem = (
            "but evaluation is off. Set TrainerConfig.evaluate = True, or use a training metric."
            if is_off
            else "which this run does not measure."
        )
        raise ConfigError(
            f"TrainerConfig.stop_metric is {tag!r}, {problem}{_suggest(tag, known_tags)} "
            f"The known tags are: {', '.join(known_tags)}.",
            "TrainerConfig.stop_metric",
        )

    def passed_by(self, value: float | None) -> str | None:
        """Says how `value` passes, if it does. NaN never does."""
        if value is None:
            return None
        if self.stop_above is not None and value >= self.stop_above:
            return f"{self.stop_metric} is {value:g}, which passes stop_above = {self.stop_above:g}"
        if self.stop_below is not None and value <= self.stop_below:
            return f"{self.stop_metric} is {value:g}, which passes stop_below = {self.stop_below:g}"
        return None


def spent_limit(progress: Progress) -> str | None:
    """Says which limit of the budget is reached, if one is."""
    for limit, counter in _LIMITS.items():
        if 0 < getattr(progress, limit) <= getattr(progress, counter):
            return f"the budget of {limit} = {getattr(progress, limit)} is spent"
    return None


class Ending:
    """Follows from the state tree and keeps no state, so a resumed run ends as an unbroken one."""

    def __init__(
        self, config: TrainerConfig, progress: Progress, timetable: Timetable, parts: Parts
    ) -> None:
        self._config, self._progress = config, progress
        self._timetable, self._parts = timetable, parts
        self._missed: set[str] = set()
        self.configure()
        if not self._threshold.is_set and self._threshold != Threshold():
            _log.info("TrainerConfig.stop_metric has no effect without stop_above or stop_below.")

    def configure(self) -> None:
        """The settings may have changed."""
        self._timetable.configure(self._config)
        self._threshold = threshold = Threshold.of(vars(self._config))
        threshold.check(self._parts.metric_tags)
        self._source, _, self._tag = threshold.stop_metric.partition("/")
        self._is_watching = threshold.is_set

    @property
    def follows_training(self) -> bool:
        """Whether any iteration's metrics may end the run."""
        return self._is_watching and self._source != "eval"

    @property
    def is_reached(self) -> bool:
        if self._progress.epoch_share:  # Metrics and evaluations are of whole epochs.
            return False
        return self._timetable.is_spent or (self._is_watching and self._passed() is not None)

    @property
    def reason(self) -> str | None:
        return (self._is_watching and self._passed()) or spent_limit(self._progress)

    def _metrics(self, source: str) -> Mapping[str, float]:
        """Those that describe the policy as it is now, which an earlier evaluation does not."""
        if source == "eval":
            latest = self._timetable.latest if self._timetable.is_evaluated else {}
            return {tag.removeprefix("eval/"): value for tag, value in latest.items()}
        return self._parts.phases.main.settled_metrics() if self._progress.iteration else {}

    def _passed(self) -> str | None:
        metrics, full_tag = self._metrics(self._source), self._threshold.stop_metric
        value = metrics.get(self._tag)
        is_main_phase = self._parts.stage is self._parts.phases.main
        if value is None and metrics and is_main_phase and full_tag not in self._missed:
            self._missed.add(full_tag)
            _log.warning(
                "Nothing reports %s at present, and until something does its threshold cannot stop "
                "the run. TrainerConfig.stop_metric can be changed in live.gin.",
                full_tag,
            )
        return self._threshold.passed_by(value)

    def for_manifest(self) -> dict[str, Any]:
        """What tells a later command, before it builds anything, whether the run can go on."""
        metrics = {
            f"{source}/{tag}": value
            for source in ("train", "eval")
            for tag, value in self._metrics(source).items()
            if not math.isnan(value)
        }
        return {"threshold": vars(self._threshold), "metrics": metrics}
