"""A batch that one Gymnasium vector environment steps all at once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.core._table import as_array, copy_into, is_tensor
from alf_like.core.errors import TrainingError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.time_step import StepType
from alf_like.environments._actions import batch_converter
from alf_like.environments._api import checked_reset, name_wrong_api
from alf_like.environments._batches.envpool import Pool
from alf_like.environments._batches.in_process import LARGEST_REWARD, InProcessEnvironment
from alf_like.environments._saving.attributes import copy_layers
from alf_like.environments._saving.resumable import restore_saved, why_lost
from alf_like.environments._spaces import Interface

_ABOUT_TENSORS = (
    "The vector environment returns tensors, and was given its actions as a NumPy array. If it "
    "needs a tensor, put 'torch': True in its `metadata`."
)


class VectorEnvironment(InProcessEnvironment):
    """`env` resets each of its environments on the step after the end, which is our filler.

    Args:
        has_window: Whether to show the first environment's frames on the screen.
    """

    def __init__(
        self,
        env: Any,
        seed: int,
        info_keys: tuple[str, ...],
        max_episode_steps: int | None,
        has_window: bool,
    ) -> None:
        self._env, self._seed = env, seed
        self._num_calls = 0
        self._is_lost = False
        with contextlib.ExitStack() as if_refused:
            if_refused.callback(env.close)
            spaces = env.single_observation_space, env.single_action_space
            interface = Interface.of_spaces(*spaces, (), info_keys, max_episode_steps)
            size = env.num_envs
            super().__init__(interface, range(size), "the vector environment")
            self._convert_actions = batch_converter(interface.action_space)
            self._takes_tensors = bool(env.metadata.get("torch"))
            self._window = _window(self, env.metadata) if has_window else None
            for name in ("action", "observation", "single_action", "single_observation"):
                if space := getattr(env, f"{name}_space", None):
                    space.seed(derive_seed(seed, f"{name} space"))
            self._reset([None] * size)
            if_refused.pop_all()

    def _reset(self, seeds: Sequence[int | None]) -> None:
        own = [
            derive_seed(self._seed, "environment", row, self._num_calls) if seed is None else seed
            for row, seed in enumerate(seeds)
        ]
        # Gymnasium promises only that a vector environment takes one seed for them all.
        seed = own if isinstance(self._env, Pool) else derive_seed(*own)
        observations, info = checked_reset(self._env, seed)
        self._device = next((x.device for x in flatten(observations) if is_tensor(x)), None)
        self._num_calls += 1
        self._is_lost = False
        for row in self._ids:
            self._start_episode(row)
        self._write_observation(..., observations)
        self._note_infos(info)
        self._check_observations()
        if self._window is not None:
            self._window.reset()

    def _step(self, actions: Nest) -> int:
        if self._is_lost:
            self._reset([None] * self.batch_size)
            return 0
        arrays = self._arrays
        given: Any = self._convert_actions(actions)
        if self._takes_tensors:
            import torch

            given = map_structure(lambda part: torch.as_tensor(part, device=self._device), given)
        try:
            observations, rewards, terminated, truncated, info = self._env.step(given)
        except Exception as error:
            name_wrong_api(error, "step")
            if self._device is not None and not self._takes_tensors:
                error.add_note(_ABOUT_TENSORS)
            raise
        terminated, truncated = self._checked_flags(terminated), self._checked_flags(truncated)
        self._num_calls += 1
        self._lengths += 1
        rewards = self._checked_rewards(rewards)
        self._returns += rewards
        arrays.reward[...] = rewards
        copy_into(arrays.prev_action, actions)
        arrays.step_type[...] = StepType.MID
        arrays.discount[...] = 1
        fillers = self._has_ended.nonzero()[0].tolist()
        for row in fillers:
            self._start_episode(row)
        self._write_observation(..., observations)
        self._note_infos(info)
        for row in np.logical_or(terminated, truncated).nonzero()[0].tolist():
            self._end_episode(row, terminated[row])
        self._check_observations()
        if self._window is not None:
            self._window.step(None)
        return self.batch_size - len(fillers)

    def _checked_flags(self, given: Any) -> np.ndarray:
        if type(given) is np.ndarray and given.shape == self._has_ended.shape:
            return given
        flags = as_array(given)
        if flags.dtype.kind not in "biuf" or (flags.ndim and flags.size != self.batch_size):
            raise TrainingError(
                f"the vector environment gave {given!r} as `terminated` or `truncated`. Each must "
                "have one flag for each environment."
            )
        return np.broadcast_to(flags.reshape(-1), self.batch_size)

    def _checked_rewards(self, given: Any) -> np.ndarray:
        rewards = given if type(given) is np.ndarray else as_array(given)
        if rewards.shape != (self.batch_size,) or rewards.dtype.kind not in "biuf":
            raise TrainingError(
                f"the vector environment gave the rewards {given!r}. They must be one number for "
                "each environment; a vector reward needs create_environment.backend = 'gymnasium'."
            )
        rewards = rewards.astype(float)
        row = int(np.abs(rewards).argmax())  # This finds a NaN before any number.
        if not abs(rewards[row]) < LARGEST_REWARD:
            raise self._non_finite_reward(row, rewards[row])
        return rewards

    def _note_infos(self, info: dict[str, Any]) -> None:
        """Each environment's share of what we read. `info["_key"]` says which reported `key`."""
        info_keys = self._interface.info_keys
        if not info_keys and "is_success" not in info:
            return
        keys = [key for key in ("is_success", *info_keys) if key in info]
        for row in self._ids:
            reported = (key for key in keys if f"_{key}" not in info or info[f"_{key}"][row])
            self._note_info(row, {key: _share(info[key], row) for key in reported})

    def _save(self) -> list[dict[str, Any]]:
        opaque: list[str] = []
        whole = {"num_calls": self._num_calls, "layers": copy_layers(self._env, opaque)}
        if opaque:
            whole["problem"] = f"{', '.join(opaque)} is not plain data"
        elif self._is_lost:
            whole["problem"] = "they had not stepped since they were last lost"
        states = [self._save_row(row) for row in self._ids]
        states[0][self._state_key] = whole
        return states

    @property
    def _state_key(self) -> str:
        return "pool" if isinstance(self._env, Pool) else "vector"

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        for row, state in enumerate(states):
            self._restore_row(row, state)
        whole = states[0].get(self._state_key, {"problem": "they were saved by another backend"})
        # The count gives new episodes their seeds, so that they are not the run's first ones again.
        self._num_calls = whole.get("num_calls", self._num_calls)
        try:
            restore_saved(self._env, whole)
        except Exception as error:
            self._is_lost = True
            for row in self._ids:
                self._cut_off(row)
            return [f"all environments start new episodes: {why_lost(error)}"]
        self._is_lost = False
        return []

    def _render_modes(self) -> list[str]:
        return list(self._env.metadata.get("render_modes") or ())

    def _render(self) -> Any:
        frames = self._env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
        self._env.close()


def _share(value: Any, row: int) -> Any:
    """One environment's part of a value in `info`. One that is not batched holds for them all."""
    return value[row] if np.ndim(value) else value


def _window(batch: VectorEnvironment, metadata: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """Shows the batch's first environment each time that it is reset or stepped."""

    class Frames(gymnasium.Env[Any, Any]):
        render_mode = "rgb_array"

        def step(self, action: Any) -> Any:
            return None

        def render(self) -> Any:
            return np.asarray(batch._render())

    frames = Frames()
    frames.metadata = {"render_modes": [], "render_fps": metadata.get("render_fps", 30)}
    return gymnasium.wrappers.HumanRendering(frames)
