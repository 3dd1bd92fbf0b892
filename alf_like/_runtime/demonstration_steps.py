"""From demonstrations to the time steps that collection would have stored for them."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from alf_like.core import _rules
from alf_like.core._table import row_bytes
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec, action_mask
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data._demonstrations.episode import (
    Array,
    Episode,
    check_fits_memory,
    checked_episodes,
    field_name,
    fields,
    observation_leaves,
)
from alf_like.data._demonstrations.minari_dataset import MINARI_PREFIX
from alf_like.data.demonstrations import load_demonstrations
from alf_like.environments._spaces import Interface, Leaf

Source = str | os.PathLike[str] | Callable[[], Iterable[Episode]]
Folders = Iterable[str | os.PathLike[str]]

# A bound of 0.7 is 0.69999999 in float32, and an expert that computes in float64 oversteps it.
_BOUND_TOLERANCE = 1e-6


def demonstration_steps(
    sources: Sequence[Source], interface: Interface, folders: Folders
) -> tuple[TimeStep, Array]:
    """All episodes end to end as NumPy arrays `[N, ...]`, and the action taken at each step.

    An episode of T actions takes T + 1 rows, and the action at its LAST step is zero. A relative
    path is looked for in the working folder, then in `folders`.
    """
    folders = list(folders)
    try:
        return _laid_out([_read(source, folders) for source in sources], interface)
    except ConfigError as error:
        error.parameter = error.parameter or "TrainerConfig.demonstrations"
        raise


def _read(source: Source, folders: Folders) -> tuple[str, list[Episode]]:
    """What to call the source, and its episodes."""
    if callable(source):
        name = f"{getattr(source, '__name__', type(source).__name__)}()"
        return name, checked_episodes(source(), name)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            "a source of demonstrations is a path, 'minari:<dataset id>' or a function that "
            "returns Episodes (in gin, @my_expert without parentheses), not "
            f"{type(source).__name__}."
        )
    if not (isinstance(source, str) and source.startswith(MINARI_PREFIX)):
        source = _located(Path(os.path.expanduser(source)), folders)
    return os.fspath(source), load_demonstrations(source)


def _located(path: Path, folders: Folders) -> Path:
    if path.is_absolute() or os.path.exists(path):
        return path
    for folder in folders:
        if os.path.exists(folder / path):
            return folder / path
    searched = " or ".join(dict.fromkeys(map(os.path.abspath, [".", *folders])))
    raise ConfigError(
        f"there is no file {path} in {searched}. Record one with `play --save_demonstrations`, or "
        "write 'minari:<dataset id>' for a Minari dataset."
    )


def _laid_out(
    sources: list[tuple[str, list[Episode]]], interface: Interface
) -> tuple[TimeStep, Array]:
    for name, episodes in sources:
        _check_shapes(episodes[0], interface, name)
    num_rows = sum(len(episode.actions) + 1 for _, episodes in sources for episode in episodes)
    specs = (interface.time_step_spec, interface.action_spec)
    what = f"the {num_rows:,} time steps of {', '.join(name for name, _ in sources)}"
    check_fits_memory(num_rows * row_bytes(specs), what)
    steps, actions = map_structure(lambda s: np.zeros((num_rows, *s.shape), s.dtype), specs)
    steps.step_type[:], steps.discount[:] = StepType.MID, 1
    spaces = observation_leaves(interface.observation_space)
    observations = observation_leaves(steps.observation)
    action_space, mask = interface.action_space, action_mask(steps.observation)
    first = 0
    for name, episodes in sources:
        for index, episode in enumerate(episodes):
            place, last = f"{name}, episode {index}", first + len(episode.actions)
            for path, values in observation_leaves(episode.observations).items():
                field = f"{place}: {field_name(path)}"
                observations[path][first : last + 1] = _observations(values, spaces[path], field)
            _check_fits(episode.rewards, "float32", f"{place}: 'rewards'")
            steps.reward[first + 1 : last + 1] = episode.rewards
            actions[first:last] = _actions(episode.actions, action_space, f"{place}: 'actions'")
            if mask is not None:
                is_legal = _is_legal(actions[first:last], mask[first:last], interface.action_spec)
                rule = "The 'action_mask' of that step's observation forbids it."
                _require(is_legal, episode.actions, f"{place}: 'actions'", rule)
            steps.step_type[first], steps.step_type[last] = StepType.FIRST, StepType.LAST
            steps.discount[last] = not episode.terminated
            first = last + 1
    steps.prev_action[1:] = actions[:-1]
    return steps, actions


def _check_shapes(episode: Episode, interface: Interface, name: str) -> None:
    found = fields(episode)
    specs: Nest = (interface.observation_spec, interface.action_spec, interface.reward_spec)
    wanted = fields(Episode(specs[0], specs[1], specs[2], terminated=False))
    advice = "Record with the environment and the wrappers of this run."
    if found.keys() != wanted.keys():
        theirs, ours = (
            ", ".join(field_name(path) for path in paths if path[0] == "observations")
            for paths in (found, wanted)
        )
        raise ConfigError(f"{name} has {theirs}, but the environment has {ours}. {advice}")
    for path, spec in wanted.items():
        if found[path].shape[1:] != spec.shape:
            raise ConfigError(
                f"{name}: {field_name(path)} has steps of shape {found[path].shape[1:]}, but the "
                f"environment's have the shape {spec.shape}. {advice}"
            )


def _observations(values: Array, space: Leaf, field: str) -> Array:
    if space.kind != "Box":
        return _from_zero(values, space, field)
    _check_fits(values, space.spec.dtype, field)
    # As in collection, the bounds of floats go unchecked: many environments overstep their own.
    if space.spec.dtype != "float32" and _rules.version() >= 2:
        rule = f"The environment's space is {space}."
        _require(_is_whole(values, space.low, space.high), values, field, rule)
    return values


def _actions(values: Array, space: Leaf, field: str) -> Array:
    if space.kind != "Box":
        return _from_zero(values, space, field)
    _check_fits(values, space.spec.dtype, field)
    centre, radius = space.centre_and_radius
    clipped = np.clip(values.astype(float), space.low, space.high)
    is_near = np.abs(values - clipped) <= _BOUND_TOLERANCE * (np.abs(centre) + radius)
    rule = (
        f"The environment's actions lie between {_brief(space.low)} and {_brief(space.high)}. Give "
        "them on that scale, clipped to it."
    )
    _require(is_near, values, field, rule)
    return (clipped - centre) / np.where(radius, radius, 1)


def _from_zero(values: Array, space: Leaf, field: str) -> Array:
    rule = (
        f"The environment's {space.kind} space has the whole numbers from {_brief(space.low)} to "
        f"{_brief(space.high)}."
    )
    _require(_is_whole(values, space.low, space.high), values, field, rule)
    return values.astype(np.int64) - space.low


def _check_fits(values: Array, dtype: str, field: str) -> None:
    if np.can_cast(values.dtype, dtype):
        return
    if dtype == "float32":
        rule = "That is too large for float32."
        _require(np.abs(values) <= np.finfo(dtype).max, values, field, rule)
        return
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rule = f"The environment's are {dtype}: whole numbers from {low} to {high}. Give them unscaled."
    _require(_is_whole(values, np.int64(low), np.int64(high)), values, field, rule)


def _is_whole(values: Array, low: Array | np.int64, high: Array | np.int64) -> Array:
    is_inside = (values >= low) & (values <= high)
    return is_inside & (values == np.rint(values)) if values.dtype.kind == "f" else is_inside


def _is_legal(actions: Array, mask: Array, spec: TensorSpec) -> Array:
    """Of each element of the actions. A mask lays the choices of the elements end to end."""
    starts = np.cumsum([0, *spec.num_categories[:-1]])
    is_allowed = np.take_along_axis(mask != 0, actions.reshape(len(actions), -1) + starts, axis=1)
    has_choice = np.logical_or.reduceat(mask != 0, starts, axis=1)
    return (is_allowed | ~has_choice).reshape(actions.shape)


def _require(holds: Array, values: Array, field: str, rule: str) -> None:
    if not holds.all():
        where = np.unravel_index(holds.argmin(), holds.shape)
        raise ConfigError(f"{field} has {values[where]!s} at step {where[0]}. {rule}")


def _brief(bound: Array) -> str:
    is_uniform = (bound == bound.flat[0]).all()
    return str(bound.flat[0] if is_uniform else bound.tolist())
