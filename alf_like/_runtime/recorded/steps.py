"""From recorded episodes to the time steps that collection would have stored for them."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from alf_like._runtime.recorded.sources import Recording
from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import StepType, TimeStep
from alf_like.data._demonstrations.episode import (
    Array,
    Episode,
    FieldPath,
    field_name,
    fields,
    leaves_of,
)
from alf_like.environments._spaces import Interface, Leaf

# A bound of 0.7 is 0.69999999 in float32, and an expert that computes in float64 oversteps it.
_BOUND_TOLERANCE = 1e-6
_ROWS_AT_A_TIME = 1024  # Short episodes are joined, or Python would take most of the time.


def check_shapes(recording: Recording, interface: Interface) -> None:
    with recording.blamed():
        for name, episodes in recording.sources:
            _check_shapes(episodes[0], interface, name)


def lay_out(recording: Recording, interface: Interface, steps: TimeStep, actions: Nest) -> None:
    """Write all episodes end to end into zeroed arrays `[N, ...]`. A LAST step has no action."""
    arrays: Nest = steps
    arrays.step_type[:], arrays.discount[:], row = StepType.MID, 1, 0
    for name, episodes in recording.sources:
        firsts = row + np.cumsum([0, *(len(episode.rewards) + 1 for episode in episodes)])
        for _, group in itertools.groupby(
            range(len(episodes)), (firsts // _ROWS_AT_A_TIME).__getitem__
        ):
            numbers = list(group)
            try:
                joined = [episodes[number] for number in numbers]
                _write(joined, firsts[numbers[0]], name, interface, steps, actions)
            except ConfigError:
                with recording.blamed():
                    for n in numbers:  # One of them fails again, and is named.
                        place = f"{name}, episode {n}"
                        _write([episodes[n]], firsts[n], place, interface, steps, actions)
        row = firsts[-1]
    for later, taken in zip(flatten(arrays.prev_action), flatten(actions)):
        later[1:] = taken[:-1]


def _write(
    episodes: Sequence[Episode],
    first: int,
    place: str,
    interface: Interface,
    steps: Nest,
    actions: Nest,
) -> None:
    each = [_fields(episode, interface) for episode in episodes]
    joined = {path: np.concatenate([one[path] for one in each]) for path in each[0]}
    rewards = joined["rewards",]
    lengths = np.array([len(episode.rewards) for episode in episodes])
    lasts = first + np.cumsum(lengths + 1) - 1
    acting = np.delete(np.arange(first, lasts[-1] + 1), lasts - first)
    spaces = leaves_of("observations", interface.observation_space)
    for path, leaf in leaves_of("observations", steps.observation).items():
        field = f"{place}: {field_name(path)}"
        leaf[first : lasts[-1] + 1] = _observations(joined[path], spaces[path], field)
    _check_fits(rewards, "float32", f"{place}: 'rewards'")
    steps.reward[acting + 1] = rewards
    parts = leaves_of("actions", interface.action_space).items()
    for (path, space), leaf, mask in zip(
        parts, flatten(actions), interface.masks(steps.observation)
    ):
        field = f"{place}: {field_name(path)}"
        leaf[acting] = _actions(joined[path], space, field)
        if mask is not None:
            rule = "The 'action_mask' of that step's observation forbids it."
            _require(_is_legal(leaf[acting], mask[acting], space.spec), joined[path], field, rule)
    steps.step_type[lasts - lengths], steps.step_type[lasts] = StepType.FIRST, StepType.LAST
    steps.discount[lasts] = [not episode.terminated for episode in episodes]


def _fields(episode: Episode, interface: Interface) -> dict[FieldPath, Array]:
    """Only the action space tells a tuple of steps from a tuple of parts, if all are alike."""
    actions, spec = episode.actions, interface.action_spec
    if isinstance(spec, tuple) and getattr(actions, "shape", ())[1:2] == (len(spec),):
        actions = tuple(actions.swapaxes(0, 1))
    elif isinstance(spec, TensorSpec) and isinstance(actions, tuple):
        shapes = [getattr(part, "shape", None) for part in actions]
        actions = np.stack(actions) if shapes == [spec.shape] * len(episode.rewards) else actions
    found = fields(dataclasses.replace(episode, actions=actions))
    if interface.groups and "global_state" not in interface.observation:  # A critic's, if recorded.
        return {path: array for path, array in found.items() if path[1:2] != ("global_state",)}
    return found


def _check_shapes(episode: Episode, interface: Interface, name: str) -> None:
    found = _fields(episode, interface)
    specs: Nest = (interface.observation_spec, interface.action_spec, interface.reward_spec)
    wanted = fields(Episode(specs[0], specs[1], specs[2], terminated=False))
    advice = "Record with the environment and the wrappers of this run."
    if found.keys() != wanted.keys():
        field = max(found.keys() ^ wanted.keys())[0]
        theirs, ours = (
            ", ".join(field_name(path) for path in paths if path[0] == field)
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
