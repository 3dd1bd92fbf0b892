"""Saves and restores one environment in mid-episode, without pickles."""

from __future__ import annotations

import copy
from typing import Any

from alf_like.core._plain import decode, encode
from alf_like.core._streams import derive_seed
from alf_like.environments._attributes import copy_state, layers, restore_state

MAX_REPLAYED_STEPS = 100_000


class CannotRestore(Exception):
    pass


class Keeper:
    """Resets and steps an environment, and remembers what it takes to bring it back.

    An environment whose state is all plain data, or comes from its own `state_dict`, is copied.
    Any other is *replayed*: each of its episodes has a seed of its own, and its actions are kept,
    with the plain part of the state from before the reset.
    """

    def __init__(self, env: Any, seed: int) -> None:
        self._env = env
        self._seed = seed
        self._num_episodes = 0
        self._actions: list[Any] = []
        env.action_space.seed(derive_seed(seed, "action space"))
        env.observation_space.seed(derive_seed(seed, "observation space"))
        # Only after a reset do the attributes show what kind of environment this is.
        before = self._copy([])
        self._first: Any = self._reset_with(self._episode_seed(0))
        opaque: list[str] = []
        self._copy(opaque)
        self._replays = bool(opaque)
        self._start = before if self._replays else None
        self.step = self._step_and_record if self._replays else env.step

    def _episode_seed(self, episode: int) -> int:
        return derive_seed(self._seed, "episode", episode)

    def _copy(self, opaque: list[str]) -> list[dict[str, Any]]:
        return [copy_state(layer, opaque) for layer in layers(self._env)]

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. One with a given `seed` is for evaluation, and is never saved."""
        first, self._first = self._first, None
        self._actions = []
        if seed is not None:
            return self._reset_with(seed)
        self._num_episodes += 1
        if first is not None:
            return first
        if not self._replays:
            return self._env.reset()
        self._start = self._copy([])
        return self._reset_with(self._episode_seed(self._num_episodes - 1))

    def _reset_with(self, seed: int) -> tuple[Any, dict[str, Any]]:
        base = self._env.unwrapped
        if type(base).__module__ == "gymnasium.envs.box2d.bipedal_walker":
            # Its physics world carries traces of one episode into the next.
            base._destroy()
            base.world, base.terrain = type(base.world)(), []
        return self._env.reset(seed=seed)

    def _step_and_record(self, action: Any) -> Any:
        if len(self._actions) <= MAX_REPLAYED_STEPS:
            self._actions.append(copy.copy(action))
        return self._env.step(action)

    def save(self) -> dict[str, Any]:
        state: dict[str, Any] = {"num_episodes": self._num_episodes}
        opaque: list[str] = []
        if not self._replays:
            state["layers"] = self._copy(opaque)
        elif len(self._actions) <= MAX_REPLAYED_STEPS:
            state |= {"layers": self._start, "actions": encode(self._actions)}
        else:
            state["problem"] = f"it is over {MAX_REPLAYED_STEPS:,} steps into its episode"
        if opaque:
            state["problem"] = f"{', '.join(opaque)} is not plain data"
        return state

    def restore(self, state: dict[str, Any]) -> Any:
        """Go back to `state`. Returns the observation that a replay ends with, to be verified."""
        self._num_episodes, self._first = state["num_episodes"], None
        try:
            if "problem" in state:
                raise CannotRestore(state["problem"])
            return self._restore(state)
        except Exception as error:
            # Without a new seed it would live through the run's first episodes again.
            self._reset_with(derive_seed(self._seed, "restart", self._num_episodes))
            if isinstance(error, CannotRestore):
                raise
            raise CannotRestore(f"restoring it raised {type(error).__name__}: {error}") from None

    def _restore(self, state: dict[str, Any]) -> Any:
        for layer, layer_state in zip(layers(self._env), state["layers"], strict=True):
            restore_state(layer, layer_state)
        if "actions" not in state:
            return None
        self._start, self._actions = state["layers"], []
        observation, _ = self._reset_with(self._episode_seed(self._num_episodes - 1))
        for action in decode(state["actions"]):
            observation = self.step(action)[0]
        return observation
