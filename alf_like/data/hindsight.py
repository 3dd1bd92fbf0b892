"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495).

An episode that missed its goal has still reached others. Replay pretends that it aimed at those.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
import torch
from torch import Tensor

from alf_like import configurable, ops
from alf_like.core.checks import Range
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledFraction
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, StepType, TimeStep
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.data.sampler import Sampler

_log = logging.getLogger(__name__)

_KEY = "TrainerConfig.sampler_ctor"
GoalFunction = Callable[..., Any]


@configurable
class HindsightSampler(Sampler):
    """For observations that have an `achieved_goal` and a `desired_goal`.

    Args:
        relabel_ratio: The share of windows that get a new goal.
        strategy: Which achieved goal that is: one at a random `'future'` step of the episode, or
            the `'final'` one.
        compute_reward: Called with achieved goals, desired goals and infos. Unset, it is the
            environment's.
        compute_terminated: Likewise. Without any, episodes end where they did.
        max_look_ahead: How many steps later a goal may lie, in an episode that is longer.
    """

    compiles = False

    def __init__(
        self,
        relabel_ratio: ScheduledFraction = 0.8,
        strategy: Literal["future", "final"] = "future",
        compute_reward: GoalFunction | None = None,
        compute_terminated: GoalFunction | None = None,
        max_look_ahead: Annotated[int, Range(1, 1_000_000)] = 1000,
    ) -> None:
        super().__init__()
        self.relabel_ratio = Hyperparameter(relabel_ratio)
        self._strategy, self._most = strategy, max_look_ahead
        self._given = {"compute_reward": compute_reward, "compute_terminated": compute_terminated}

    def meet_task(self, observation_spec: Nest, environment: Any) -> None:
        parts = observation_spec if isinstance(observation_spec, dict) else {}
        goals = [parts.get(key) for key in ("achieved_goal", "desired_goal")]
        kinds = {(g.shape, g.dtype) if isinstance(g, TensorSpec) else None for g in goals}
        if len(kinds) > 1 or None in kinds:
            raise ConfigError(
                "HindsightSampler needs a Dict observation whose 'achieved_goal' and "
                "'desired_goal' are arrays of one shape and type. Add them in a wrapper.",
                _KEY,
            )
        self._reward, self._terminated = (
            _Judge.of(environment, name, given) for name, given in self._given.items()
        )
        if self._reward is None:
            raise ConfigError(
                "HindsightSampler finds no compute_reward(achieved_goal, desired_goal, info). Give "
                "the environment that method, or set HindsightSampler.compute_reward.",
                _KEY,
            )

    def relabel(self, buffer: ReplayBuffer, starts: Tensor, batch: Experience) -> Experience:
        assert self._reward is not None
        steps, left = batch.time_step, buffer.steps_left(starts, self._most)
        if buffer.is_recorded:
            steps = steps._replace(env_info={})
        ahead = (left * torch.rand(len(starts))).long() + 1 if self._strategy == "future" else left
        reached = buffer.read(buffer.later(starts, ahead.minimum(left))).observation
        is_chosen = torch.rand(len(starts)) < self.relabel_ratio.value.cpu()
        episode = steps.is_first().cumsum(0)  # A window may reach into other episodes.
        is_new = is_chosen & (episode == episode[buffer.lead])
        old = steps.observation["desired_goal"]
        goal = torch.where(ops.align(is_new, old), reached["achieved_goal"], old)

        is_outcome = ~steps.is_first()
        reward = self._reward(steps, goal, is_outcome, like=steps.reward)
        _compare(reward, steps.reward, ~is_chosen & batch.valid.roll(1, 0) & is_outcome)
        is_new = is_new & is_outcome
        reward = torch.where(ops.align(is_new, reward), reward, steps.reward)
        steps = self._with_endings(steps, goal, is_new)
        observation = steps.observation | {"desired_goal": goal}
        return batch._replace(
            time_step=steps._replace(
                observation=observation, reward=reward, env_info=batch.time_step.env_info
            )
        )

    def _with_endings(self, steps: TimeStep, goal: Tensor, is_new: Tensor) -> TimeStep:
        """An ending that the old goal explains becomes a time limit. Others, like a fall, stay."""
        if self._terminated is None:
            return steps
        old, had_ended = steps.observation["desired_goal"], is_new & (steps.discount == 0)
        ends = self._terminated(steps, goal, is_new, like=is_new)
        is_lifted = self._terminated(steps, old, had_ended, like=is_new)
        return steps._replace(
            step_type=steps.step_type.masked_fill(ends, StepType.LAST),
            discount=steps.discount.masked_fill(is_lifted, 1).masked_fill(ends, 0),
        )


class _Judge:
    """One of a task's functions of goals. It gets a batch or, if it cannot take one, each pair."""

    def __init__(self, name: str, function: GoalFunction, takes_numpy: bool, start: Any) -> None:
        self._name, self._function, self._takes_numpy = name, function, takes_numpy
        self._start = torch.tensor(start)  # Of a discrete goal's space. Replay numbers from 0.

    @classmethod
    def of(cls, environment: Any, name: str, given: GoalFunction | None) -> "_Judge | None":
        is_gymnasium, own = isinstance(environment, gymnasium.Env), getattr(environment, name, None)
        if is_gymnasium and environment.has_wrapper_attr(name):
            own = environment.get_wrapper_attr(name)
        space = environment and environment.observation_space["desired_goal"]
        function, start = given or own, getattr(space, "start", 0)
        return cls(name, function, is_gymnasium or bool(given), start) if function else None

    def __call__(self, steps: TimeStep, goal: Tensor, wanted: Tensor, like: Tensor) -> Tensor:
        """Its answers at the `wanted` steps, and zeros at the others."""
        answers, count = torch.zeros_like(like), int(wanted.sum())
        if not count:
            return answers
        # With as many goals as one has numbers, an answer about the wrong axis would seem to fit.
        size = next(size for size in itertools.count(count) if size not in goal.shape[2:])
        places = wanted.nonzero()[torch.arange(size) % count].unbind(1)
        pair: list[Any] = [steps.observation["achieved_goal"][places], goal[places]]
        pair = [each + self._start for each in pair] if self._start.any() else pair
        info: Any = {key: value[places] for key, value in steps.env_info.items()}
        rows = zip(*(value.tolist() for value in info.values())) if info else [()] * size
        infos = np.array([dict(zip(info, row)) for row in rows])
        if self._takes_numpy:
            pair, info = [each.numpy() for each in pair], infos
        found, shape = None, (size, *like.shape[2:])
        with contextlib.suppress(Exception):  # A real fault shows again below.
            found = np.asarray(self._function(*pair, info))
        if found is None or found.shape != shape:
            found = self._one_by_one(*pair, infos)
        if found.shape != shape:
            raise ConfigError(
                f"{self._name} gave the shape {found.shape[1:]} for a pair of goals. It must give "
                f"{shape[1:] or 'one number'}.",
                _KEY,
            )
        answers[wanted] = torch.tensor(found[:count]).to(like.dtype)
        return answers

    def _one_by_one(self, *columns: Any) -> np.ndarray:
        try:
            return np.array([self._function(*row) for row in zip(*columns)])
        except KeyError as error:
            raise ConfigError(
                f"{self._name} reads {error}, which replay has not kept. If that is a number in "
                "the step's info, add it to create_environment.info_keys. Recorded episodes "
                "have no info at all.",
                _KEY,
            ) from error


def _compare(computed: Tensor, stored: Tensor, has_own_goal: Tensor) -> None:
    """A few may differ, since goals are stored in float32."""
    differs = ~torch.isclose(computed[has_own_goal], stored[has_own_goal], 1e-3, 1e-3)
    if differs.sum() > 4 + len(differs) / 10:
        _warn_of_other_rewards()


@functools.cache
def _warn_of_other_rewards() -> None:
    _log.warning(
        "compute_reward does not give the rewards that the environment gave, so relabelled steps "
        "are paid otherwise than the rest. If a wrapper changes rewards, use a data transformer."
    )
