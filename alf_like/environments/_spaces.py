"""Between Gymnasium's spaces and values, and alf_like's specs and rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec, action_mask, is_game
from alf_like.core.time_step import TimeStep

_ENV_NAME = "create_environment.env_name"
_KEPT_TYPES = ("uint8", "int8", "int16", "int32", "int64", "bool")
# Up to this many, Python's arithmetic takes less time than the calls to NumPy's.
_FEW_NUMBERS = 8
_NO_BOUND = 1e18  # Below `sys.maxsize`, and above any bound that is meant.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One Box or discrete space, as plain data."""

    kind: str
    dtype: str
    low: np.ndarray
    high: np.ndarray

    @property
    def spec(self) -> TensorSpec:
        if self.kind != "Box":
            return TensorSpec.discrete(self.high - self.low + 1)
        dtype = self.dtype if self.dtype in _KEPT_TYPES else "float32"
        return TensorSpec(self.low.shape, dtype, self.low, self.high)

    @property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """Of a Box, with 0 and 1 wherever it lacks a bound."""
        bounded = np.isfinite(self.low) & np.isfinite(self.high)
        low = np.where(bounded, self.low, -1).astype(float)
        high = np.where(bounded, self.high, 1).astype(float)
        return (high + low) / 2, (high - low) / 2

    def __str__(self) -> str:
        if self.kind == "Discrete":
            start = f", start={self.low}" if self.low else ""
            return f"Discrete({self.high - self.low + 1}{start})"
        if self.kind != "Box":
            return f"{self.kind} of shape {self.low.shape}"
        return f"Box({self.low.min()!s}, {self.high.max()!s}, {self.low.shape}, {self.dtype})"


def _true_bound(bound: np.ndarray) -> np.ndarray:
    """Infinite where a huge number, or the largest of its type, stands for no bound."""
    largest = _NO_BOUND
    if bound.dtype.kind == "f":
        largest = min(largest, float(np.finfo(bound.dtype).max))
    elif bound.dtype.itemsize >= 4:  # All of a smaller type, such as 0 to 255, may be meant.
        largest = min(largest, np.iinfo(bound.dtype).max)
    is_none = np.abs(bound.astype(float)) >= largest
    return np.where(is_none, np.copysign(np.inf, bound), bound) if is_none.any() else bound


def _describe(space: spaces.Space[Any], role: str) -> Nest:
    """A space as dictionaries and tuples of lists, which can be saved."""
    if role == "observation" and isinstance(space, spaces.Dict) and space.spaces:
        return {key: _describe(inner, role) for key, inner in space.items()}
    if role == "observation" and isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(_describe(inner, role) for inner in space)
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        kind, low, high = "Box", space.low, space.high
        if role == "action" and _rules.version() >= 2:
            low, high = _true_bound(low), _true_bound(high)
    elif isinstance(space, spaces.Discrete):
        kind, low, high = "Discrete", space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "MultiDiscrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "MultiBinary", np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        nested = ", or a Dict or Tuple of them" if role == "observation" else ""
        raise ConfigError(
            f"the environment's {role} space has a {type(space).__name__}. An {role} can be Box, "
            f"Discrete, MultiDiscrete or MultiBinary{nested}. Convert it in a wrapper "
            "(create_environment.gym_env_wrappers).",
            _ENV_NAME,
        )
    if kind != "Box":
        low, high = np.asarray(low, np.int64), np.asarray(high, np.int64)
    return [kind, str(space.dtype), low, high]


def _leaves(description: Nest) -> Nest:
    if isinstance(description, dict):
        return {key: _leaves(description[key]) for key in sorted(description)}
    if isinstance(description, tuple):
        return tuple(map(_leaves, description))
    return Leaf(*description)


@dataclasses.dataclass(frozen=True, eq=False)
class Interface:
    """What an environment shows and takes. Its fields are plain data, saved with the policy.

    To an algorithm, discrete values start at 0, and a continuous action's bounds are -1 and 1.
    """

    observation: Nest
    action: list[Any]
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    max_episode_steps: int | None

    @classmethod
    def of(cls, env: Any, info_keys: tuple[str, ...]) -> Interface:
        has_vector_reward = env.has_wrapper_attr("reward_space")
        reward_shape = env.get_wrapper_attr("reward_space").shape if has_vector_reward else ()
        limit = env.spec and env.spec.max_episode_steps
        return cls.of_spaces(
            env.observation_space, env.action_space, reward_shape, info_keys, limit
        )

    @classmethod
    def of_spaces(
        cls,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        reward_shape: tuple[int, ...],
        info_keys: tuple[str, ...],
        max_episode_steps: int | None,
    ) -> Interface:
        observation = _describe(observation_space, "observation")
        action = _describe(action_space, "action")
        interface = cls(observation, action, reward_shape, info_keys, max_episode_steps)
        interface._check_action_mask()
        interface._check_players()
        return interface

    def _check_action_mask(self) -> None:
        mask, action = action_mask(self.observation_spec), self.action_spec
        if mask is None:
            return
        wanted = (sum(action.num_categories),) if action.is_discrete else None
        if getattr(mask, "shape", ()) != wanted:
            need = f"must have shape {wanted}" if wanted else "needs discrete actions"
            raise ConfigError(
                f"the observation's 'action_mask' {need}: one entry for each action. "
                "If it is something else, rename it.",
                _ENV_NAME,
            )

    def _check_players(self) -> None:
        if not is_game(self.observation_spec):
            return
        specs = self.observation_spec["to_play"], self.action_spec
        are_choices = all(
            isinstance(s, TensorSpec) and s.is_discrete and not s.shape for s in specs
        )
        if not are_choices or specs[0].num_categories != (2,):
            raise ConfigError(
                "the observation's 'to_play' makes it a two-player game, so it must be "
                "Discrete(2), and the action Discrete. If it is something else, rename it.",
                _ENV_NAME,
            )

    @property
    def observation_space(self) -> Nest:
        """A nest with a `Leaf` for each array of an observation."""
        return _leaves(self.observation)

    @property
    def action_space(self) -> Leaf:
        return Leaf(*self.action)

    @functools.cached_property
    def observation_spec(self) -> Nest:
        return map_structure(lambda leaf: leaf.spec, self.observation_space)

    @functools.cached_property
    def action_spec(self) -> TensorSpec:
        leaf = self.action_space
        if leaf.kind != "Box":
            return leaf.spec
        bound = np.where(np.isfinite(leaf.low) & np.isfinite(leaf.high), 1.0, np.inf)
        return TensorSpec(leaf.low.shape, "float32", -bound, bound)

    @property
    def reward_spec(self) -> TensorSpec:
        return TensorSpec(self.reward_shape)

    @property
    def time_step_spec(self) -> TimeStep:
        specs: Any = (
            TensorSpec((), "int32"),
            self.reward_spec,
            TensorSpec(),
            self.observation_spec,
            self.action_spec,
            TensorSpec((), "int32"),
            {key: TensorSpec() for key in self.info_keys},
        )
        return TimeStep(*specs)

    def action_converter(self) -> Callable[[np.ndarray], Any]:
        """A function from a batch of an algorithm's actions to a sequence of the environment's."""
        leaf, convert = self.action_space, self.batch_action_converter()
        if leaf.kind == "Discrete":
            start = int(leaf.low)
            return lambda actions: (actions + start).tolist() if start else actions.tolist()
        if leaf.kind != "Box" or leaf.low.ndim != 1 or leaf.dtype not in ("float32", "float64"):
            return convert
        dtype = np.dtype(leaf.dtype)
        axes = np.stack([*leaf.centre_and_radius, leaf.low, leaf.high], 1).tolist()

        def convert_few(actions: np.ndarray) -> Any:
            if actions.size > _FEW_NUMBERS:
                return convert(actions)
            converted = []
            for action in actions.tolist():
                for axis, (centre, radius, low, high) in enumerate(axes):
                    value = action[axis] * radius + centre
                    action[axis] = low if value < low else high if value > high else value
                converted.append(np.array(action, dtype))
            return converted

        return convert_few

    def batch_action_converter(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from a batch of an algorithm's actions to a new array of the environment's."""
        leaf = self.action_space
        low, high, dtype = leaf.low, leaf.high, np.dtype(leaf.dtype)
        if leaf.kind != "Box":
            if low.any():
                return lambda actions: (actions + low).astype(dtype)
            return lambda actions: actions.astype(dtype)
        centre, radius = leaf.centre_and_radius
        low, high, is_whole = low.astype(float), high.astype(float), dtype.kind != "f"

        def convert(actions: np.ndarray) -> np.ndarray:
            scaled = np.minimum(np.maximum(actions * radius + centre, low), high)
            return (np.rint(scaled) if is_whole else scaled).astype(dtype)

        return convert
