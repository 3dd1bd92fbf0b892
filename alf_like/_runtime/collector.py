"""Gets unrolls from the training environments, wherever those run, and keeps their metrics."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from alf_like._capture.step import Captured
from alf_like._runtime.agent import Agent
from alf_like._runtime.rollout import Collected
from alf_like.core import _ranks
from alf_like.core._table import Table
from alf_like.core.nest import map_structure
from alf_like.core.schedulers import Progress
from alf_like.core.time_step import TimeStep
from alf_like.data.unroll import Unroll
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import _Episode


def episode_metrics(episodes: Iterable[_Episode]) -> dict[str, float]:
    """The `Metrics/` tags of some episodes. Each is the mean over those that report it."""
    values = collections.defaultdict(list)
    for episode in episodes:
        totals = {"AverageReturn": episode.total_reward, "AverageEpisodeLength": episode.length}
        for name, value in (totals | episode.extras | totals).items():
            values[name].append(value)
    return {f"Metrics/{name}": statistics.fmean(found) for name, found in values.items()}


def episode_tags(interface: Interface) -> list[str]:
    """Every tag that `episode_metrics` can give."""
    extras = [name for key in interface.info_keys for name in (key, f"{key}_sum")]
    names = ["AverageReturn", "AverageEpisodeLength", "SuccessRate", *extras]
    names += interface.group_returns
    return [f"Metrics/{name}" for name in names]


class Source(Protocol):
    """A `Rollout`, or `RemoteRollouts`."""

    latest: Unroll
    inexact: list[str]

    @property
    def captured(self) -> Sequence[Captured]: ...

    def fill(self, random_steps: int, is_initial: bool) -> Collected: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Collector:
    """Counters, episodes and the transformers' statistics take in the unrolls of all ranks.

    Args:
        after_episodes: Called at the end of each unroll in which episodes have finished.
        check: Gets each unroll's time steps as arrays, and the row at which the new ones start.
    """

    def __init__(
        self,
        agent: Agent,
        source: Source,
        initial_collect_steps: int,
        progress: Progress,
        after_episodes: Callable[[], None],
        check: Callable[[TimeStep, int], None] | None,
    ) -> None:
        self.source, self.latest = source, source.latest
        self._after_episodes, self._progress = after_episodes, progress
        self._algorithm = agent.algorithm
        self._transformers, self._device = agent.transformers, agent.device
        self._check = check
        self._ranks = _ranks.current()
        rows, size = self.latest._table.shape
        if self._ranks.size > 1:
            self._of_all = Table(agent.interface.time_step_spec, (rows, size * self._ranks.size))
        window = max(10, size * self._ranks.size)
        self.recent_episodes: collections.deque[_Episode] = collections.deque(maxlen=window)
        self._averages: dict[str, float] | None = None
        self._initial_collect_steps = self._initial_steps_end = initial_collect_steps

    def is_in_initial_collection(self) -> bool:
        progress = self._progress
        return progress.env_steps < self._initial_steps_end and not (
            0 < progress.num_env_steps <= progress.env_steps
            or 0 < progress.num_episodes <= progress.episodes
        )

    @property
    def averages(self) -> Mapping[str, float]:
        """The metrics of `recent_episodes`. They are worked out only when those have changed."""
        if self._averages is None:
            self._averages = episode_metrics(self.recent_episodes)
        return self._averages

    def collect_initial_steps_again(self) -> None:
        self._initial_steps_end = self._progress.env_steps + self._initial_collect_steps

    def unroll(self) -> Unroll:
        progress, transformers, unroll = self._progress, self._transformers, self.latest
        if transformers.has_statistics:
            transformers.refresh()
        is_initial = self.is_in_initial_collection()
        is_random = is_initial and progress.updates == 0 and self._algorithm.random_initial_actions
        left = -((progress.env_steps - self._initial_steps_end) // self._ranks.size)
        num_steps, finished = self.source.fill(left * is_random, is_initial)
        if self._check is not None:
            self._check(unroll._table.arrays.time_step, transformers.history)
        if self._ranks.size > 1:
            num_steps, count = self._ranks.sums(num_steps, len(finished))
            finished = list(itertools.chain(*self._ranks.gather(finished))) if count else []
        if transformers.has_statistics:
            seen = map_structure(lambda leaf: leaf[:-1].to(self._device), self._time_steps())
            transformers.observe(seen)
        self.note(Collected(num_steps, finished))
        return unroll

    @property
    def looks_at_unrolls(self) -> bool:
        return self._transformers.has_statistics or self._check is not None

    def note(self, collected: Collected) -> None:
        self._progress.env_steps += collected.num_steps
        if collected.episodes:
            self._progress.episodes += len(collected.episodes)
            self.recent_episodes.extend(collected.episodes)
            self._averages = None
            self._after_episodes()

    def _time_steps(self) -> TimeStep:
        """Those of every rank, so that a user's transformer needs no code to merge statistics."""
        if self._ranks.size == 1:
            return self.latest._raw.time_step
        used = self._of_all.used_bytes
        stacked = self._ranks.stack(torch.from_numpy(self.latest._table.bytes[..., :used]))
        self._of_all.bytes[..., :used] = stacked.transpose(0, 1).flatten(1, 2).numpy()
        return self._of_all.tensors

    def state_dict(self) -> dict[str, Any]:
        return self.source.state_dict() | {
            "recent_episodes": [tuple(episode) for episode in self.recent_episodes],
            "refill_until": self._initial_steps_end * self.is_in_initial_collection(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state)
        self.recent_episodes.extend(_Episode(*episode) for episode in state["recent_episodes"])
        self._averages = None
        self._initial_steps_end = max(self._initial_steps_end, state["refill_until"])
