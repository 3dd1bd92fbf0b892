"""Values that follow the progress of a run."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from alf_like.core._configurable import configurable
from alf_like.core._tracing import keep_fast
from alf_like.core.checks import Fraction, NonNegative, Positive
from alf_like.core.errors import ConfigError

ProgressType = Literal["percent", "iterations", "env_steps", "updates"]

# Each limit of a budget, named as in `TrainerConfig`, with the counter that it limits.
_LIMITS = {"num_iterations": "iteration", "num_env_steps": "env_steps", "num_episodes": "episodes"}


@dataclasses.dataclass
class Progress:
    """A run's counters, and its budget. A budget of 0 is no limit.

    `samples` counts supervised ones, and `epoch_share` is how much of its updates an epoch has had.
    `followed` holds what the schedulers that follow a metric remember of it.
    """

    iteration: int = 0
    env_steps: int = 0
    updates: int = 0
    num_iterations: int = 0
    num_env_steps: int = 0
    episodes: int = 0
    num_episodes: int = 0
    samples: int = 0
    epoch_share: float = 0.0
    followed: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        keep_fast(vars(self))

    @property
    def has_budget(self) -> bool:
        return bool(self.num_iterations or self.num_env_steps or self.num_episodes)

    @property
    def fraction(self) -> float:
        """How much of the budget is spent, from 0 to 1. Of its limits, the nearest counts."""
        iterations = self.iteration + self.epoch_share
        by_iterations = self.num_iterations and iterations / self.num_iterations
        by_env_steps = self.num_env_steps and self.env_steps / self.num_env_steps
        by_episodes = self.num_episodes and self.episodes / self.num_episodes
        return min(1.0, max(by_iterations, by_env_steps, by_episodes))

    @property
    def _work(self) -> int:
        """What speed is counted in: steps and samples or, while there are none, updates."""
        return self.env_steps + self.samples or self.updates

    def _parts_done(self, num_parts: int) -> int:
        """How many of `num_parts` equal parts of the budget are spent, without rounding error."""
        return max(
            self.num_iterations and self.iteration * num_parts // self.num_iterations,
            self.num_env_steps and self.env_steps * num_parts // self.num_env_steps,
            self.num_episodes and self.episodes * num_parts // self.num_episodes,
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "env_steps": self.env_steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "samples": self.samples,
            "followed": dict(self.followed),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Scheduler:
    """A function of progress. A subclass writes `value_at`."""

    def __init__(self, progress_type: ProgressType) -> None:
        self.progress_type = progress_type

    def value_at(self, progress: float) -> float:
        raise NotImplementedError

    def extremes(self) -> Sequence[float]:
        """The values to check against the range of the parameter that is scheduled."""
        return [self.value_at(0)]

    def __call__(self, progress: Progress) -> float:
        if self.progress_type == "percent":
            return self.value_at(progress.fraction)
        if self.progress_type == "updates":
            return self.value_at(progress.updates)
        by_iterations = self.progress_type == "iterations"
        return self.value_at(progress.iteration if by_iterations else progress.env_steps)

    def __repr__(self) -> str:
        settings = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_")
        return f"{type(self).__name__}({settings})"


@configurable
class ConstantScheduler(Scheduler):
    """Always `value`."""

    def __init__(self, value: float) -> None:
        super().__init__("iterations")
        self.value = value

    def value_at(self, progress: float) -> float:
        return self.value


class _Piecewise(Scheduler):
    def __init__(
        self, progress_type: ProgressType, schedule: Sequence[tuple[NonNegative, float]]
    ) -> None:
        super().__init__(progress_type)
        self.schedule = list(schedule)
        self._points = [point for point, _ in schedule]
        self._values = [float(value) for _, value in schedule]
        name = f"{type(self).__name__}.schedule"
        if not schedule or self._points != sorted(self._points):
            raise ConfigError(f"{name} needs (progress, value) pairs in rising progress.", name)
        if progress_type == "percent" and self._points[-1] > 1:
            raise ConfigError(
                f"{name} goes up to {self._points[-1]:g}, but 'percent' runs from 0 to 1. "
                "Scale it, or set progress_type to 'iterations', 'updates' or 'env_steps'.",
                name,
            )

    def extremes(self) -> Sequence[float]:
        return self._values


@configurable
class LinearScheduler(_Piecewise):
    """Straight lines through the `(progress, value)` pairs, and flat outside them."""

    def value_at(self, progress: float) -> float:
        points, values = self._points, self._values
        after = bisect.bisect_right(points, progress)
        if after in (0, len(points)):
            return values[max(after - 1, 0)]
        share = (progress - points[after - 1]) / (points[after] - points[after - 1])
        return values[after - 1] + share * (values[after] - values[after - 1])


@configurable
class StepScheduler(_Piecewise):
    """Each `(progress, value)` pair holds *until* its progress, as in ALF; the last for ever."""

    def value_at(self, progress: float) -> float:
        return self._values[min(bisect.bisect_right(self._points, progress), len(self._points) - 1)]


@configurable
@dataclasses.dataclass(eq=False, repr=False)
class ExponentialScheduler(Scheduler):
    """`initial_value * decay_rate ** (progress / decay_time)`."""

    progress_type: ProgressType
    initial_value: float
    decay_rate: Positive
    decay_time: Positive

    def value_at(self, progress: float) -> float:
        return self.initial_value * self.decay_rate ** (progress / self.decay_time)


@configurable
@dataclasses.dataclass(eq=False, repr=False)
class StepDecayScheduler(Scheduler):
    """`initial_value * decay_rate ** floor(progress / decay_time)`, down to `final_value`."""

    progress_type: ProgressType
    initial_value: NonNegative
    decay_rate: Fraction
    decay_time: Positive
    final_value: NonNegative = 0.0

    def value_at(self, progress: float) -> float:
        steps = math.floor(progress / self.decay_time + 1e-9)  # 0.3 / 0.1 is just under 3.
        return max(self.final_value, self.initial_value * self.decay_rate**steps)


@configurable
@dataclasses.dataclass(eq=False, repr=False)
class GaussianDecayScheduler(Scheduler):
    """From `initial_value` to `final_value`, as `exp(-(progress / width) ** 2 / 2)` falls to 0."""

    progress_type: ProgressType
    initial_value: float
    final_value: float
    width: Positive

    def value_at(self, progress: float) -> float:
        distance = progress / self.width
        share = math.exp(-distance * distance / 2)
        return self.final_value + share * (self.initial_value - self.final_value)

    def extremes(self) -> Sequence[float]:
        return [self.initial_value, self.final_value]
