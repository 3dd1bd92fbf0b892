"""Schedulers that follow a training metric. What they have seen is part of a run's `Progress`."""

import math
from collections.abc import Sequence
from typing import Annotated

from alf_like.core._configurable import configurable
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import Progress, Scheduler


class Follower(Scheduler):
    """`scale * average + offset`, within its bounds and those of the parameter that it sets.

    A subclass writes `remember`. The trainer shows it `metric` after each iteration in which
    that has a value.

    Args:
        metric: A tag of `train/` that begins with `Metrics/`, or one of `values/` that is
            scheduled or that the algorithm's `tuned_values` gives.
        initial_value: The value until the metric has one.
    """

    def __init__(
        self,
        metric: str,
        initial_value: float,
        scale: float = 1.0,
        offset: float = 0.0,
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        super().__init__("iterations")
        self.metric = metric.removeprefix("train/")
        self.initial_value, self.scale, self.offset = initial_value, scale, offset
        self.minimum = -math.inf if minimum is None else minimum
        self.maximum = math.inf if maximum is None else maximum
        if self.minimum > self.maximum:
            name = f"{type(self).__name__}.minimum"
            raise ConfigError(f"{name} is above the maximum of {maximum:g}. Lower it.", name)

    @property
    def memory_name(self) -> str:
        """Followers with one name share a memory, which so outlasts a live change of `scale`."""
        raise NotImplementedError

    def remember(self, memory: Sequence[float], value: float) -> list[float]:
        """The numbers whose mean is the average, once `value` has been seen as well."""
        raise NotImplementedError

    def extremes(self) -> Sequence[float]:
        return [v for v in (self.initial_value, self.minimum, self.maximum) if math.isfinite(v)]

    def _keep_within(self, low: float, high: float) -> None:
        self.minimum, self.maximum = max(self.minimum, low), min(self.maximum, high)

    def __call__(self, progress: Progress) -> float:
        memory = progress.followed.get(self.memory_name)
        if not memory:
            return self.initial_value
        value = self.scale * math.fsum(memory) / len(memory) + self.offset
        return min(max(value, self.minimum), self.maximum)


@configurable
class RunningAverageScheduler(Follower):
    """The average starts at the metric's first value, and moves `rate` of the way to each later."""

    def __init__(
        self,
        metric: str,
        initial_value: float,
        rate: Annotated[float, Range(1e-9, 1)] = 0.01,
        scale: float = 1.0,
        offset: float = 0.0,
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        super().__init__(metric, initial_value, scale, offset, minimum, maximum)
        self.rate = rate

    @property
    def memory_name(self) -> str:
        return f"{self.metric}, at the rate {float(self.rate)}"

    def remember(self, memory: Sequence[float], value: float) -> list[float]:
        return [memory[0] + self.rate * (value - memory[0]) if memory else value]


@configurable
class FollowLeaderScheduler(Follower):
    """The average is the mean of the last `window` values of the leader, `metric`."""

    def __init__(
        self,
        metric: str,
        initial_value: float,
        window: Annotated[int, Range(1, 10_000)] = 100,
        scale: float = 1.0,
        offset: float = 0.0,
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        super().__init__(metric, initial_value, scale, offset, minimum, maximum)
        self.window = window

    @property
    def memory_name(self) -> str:
        return f"{self.metric}, the last {self.window}"

    def remember(self, memory: Sequence[float], value: float) -> list[float]:
        return [*memory, value][-self.window :]
