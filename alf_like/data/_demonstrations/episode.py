"""One demonstrated episode, and the checks that need no environment."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import optree

from alf_like._process import memory
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest

Array = np.ndarray
FieldPath = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """T steps, with values as Gymnasium gives and takes them.

    Attributes:
        observations: `[T + 1, ...]`, from that of `reset` to the final one: an array, a dictionary
            or tuple of arrays, or the list of what the environment returned.
        actions: `[T, ...]`, on the environment's own scale and with its own numbering. For a
            Dict or Tuple space, the list of what `step` was given, or an array for each part.
        rewards: `[T]`, or `[T, ...]` where a reward is a vector.
        terminated: True for a true ending, False for a time limit.
    """

    observations: Nest
    actions: Any
    rewards: Any
    terminated: bool


def leaves_of(field: str, nest: Nest) -> dict[FieldPath, Any]:
    """The leaves by their paths, such as `('observations', 'goal')`."""
    paths, leaves, _ = optree.tree_flatten_with_path(nest)
    return {(field, *map(str, path)): leaf for path, leaf in zip(paths, leaves)}


def fields(episode: Episode) -> dict[FieldPath, Array]:
    """The arrays of a checked episode, by their paths."""
    others = leaves_of("actions", episode.actions) | {("rewards",): episode.rewards}
    return leaves_of("observations", episode.observations) | others


def field_name(path: FieldPath) -> str:
    return repr("/".join(path))


def check_fits_memory(size: int, what: str) -> None:
    if size > (free := memory.free_bytes()):
        raise ConfigError(
            f"{what} would take {size / 1e6:,.0f} MB of memory, and {free / 1e6:,.0f} MB are free. "
            "Use fewer episodes."
        )


def checked_episodes(episodes: Iterable[Episode], source: str) -> list[Episode]:
    """The episodes with NumPy arrays for their values, or a `ConfigError` that names `source`."""
    if not isinstance(episodes, Iterable):
        raise ConfigError(f"{source}: expected a list of Episodes, not {type(episodes).__name__}.")
    given = list(episodes)
    has_parts = all(map(_has_parts, given))
    checked = [_checked(each, f"{source}, episode {i}", has_parts) for i, each in enumerate(given)]
    if not checked:
        raise ConfigError(f"{source}: there are no episodes. At least one is needed.")
    first = step_shapes(checked[0])
    for index, episode in enumerate(checked):
        shapes = step_shapes(episode)
        for path in sorted(first | shapes):
            if shapes.get(path) != first.get(path):
                raise ConfigError(
                    f"{source}, episode {index}: {field_name(path)} {shapes.get(path, 'is absent')}"
                    f", but in episode 0 it {first.get(path, 'is absent')}. All episodes must come "
                    "from one environment."
                )
    return checked


def step_shapes(episode: Episode) -> dict[FieldPath, str]:
    return {path: f"has steps of shape {a.shape[1:]}" for path, a in fields(episode).items()}


def _checked(episode: Episode, place: str, has_parts: bool) -> Episode:
    if not isinstance(episode, Episode):
        raise ConfigError(
            f"{place}: expected an alf_like.data.Episode, not {type(episode).__name__}."
        )
    actions = episode.actions if has_parts else _as_one_array(episode.actions)
    actions = _arrays(actions, place, "actions")
    rewards = _numbers(episode.rewards, place, ("rewards",))
    for path, leaf in leaves_of("actions", actions).items():
        if not len(leaf):
            raise ConfigError(f"{place}: 'actions' is empty. An episode has at least one step.")
        if len(rewards) != len(leaf):
            raise ConfigError(
                f"{place}: 'rewards' has {len(rewards)} entries and {field_name(path)} has "
                f"{len(leaf)}. Give one reward for each action."
            )
    observations = _arrays(episode.observations, place, "observations")
    for path, leaf in leaves_of("observations", observations).items():
        if len(leaf) != len(rewards) + 1:
            raise ConfigError(
                f"{place}: {field_name(path)} has {len(leaf)} entries, and {len(rewards)} actions "
                f"need {len(rewards) + 1}: the observation of reset, then one after each action."
            )
    terminated = np.asarray(episode.terminated)
    if terminated.shape or terminated.item() not in (0, 1):
        found = f"of shape {terminated.shape}" if terminated.shape else repr(terminated.item())
        raise ConfigError(
            f"{place}: 'terminated' is {found}. Give one value for the episode: True for a true "
            "ending, False for a time limit."
        )
    return Episode(observations, actions, rewards, bool(terminated))


def _has_parts(episode: Any) -> bool:
    """Whether its actions are a tuple of arrays that each have a row for each step."""
    with contextlib.suppress(AttributeError, TypeError):
        parts: list[Any] = optree.tree_leaves(episode.actions, lambda node: isinstance(node, list))
        return isinstance(episode.actions, tuple) and set(map(len, parts)) == {len(episode.rewards)}
    return False


def _as_one_array(actions: Any) -> Any:
    """A sequence of steps that are tuples of numbers is one, like any other sequence of numbers."""
    if isinstance(actions, list | tuple):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            if (array := np.asarray(actions)).dtype != object:
                return array
    return actions


def _arrays(given: Nest, place: str, field: str) -> Nest:
    return optree.tree_map_with_path(
        lambda path, leaf: _numbers(leaf, place, (field, *map(str, path))),
        _steps_innermost(given, place, field),
        is_leaf=lambda node: not (isinstance(node, dict | tuple) and node),
    )


def _steps_innermost(given: Nest, place: str, field: str) -> Nest:
    """Turns a list of dictionaries or tuples into a dictionary or tuple of lists."""
    first = given[0] if isinstance(given, list) and given else None
    if not isinstance(first, dict | tuple):
        return given
    try:
        return optree.tree_map(
            lambda *steps: list(steps), *given, is_leaf=lambda node: isinstance(node, list)
        )
    except ValueError:
        raise ConfigError(
            f"{place}: the steps of '{field}' differ in their keys. Give the same in each."
        ) from None


def _numbers(value: Any, place: str, path: FieldPath) -> Array:
    field = f"{place}: {field_name(path)}"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"{field} is no array ({str(error).rstrip('.')}). Give numbers of one shape for every "
            "step."
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        found = f"an array of {array.dtype}" if array.ndim else f"a {type(value).__name__}"
        raise ConfigError(
            f"{field} is {found}. Give an array of numbers, with a row for each step."
        )
    if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
        where = np.unravel_index(is_finite.argmin(), array.shape)
        raise ConfigError(
            f"{field} is {array[where]} at step {where[0]}. Numbers must be finite: mend the "
            "episode or leave it out."
        )
    return array
