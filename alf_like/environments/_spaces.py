"""Between Gymnasium's spaces and values, and alf_like's specs and rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec, action_mask, is_game, masks_by_part, with_parts
from alf_like.core.time_step import TimeStep

_ENV_NAME = "create_environment.env_name"
_KEPT_TYPES = ("uint8", "int8", "int16", "int32", "int64", "bool")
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
    def action_spec(self) -> TensorSpec:
        if self.kind != "Box":
            return self.spec
        bound = np.where(np.isfinite(self.low) & np.isfinite(self.high), 1.0, np.inf)
        return TensorSpec(self.low.shape, "float32", -bound, bound)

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
    if isinstance(space, spaces.Dict) and space.spaces:
        return {key: _describe(inner, role) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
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
        raise ConfigError(
            f"the environment's {role} space has a {type(space).__name__}. An {role} can be Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them. Convert it in a "
            "wrapper (create_environment.gym_env_wrappers).",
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


def blank(space: Nest) -> Nest:
    """What stands in for an observation that there is not: zeros, or the nearest that fit."""
    return map_structure(lambda x: np.asarray(np.clip(0, x.low, x.high), x.dtype), space)


def groups_of(env: Any) -> dict[str, list[str]]:
    return getattr(env, "_agent_groups", {})


def group_return(group: str) -> str:
    return f"AverageReturn_{group}"


def _check_masks_of_parts(action: Nest, mask: Nest) -> None:
    zeros = map_structure(lambda spec: np.zeros(spec.shape), mask)
    sizes = [(sum(spec.num_categories),) if spec.is_discrete else None for spec in flatten(action)]
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        given = [pair for pair in zip(masks_by_part(action, zeros), sizes) if pair[0] is not None]
        is_all_used = sum(part.size for part, _ in given) == sum(x.size for x in flatten(zeros))
        if is_all_used and all(part.shape == size for part, size in given):
            return
    raise ConfigError(
        "the observation's 'action_mask' does not fit the action. Make it one array with the "
        f"choices of all discrete parts end to end, {sum(sum(size or ()) for size in sizes)} in "
        "all, or a Dict with an array under the key of each part that has a mask. If it is "
        "something else, rename it.",
        _ENV_NAME,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Interface:
    """What an environment shows and takes. Its fields are plain data, saved with the policy.

    To an algorithm, discrete values start at 0, and a continuous action's bounds are -1 and 1.

    Attributes:
        groups: With several agents, those of each group. `_agents/roster.py` has the spaces.
    """

    observation: Nest
    action: Nest
    reward_shape: tuple[int, ...]
    info_keys: tuple[str, ...]
    max_episode_steps: int | None
    groups: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, env: Any, info_keys: tuple[str, ...]) -> Interface:
        has_vector_reward = env.has_wrapper_attr("reward_space")
        reward_shape = env.get_wrapper_attr("reward_space").shape if has_vector_reward else ()
        limit = env.spec and env.spec.max_episode_steps
        both = env.observation_space, env.action_space
        return cls.of_spaces(*both, reward_shape, info_keys, limit, groups_of(env.unwrapped))

    @classmethod
    def of_spaces(
        cls,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        reward_shape: tuple[int, ...],
        info_keys: tuple[str, ...],
        max_episode_steps: int | None,
        groups: dict[str, list[str]] | None = None,
    ) -> Interface:
        observation = _describe(observation_space, "observation")
        action = _describe(action_space, "action")
        interface = cls(
            observation, action, reward_shape, info_keys, max_episode_steps, groups or {}
        )
        for each in map(interface.of_group, groups) if groups else [interface]:
            each._check_action_mask()
            each._check_players()
        return interface

    def of_group(self, group: str, shows_state: bool = True) -> Interface:
        """That of one of its agents."""
        agent = self.groups[group][0]
        own = self.observation["agents"][agent]
        if shows_state and "global_state" in self.observation:
            own = with_parts(own, global_state=self.observation["global_state"])
        return Interface(own, self.action[agent], (), self.info_keys, self.max_episode_steps)

    @property
    def agents(self) -> list[str]:
        """In the order of the columns of a reward."""
        return [agent for names in self.groups.values() for agent in names]

    @property
    def group_returns(self) -> list[str]:
        """What a step's `info` has for each group, and an episode's metrics."""
        return list(map(group_return, self.groups))

    def _check_action_mask(self) -> None:
        mask, action = action_mask(self.observation_spec), self.action_spec
        if mask is None:
            return
        if not isinstance(action, TensorSpec):
            return _check_masks_of_parts(action, mask)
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
    def action_space(self) -> Nest:
        return _leaves(self.action)

    @functools.cached_property
    def observation_spec(self) -> Nest:
        return map_structure(lambda leaf: leaf.spec, self.observation_space)

    @functools.cached_property
    def action_spec(self) -> Nest:
        return map_structure(lambda leaf: leaf.action_spec, self.action_space)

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

    def masks(self, observation: Nest) -> list[Any]:
        """The action mask of each leaf of the action, or None."""
        if not self.groups:
            return masks_by_part(self.action_spec, action_mask(observation))
        seen, specs = observation["agents"], self.action_spec
        return [m for a in sorted(specs) for m in masks_by_part(specs[a], action_mask(seen[a]))]
