"""Steps the training environments with the algorithm's rollout policy."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from alf_like.algorithms.base import Algorithm
from alf_like.core._streams import Stream
from alf_like.core.errors import TrainingError
from alf_like.core.nest import Nest, map_structure
from alf_like.core.schedulers import Progress
from alf_like.core.specs import is_game
from alf_like.core.time_step import AlgStep, StepType, TimeStep
from alf_like.data.unroll import Unroll
from alf_like.environments.batched import BatchedEnvironment, _Episode
from alf_like.runtime._actor import Actor
from alf_like.runtime._agent import Agent
from alf_like.runtime._capture import Captured, CaptureMode
from alf_like.runtime._python_state import leaving_no_trace


def episode_metrics(episodes: Iterable[_Episode]) -> dict[str, float]:
    """The `Metrics/` tags of some episodes. Each is the mean over those that report it."""
    values = collections.defaultdict(list)
    for episode in episodes:
        totals = {"AverageReturn": episode.total_reward, "AverageEpisodeLength": episode.length}
        for name, value in (totals | episode.extras | totals).items():
            values[name].append(value)
    return {f"Metrics/{name}": statistics.fmean(found) for name, found in values.items()}


def episode_tags(info_keys: Iterable[str]) -> list[str]:
    """Every tag that `episode_metrics` can give."""
    extras = [name for key in info_keys for name in (key, f"{key}_sum")]
    names = ["AverageReturn", "AverageEpisodeLength", "SuccessRate", *extras]
    return [f"Metrics/{name}" for name in names]


@dataclasses.dataclass(frozen=True)
class CollectorSettings:
    unroll_length: int
    initial_collect_steps: int
    use_rollout_state: bool
    unroll_with_grad: bool


class _RolloutStep(nn.Module):
    """`rollout_step` as a `forward`, which is what `functional_call` calls."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm

    def forward(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.algorithm.rollout_step(time_step, state)


class Collector:
    """Fills one `Unroll` again and again, and keeps the metrics of the training episodes.

    Args:
        after_episodes: Called at the end of each unroll in which episodes have finished.

    Attributes:
        inexact: After loading a state, why some environments could not go on where they were.
    """

    def __init__(
        self,
        agent: Agent,
        environment: BatchedEnvironment,
        settings: CollectorSettings,
        progress: Progress,
        stream: Stream,
        mode: CaptureMode,
        after_episodes: Callable[[], None],
    ) -> None:
        self._after_episodes = after_episodes
        self._environment = environment
        self._settings = settings
        self._progress = progress
        self._stream = stream
        self._algorithm = algorithm = agent.algorithm
        self._transformers = agent.transformers
        self._device = agent.device
        self._needs_turns = algorithm.plays_games and is_game(agent.interface.observation_spec)
        self._attributes = dict(agent.env_attributes.named_children())
        self._sent: dict[str, float] = {}
        self._send_attributes()  # One that the environment lacks is refused before the run starts.
        size = environment.batch_size
        with leaving_no_trace(agent):
            trial = Actor(agent, size)
            trial.observe(environment._table)
            info_spec = trial.info_spec("rollout_step")
            trial.info_spec("predict_step")
        self._actor = actor = Actor(agent, size, info_spec, settings.use_rollout_state)
        actor.observe(environment._table)
        self.latest = Unroll(
            actor.table.spec, settings.unroll_length, size, agent.transformers, agent.device
        )
        # Acting may fall back to eager code even where the update must not.
        mode = CaptureMode(mode.enabled and not settings.unroll_with_grad)
        self.acting = Captured(
            "acting", lambda *_: actor.act(algorithm.rollout_step), agent, stream, mode
        )
        self.recent_episodes: collections.deque[_Episode] = collections.deque(maxlen=max(10, size))
        self._averages: dict[str, float] | None = None
        self.inexact: list[str] = []
        self._initial_steps_end = settings.initial_collect_steps

    @property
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
        self._initial_steps_end = self._progress.env_steps + self._settings.initial_collect_steps

    def _send_attributes(self) -> None:
        values = {name: float(attribute.value) for name, attribute in self._attributes.items()}
        if values != self._sent:
            self._environment._set_attributes(values)
            self._sent = values

    def unroll(self) -> Unroll:
        if self._attributes:
            self._send_attributes()
        actor, environment, unroll = self._actor, self._environment, self.latest
        transformers, rows = self._transformers, unroll._table.bytes
        history = transformers.history
        if transformers.has_statistics:
            transformers.refresh()
        if history:
            rows[:history] = actor.table.bytes[:-1]
        is_initial = self.is_in_initial_collection
        is_random = is_initial and self._progress.updates == 0
        is_random = is_random and self._algorithm.random_initial_actions
        with_grad = self._settings.unroll_with_grad and not is_initial
        act: Any = (
            _GradientActing(self._algorithm, actor, self._stream) if with_grad else self.acting
        )
        for row in range(history, history + unroll.length):
            act()
            if is_random:
                with self._stream:
                    actor.randomize_action()
            rows[row] = actor.row
            self._progress.env_steps += environment._step(actor.action)
            actor.observe(environment._table)
        if with_grad:
            unroll.rollout_info = act.finish()
        actor.note_upcoming_state()
        rows[-1] = actor.row
        if self._needs_turns:
            _check_turns(unroll._table.arrays.time_step, history)
        if transformers.has_statistics:
            seen = map_structure(lambda leaf: leaf[:-1].to(self._device), unroll._raw.time_step)
            transformers.observe(seen)
        if finished := environment._finished:
            self._progress.episodes += len(finished)
            self.recent_episodes.extend(finished)
            self._averages = None
            finished.clear()
            self._after_episodes()
        return unroll

    def state_dict(self) -> dict[str, Any]:
        return {
            "actor": self._actor.state_dict(),
            "acting": self.acting.state_dict(),
            "stream": self._stream.state_dict(),
            "environments": self._environment._save(),
            "recent_episodes": [tuple(episode) for episode in self.recent_episodes],
            "refill_until": self._initial_steps_end * self.is_in_initial_collection,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actor.load_state_dict(state["actor"])
        self.acting.load_state_dict(state["acting"])
        self._stream.load_state_dict(state["stream"])
        self.inexact = self._environment._restore(state["environments"])
        self._sent = {}
        self._actor.replace_time_step(self._environment._table)
        self.recent_episodes.extend(_Episode(*episode) for episode in state["recent_episodes"])
        self._averages = None
        self._initial_steps_end = max(self._initial_steps_end, state["refill_until"])


def _check_turns(steps: TimeStep, first: int) -> None:
    to_play = steps.observation["to_play"][first:]
    if ((to_play[1:] == to_play[:-1]) & (steps.step_type[first + 1 :] == StepType.MID)).any():
        raise TrainingError(
            "the observation's 'to_play' stayed the same after a move, but players must take "
            "turns. Where one moves twice, give the other an action that passes."
        )


class _GradientActing:
    """Acts for one unroll with autograd on, through copies of the weights.

    Updates overwrite the weights in place before `after_train_iter` differentiates the unroll. The
    copies keep the values that the graph needs, and pass gradients on to the weights.
    """

    def __init__(self, algorithm: Algorithm, actor: Actor, stream: Stream) -> None:
        self._step = _RolloutStep(algorithm)
        self._actor = actor
        self._stream = stream
        self._infos: list[Nest] = []
        self._state: Nest = None
        with torch.enable_grad():
            self._weights = {name: p.clone() for name, p in self._step.named_parameters()}

    def __call__(self) -> None:
        with self._stream, torch.enable_grad():
            time_step, state = self._actor.inputs(copy=True, carried=self._state)
            step = torch.func.functional_call(self._step, self._weights, (time_step, state))
        with torch.no_grad():
            self._actor.commit(state, step)
        self._state = step.state
        self._infos.append(step.info)

    def finish(self) -> Nest:
        with torch.enable_grad():
            return map_structure(lambda *leaves: torch.stack(leaves), *self._infos)
