"""Gymnasium environments that step one after another in this process."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.core._table import Table, as_array, copy_into
from alf_like.core.errors import ConfigError, TrainingError, _suggest
from alf_like.core.nest import Nest, flatten
from alf_like.core.time_step import StepType
from alf_like.environments._actions import converter
from alf_like.environments._api import name_wrong_api
from alf_like.environments._batches.in_process import LARGEST_REWARD, InProcessEnvironment
from alf_like.environments._observations import Observations
from alf_like.environments._saving.resumable import CannotRestore, Replayed, Resumable
from alf_like.environments._spaces import Interface

USUAL_REWARDS = frozenset([int, np.int64, np.float32, np.float64])


class LocalEnvironment(InProcessEnvironment):
    """Environments `ids` of a run. Each is seeded by its id, so where it runs changes nothing.

    Attributes:
        steps: The function that steps each. `note_step` takes what it returns.
    """

    def __init__(
        self, make: Callable[[], Any], ids: range, seed: int, info_keys: tuple[str, ...]
    ) -> None:
        with contextlib.ExitStack() as if_refused:
            self._resumables: list[Resumable] = []
            for env_id in ids:
                if_refused.callback((env := make()).close)
                if not self._resumables:  # An unsuitable space is refused before anything is run.
                    Interface.of(env, info_keys)
                self._resumables.append(Resumable(env, derive_seed(seed, "environment", env_id)))
            super().__init__(Interface.of(self._resumables[0].env, info_keys), ids)
            self.steps = [resumable.step for resumable in self._resumables]
            self._convert_actions = converter(self._interface.action_space)
            self._has_vector_reward = bool(self._interface.reward_shape)
            # A memoryview stores one number in half the time that an array takes.
            rewards = self._arrays.reward
            self._rewards = rewards if self._has_vector_reward else rewards.data
            self._reset([None] * len(ids))
            if_refused.pop_all()

    def _reset(self, seeds: Sequence[int | None]) -> None:
        for row, seed in enumerate(seeds):
            self.reset_row(row, seed)
        self._check_observations()

    def reset_row(self, row: int, seed: int | None = None) -> None:
        observation, info = self._resumables[row].reset(seed)
        self._start_episode(row)
        self._write_observation(row, observation)
        self._note_info(row, info or {})

    def _step(self, actions: Nest) -> int:
        copy_into(self._arrays.prev_action, actions)
        num_steps = 0
        for row, action in enumerate(self._convert_actions(actions)):
            if self._has_ended[row]:
                self.reset_row(row)
                continue
            try:
                self.note_step(row, self.steps[row](action))
            except Exception as error:
                name_wrong_api(error, "step")
                raise
            num_steps += 1
        self._check_observations()
        return num_steps

    def note_step(self, row: int, result: Any) -> None:
        observation, reward, terminated, truncated, info = result
        self._lengths[row] = length = self._lengths[row] + 1
        if self._has_vector_reward:
            reward = self._checked_reward(row, reward)
            if not np.abs(reward).max() < LARGEST_REWARD:
                raise self._non_finite_reward(row, reward)
            self._returns[row] += float(reward.sum())
        else:
            if (kind := type(reward)) is not float:
                is_usual = kind in USUAL_REWARDS
                reward = float(reward) if is_usual else self._checked_reward(row, reward)
            if not abs(reward) < LARGEST_REWARD:
                raise self._non_finite_reward(row, reward)
            self._returns[row] += reward
        self._rewards[row] = reward
        self._write_observation(row, observation)
        if info or self._interface.info_keys:
            self._note_info(row, info)
        # The step type and the discount are written only when they change.
        if terminated or truncated:
            self._end_episode(row, terminated)
        elif length == 1:
            self._arrays.step_type[row] = StepType.MID

    def _checked_reward(self, row: int, reward: Any) -> Any:
        """A float, or an array of the shape of the `reward_space`."""
        shape = self._interface.reward_shape
        with contextlib.suppress(TypeError, ValueError):
            if not shape:
                return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        with contextlib.suppress(TypeError, ValueError):
            array = as_array(reward)
            if array.dtype.kind in "biuf" and (array.shape == shape or not shape):
                return array.astype(float) if shape else float(array.item())
        if shape:
            raise TrainingError(
                f"{self._place(row)} gave the reward {reward!r}, but its `reward_space` has the "
                f"shape {shape}."
            )
        raise TrainingError(
            f"{self._place(row)} gave the reward {reward!r}. A reward is a number, or a vector if "
            "the environment has a `reward_space`."
        )

    def _save(self) -> list[dict[str, Any]]:
        return [
            self._save_row(row) | {"environment": resumable.save()}
            for row, resumable in enumerate(self._resumables)
        ]

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        problems = []
        for row, (resumable, state) in enumerate(zip(self._resumables, states)):
            self._restore_row(row, state)
            try:
                if "environment" not in state:
                    raise CannotRestore("it was saved by another backend")
                if replayed := resumable.restore(state["environment"]):
                    self._verify(row, replayed)
            except CannotRestore as problem:
                problems.append(f"environment {self._ids[row]} starts a new episode: {problem}")
                self._cut_off(row)
            self.steps[row] = resumable.step
        return problems

    def _verify(self, row: int, replayed: Replayed) -> None:
        other = Table(self._interface.observation_spec, (1,)).arrays
        observations = Observations(self._interface, other, lambda _: self._place(row))
        observations.write(0, replayed.observation)
        pairs = zip(flatten(other), flatten(self._arrays.observation))
        if not all(np.array_equal(theirs[0], ours[row]) for theirs, ours in pairs):
            raise CannotRestore("replaying its episode led to another observation")
        total = 0.0
        for reward in replayed.rewards:
            total += float(np.sum(self._checked_reward(row, reward)))
        if total != self._returns[row]:
            raise CannotRestore("replaying its episode led to other rewards")

    def _set_attributes(self, values: Mapping[str, float]) -> None:
        for env in (resumable.env for resumable in self._resumables):
            for name, value in values.items():
                if not env.set_wrapper_attr(name, value, force=False):
                    raise ConfigError(
                        f"TrainerConfig.env_attributes has '{name}', which is no attribute of the "
                        "environment or of its wrappers."
                        + (_suggest(name, vars(env.unwrapped)) or " Set it in the constructor."),
                        "TrainerConfig.env_attributes",
                    )

    def _single(self) -> Any:
        return self._resumables[0].env

    def _unwrapped(self, row: int) -> Any:
        return self._resumables[row].env.unwrapped

    def _render_modes(self) -> list[str]:
        return list(self._resumables[0].env.metadata.get("render_modes") or ())

    def _render(self) -> Any:
        return self._resumables[0].env.render()

    def close(self) -> None:
        for resumable in self._resumables:
            resumable.env.close()
