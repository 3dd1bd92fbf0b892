"""The spaces that a recording implies, for a run that has no environment to ask."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_like._runtime.recorded.sources import Recording
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten
from alf_like.core.specs import action_mask
from alf_like.data._demonstrations.episode import Array, Episode, step_shapes
from alf_like.data._demonstrations.minari_dataset import MINARI_PREFIX, minari_spaces
from alf_like.environments._spaces import Interface

_log = logging.getLogger(__name__)

_MOST_CHOICES = 100_000


def implied_interface(recording: Recording) -> Interface:
    """A Minari dataset knows its spaces. Any other source gets the smallest that hold it."""
    name, (first, *_) = recording.sources[0]
    with recording.blamed():
        if isinstance(first.observations, dict) and {"agents", "step_types"} <= {
            *first.observations
        }:
            raise ConfigError(
                f"{name} is of several agents, and does not say how they are grouped. Set "
                "create_environment.env_name."
            )
        if name.startswith(MINARI_PREFIX):
            both = minari_spaces(name)
        else:
            episodes = [each for each in recording.episodes() if _is_like(each, first)]
            seen = _space([each.observations for each in episodes], _observation_space)
            actions = _space([each.actions for each in episodes], _action_space)
            both = seen, _as_masked(actions, action_mask(first.observations))
        interface = Interface.of_spaces(*both, first.rewards.shape[1:], (), None)
    _log.info(
        "There is no environment, so nothing is evaluated. Going by the data, the action space "
        "is %s. create_environment.env_name would give the true one.",
        ", ".join(map(str, flatten(interface.action_space))),
    )
    return interface


def _is_like(episode: Episode, first: Episode) -> bool:
    """Those of another source may not be, and are refused by their field later."""
    return step_shapes(episode) == step_shapes(first)


def _space(values: list[Any], of_leaf: Callable[[list[Array]], Any]) -> spaces.Space[Any]:
    first = values[0]
    if isinstance(first, dict):
        return spaces.Dict({k: _space([each[k] for each in values], of_leaf) for k in first})
    if isinstance(first, tuple):
        return spaces.Tuple(_space(list(parts), of_leaf) for parts in zip(*values))
    return of_leaf(values)


def _observation_space(values: list[Array]) -> spaces.Space[Any]:
    dtype, shape = np.result_type(*{each.dtype for each in values}), values[0].shape[1:]
    if dtype.kind in "iu" and not shape:
        return _choices(values, "observations")
    if dtype in (np.uint8, np.bool_):
        return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _action_space(actions: list[Array]) -> spaces.Space[Any]:
    if any(each.dtype.kind == "f" for each in actions):
        low, high = (bound.astype(np.float32) for bound in _bounds(actions))
        return spaces.Box(low, high, low.shape)
    return _choices(actions, "actions")


def _as_masked(space: spaces.Space[Any], mask: Any) -> spaces.Space[Any]:
    """A mask knows of choices that the data never takes."""
    if isinstance(space, spaces.Dict) and isinstance(mask, dict):
        return spaces.Dict({key: _as_masked(space[key], mask.get(key)) for key in space})
    is_masked = isinstance(space, spaces.Discrete) and isinstance(mask, Array)
    return spaces.Discrete(mask.shape[-1]) if is_masked else space


def _bounds(values: list[Array]) -> tuple[Array, Array]:
    lows, highs = zip(*((each.min(0), each.max(0)) for each in values))
    return np.asarray(np.min(lows, 0)), np.asarray(np.max(highs, 0))


def _choices(values: list[Array], field: str) -> spaces.Space[Any]:
    low, high = (bound.astype(np.int64) for bound in _bounds(values))
    start = np.minimum(low, 0)
    if (count := high - start + 1).max() > _MOST_CHOICES:
        raise ConfigError(
            f"the data's '{field}' has whole numbers up to {high.max():,}, too many to be choices. "
            "Give quantities as floats, or set create_environment.env_name."
        )
    if count.shape:
        return spaces.MultiDiscrete(count, start=start)
    return spaces.Discrete(int(count), start=int(start))
