"""Environments that run in this process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.core._table import Table
from alf_like.core.errors import TrainingError
from alf_like.core.nest import flatten, flatten_with_names
from alf_like.core.time_step import StepType
from alf_like.environments._keeper import CannotRestore, Keeper, Replayed
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import BatchedEnvironment, _Episode


class _Slot:
    """One environment, and the totals of its episode so far."""

    def __init__(self, env: Any, env_id: int, seed: int) -> None:
        self.env = env
        self.env_id = env_id
        self.keeper = Keeper(env, derive_seed(seed, "environment", env_id))
        self.has_ended = False
        self.total_reward = 0.0
        self.length = 0
        self.extras: dict[str, float] = {}


class LocalEnvironment(BatchedEnvironment):
    """Environments `ids` of a run. Each is seeded by its id, so where it runs changes nothing."""

    def __init__(
        self, make: Callable[[], Any], ids: range, seed: int, info_keys: tuple[str, ...]
    ) -> None:
        with contextlib.ExitStack() as if_refused:
            self._slots: list[_Slot] = []
            for env_id in ids:
                if_refused.callback((env := make()).close)
                if not self._slots:  # An unsuitable space is refused before anything is run.
                    Interface.of(env, info_keys)
                self._slots.append(_Slot(env, env_id, seed))
            self._start(Interface.of(self._slots[0].env, info_keys), ids)
            if_refused.pop_all()

    def _start(self, interface: Interface, ids: range) -> None:
        super().__init__(interface, len(ids))
        self._arrays = arrays = self._table.arrays
        self._convert_actions = interface.action_converter()
        self._write_observation = interface.observation_writer(arrays.observation)
        self._float_observations = [
            (f"observation {name!r}" if name else "observation", array)
            for name, array in flatten_with_names(arrays.observation)
            if array.dtype.kind == "f"
        ]
        arrays.env_id[:] = ids
        self._reset([None] * len(ids))

    def _reset(self, seeds: Sequence[int | None]) -> None:
        for row, seed in enumerate(seeds):
            self._begin_episode(row, seed)
        self._check_observations()

    def _begin_episode(self, row: int, seed: int | None = None) -> None:
        slot, arrays = self._slots[row], self._arrays
        observation, info = slot.keeper.reset(seed)
        slot.has_ended, slot.total_reward, slot.length, slot.extras = False, 0.0, 0, {}
        self._write_observation(row, observation)
        arrays.step_type[row] = StepType.FIRST
        arrays.reward[row] = arrays.prev_action[row] = 0
        arrays.discount[row] = 1
        for key, array in arrays.env_info.items():
            array[row] = self._info_number(slot, info, key)

    def _step(self, actions: np.ndarray[Any, Any]) -> int:
        arrays, write_observation = self._arrays, self._write_observation
        step_types, rewards, discounts = arrays.step_type, arrays.reward, arrays.discount
        is_vector = rewards.ndim > 1
        arrays.prev_action[:] = actions
        num_steps = 0
        for row, (slot, action) in enumerate(zip(self._slots, self._convert_actions(actions))):
            if slot.has_ended:
                self._begin_episode(row)
                continue
            observation, reward, terminated, truncated, info = slot.keeper.step(action)
            num_steps += 1
            slot.length += 1
            if is_vector or type(reward) is not float:
                reward = self._checked_reward(slot, reward)
            total = float(reward.sum()) if is_vector else reward
            largest = np.abs(reward).max() if is_vector else abs(reward)
            if not largest < 3e38:  # Larger values overflow float32.
                raise TrainingError(f"{self._place(slot)} gave the non-finite reward {reward}.")
            slot.total_reward += total
            rewards[row] = reward
            write_observation(row, observation)
            discounts[row] = not terminated
            if info or arrays.env_info:
                self._note_info(row, info)
            if terminated or truncated:
                step_types[row] = StepType.LAST
                slot.has_ended = True
                episode = _Episode(slot.env_id, slot.total_reward, slot.length, slot.extras)
                self._finished.append(episode)
            else:
                step_types[row] = StepType.MID
        self._check_observations()
        return num_steps

    def _checked_reward(self, slot: _Slot, reward: Any) -> Any:
        """A float, or an array of the shape of the `reward_space`."""
        shape = self._interface.reward_shape
        with contextlib.suppress(TypeError, ValueError):
            if not shape:
                return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        with contextlib.suppress(TypeError, ValueError):
            array = np.asarray(reward)
            if array.dtype.kind in "biuf" and (array.shape == shape or not shape):
                return array.astype(float) if shape else float(array.item())
        if shape:
            raise TrainingError(
                f"{self._place(slot)} gave the reward {reward!r}, but its `reward_space` has the "
                f"shape {shape}."
            )
        raise TrainingError(
            f"{self._place(slot)} gave the reward {reward!r}. A reward is a number, or a vector if "
            "the environment has a `reward_space`."
        )

    def _note_info(self, row: int, info: dict[str, Any]) -> None:
        slot = self._slots[row]
        if "is_success" in info:
            slot.extras["SuccessRate"] = float(bool(info["is_success"]))
        for key, array in self._arrays.env_info.items():
            array[row] = value = self._info_number(slot, info, key)
            if key in info:
                slot.extras[key] = value
                slot.extras[f"{key}_sum"] = slot.extras.get(f"{key}_sum", 0.0) + value

    def _info_number(self, slot: _Slot, info: dict[str, Any], key: str) -> float:
        try:
            return float(info.get(key, 0))
        except (TypeError, ValueError):
            raise TrainingError(
                f"{self._place(slot)} gave info[{key!r}] = {info[key]!r}. Each of "
                "create_environment.info_keys must name a number."
            ) from None

    def _check_observations(self) -> None:
        for name, array in self._float_observations:
            if not math.isfinite(np.add.reduce(array, axis=None)):
                for slot, row in zip(self._slots, array):
                    if not np.isfinite(row).all():
                        raise TrainingError(f"{self._place(slot)} gave a non-finite {name}: {row}")

    @staticmethod
    def _place(slot: _Slot) -> str:
        return f"environment {slot.env_id}, at step {slot.length} of its episode,"

    def _save(self) -> list[dict[str, Any]]:
        return [
            {
                "time_step": self._table.bytes[row].tobytes(),
                "episode": (slot.has_ended, slot.total_reward, slot.length, dict(slot.extras)),
                "environment": slot.keeper.save(),
            }
            for row, slot in enumerate(self._slots)
        ]

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        problems = []
        for row, (slot, state) in enumerate(zip(self._slots, states)):
            self._table.bytes[row] = np.frombuffer(state["time_step"], np.uint8)
            slot.has_ended, slot.total_reward, slot.length, extras = state["episode"]
            slot.extras = dict(extras)
            try:
                if replayed := slot.keeper.restore(state["environment"]):
                    self._verify(row, replayed)
            except CannotRestore as problem:
                problems.append(f"environment {slot.env_id} starts a new episode: {problem}")
                slot.has_ended = True
                self._arrays.step_type[row] = StepType.LAST
        return problems

    def _verify(self, row: int, replayed: Replayed) -> None:
        slot, total = self._slots[row], 0.0
        if not self._shows(row, replayed.observation):
            raise CannotRestore("replaying its episode led to another observation")
        for reward in replayed.rewards:
            total += float(np.sum(self._checked_reward(slot, reward)))
        if total != slot.total_reward:
            raise CannotRestore("replaying its episode led to other rewards")

    def _shows(self, row: int, observation: Any) -> bool:
        other = Table(self._interface.observation_spec, (1,)).arrays
        self._interface.observation_writer(other)(0, observation)
        pairs = zip(flatten(other), flatten(self._arrays.observation))
        return all(np.array_equal(theirs[0], ours[row]) for theirs, ours in pairs)

    def _render(self) -> Any:
        return self._slots[0].env.render()

    def close(self) -> None:
        for slot in self._slots:
            slot.env.close()
