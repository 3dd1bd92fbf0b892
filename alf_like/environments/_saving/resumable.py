"""Brings one environment back to the middle of an episode, from a copy or by a replay."""

import contextlib
import copy
from typing import Any, NamedTuple

import numpy as np

from alf_like.core._plain import decode, encode
from alf_like.core._streams import derive_seed
from alf_like.core.nest import map_structure
from alf_like.environments._api import checked_reset, skip_spent_checks
from alf_like.environments._saving.attributes import copy_layers, restore_layers

MAX_REPLAYED_STEPS = 100_000


class CannotRestore(Exception):
    """The episode is lost. The message says why."""


def why_lost(error: Exception) -> str:
    if isinstance(error, CannotRestore):
        return str(error)
    return f"restoring the saved state raised {type(error).__name__}: {error}"


def restore_saved(env: Any, state: dict[str, Any]) -> None:
    """Give a single or a vector environment its saved `layers`, unless there was a `problem`."""
    if "problem" in state:
        # The episode is lost, but what a wrapper has learned need not be.
        with contextlib.suppress(Exception):
            restore_layers(env, state["layers"], wrappers_only=True)
        raise CannotRestore(state["problem"])
    missing = restore_layers(env, state["layers"])
    if missing and "actions" not in state:  # A replay makes them anew.
        raise CannotRestore(f"a new environment lacks the object in {', '.join(missing)}")


class Replayed(NamedTuple):
    observation: Any
    rewards: list[Any]


class Resumable:
    """Resets and steps an environment, and remembers what it takes to bring it back.

    An environment whose state is all plain data, or comes from its own `state_dict`, is copied.
    Any other is *replayed*: each of its episodes has a seed of its own, and its actions are kept,
    with the plain part of the state from before the reset.
    """

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self._seed = seed
        self._num_episodes = 0
        self._actions: list[Any] = []
        env.action_space.seed(derive_seed(seed, "action space"))
        env.observation_space.seed(derive_seed(seed, "observation space"))
        # Only after a reset do the attributes show what kind of environment this is.
        before = copy_layers(env, [], before_reset=True)
        self._first: Any = self._reset_with(self._episode_seed(0))
        opaque: list[str] = []
        copy_layers(env, opaque)
        self._replays = bool(opaque)
        self._start = before if self._replays else None
        self.step = self._step_and_record if self._replays else env.step

    def _episode_seed(self, episode: int) -> int:
        return derive_seed(self._seed, "episode", episode)

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. One with a given `seed` is for evaluation, and is never saved."""
        first, self._first = self._first, None
        self._actions = []
        skip_spent_checks(self.env)
        if seed is not None:
            return self._reset_with(seed)
        self._num_episodes += 1
        if first is not None:
            return first
        if not self._replays:
            return checked_reset(self.env, None)
        self._start = copy_layers(self.env, [])
        return self._reset_with(self._episode_seed(self._num_episodes - 1))

    def _reset_with(self, seed: int) -> tuple[Any, dict[str, Any]]:
        base = self.env.unwrapped
        if type(base).__module__ == "gymnasium.envs.box2d.bipedal_walker":
            # Its physics world carries traces of one episode into the next.
            base._destroy()
            base.world, base.terrain = type(base.world)(), []
        return checked_reset(self.env, seed)

    def _step_and_record(self, action: Any) -> Any:
        if len(self._actions) <= MAX_REPLAYED_STEPS:
            self._actions.append(map_structure(copy.copy, action))
        return self.env.step(action)

    def save(self) -> dict[str, Any]:
        state: dict[str, Any] = {"num_episodes": self._num_episodes}
        opaque: list[str] = []
        if not self._replays:
            state["layers"] = copy_layers(self.env, opaque)
        elif len(self._actions) <= MAX_REPLAYED_STEPS:
            # One array is saved and loaded far faster than thousands of small ones.
            are_arrays = self._actions and not isinstance(self._actions[0], int | dict | tuple)
            actions = np.array(self._actions) if are_arrays else self._actions
            state |= {"layers": self._start, "actions": encode(actions)}
        else:
            state["layers"] = self._start
            state["problem"] = f"it is over {MAX_REPLAYED_STEPS:,} steps into its episode"
        if opaque:
            state["problem"] = f"{', '.join(opaque)} is not plain data"
        return state

    def restore(self, state: dict[str, Any]) -> Replayed | None:
        """Go back to `state`. Returns what a replay came to, to be verified."""
        self._num_episodes, self._first = state["num_episodes"], None
        try:
            restore_saved(self.env, state)
            return self._replay(state) if "actions" in state else None
        except Exception as error:
            # Without a new seed it would live through the run's first episodes again.
            self._reset_with(derive_seed(self._seed, "restart", self._num_episodes))
            raise CannotRestore(why_lost(error)) from None

    def _replay(self, state: dict[str, Any]) -> Replayed:
        self._start, self._actions = state["layers"], []
        self._replays, self.step = True, self._step_and_record
        observation, _ = self._reset_with(self._episode_seed(self._num_episodes - 1))
        rewards = []
        for action in decode(state["actions"]):
            observation, reward, *_ = self.step(action)
            rewards.append(copy.copy(reward))
        return Replayed(observation, rewards)
