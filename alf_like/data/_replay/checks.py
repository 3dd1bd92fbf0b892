"""Checks what a sampler gives, in eager code and in a graph alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from alf_like.core._tracing import is_traced
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import flatten_with_names
from alf_like.core.time_step import Experience
from alf_like.ops import _torch_private

if TYPE_CHECKING:
    from alf_like.data.replay_buffer import ReplayBuffer
    from alf_like.data.sampler import Sampler


def require(are_fine: Tensor, values: Tensor, problem: str) -> None:
    """`problem` has a `{}` for a value that is not fine, which a graph cannot name."""
    if is_traced():
        _torch_private.assert_async(are_fine.all(), problem.format("").removesuffix("."))
    elif not are_fine.all():
        raise TrainingError(problem.format(f" ({values[~are_fine][0].item()})"))


def _check_positions(buffer: ReplayBuffer, positions: Tensor, end: Tensor, problem: str) -> None:
    # While there is no window, demonstrations take the place of all that is read.
    is_empty = buffer.num_starts <= 0
    require((positions >= buffer.first) & (positions < end) | is_empty, positions, problem)


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"


def check_read(buffer: ReplayBuffer, positions: Tensor) -> None:
    if not isinstance(positions, Tensor) or positions.dtype != torch.int64:
        raise ConfigError(f"buffer.read takes a tensor of int64, not {describe(positions)}.")
    problem = (
        "buffer.read got a position{} outside the stored steps. They begin at buffer.first, and "
        "buffer.later(positions, steps) stops at the newest."
    )
    _check_positions(buffer, positions, buffer.end + buffer.num_environments, problem)


def check_starts(sampler: Sampler, buffer: ReplayBuffer, starts: Tensor, size: int) -> None:
    name = f"{type(sampler).__name__}.draw"
    advice = "buffer.starts_at(shares) gives them for shares from 0 to 1."
    if not isinstance(starts, Tensor) or (starts.shape, starts.dtype) != ((size,), torch.int64):
        raise ConfigError(
            f"{name} must return a position for each window, as a tensor: int64 of shape "
            f"({size},), not {describe(starts)}. {advice}"
        )
    problem = (
        f"{name} gave a position{{}} at which no stored window starts. Starts run from "
        f"buffer.first to buffer.first + buffer.num_starts - 1, and {advice}"
    )
    _check_positions(buffer, starts, buffer.first + buffer.num_starts, problem)


def weights(sampler: Sampler, buffer: ReplayBuffer, starts: Tensor) -> Tensor:
    found, name = sampler.weights(buffer, starts), f"{type(sampler).__name__}.weights"
    if not isinstance(found, Tensor) or found.shape != starts.shape:
        raise ConfigError(
            f"{name} must return a number for each window, as a tensor of shape "
            f"{tuple(starts.shape)}, not {describe(found)}."
        )
    problem = f"{name} gave a number{{}} that is negative or not finite."
    require((found >= 0) & (found < torch.inf), found, problem)
    return found


def relabelled(
    sampler: Sampler, buffer: ReplayBuffer, starts: Tensor, stored: Experience
) -> Experience:
    before = {path: describe(leaf) for path, leaf in flatten_with_names(stored)}
    batch, name = sampler.relabel(buffer, starts, stored), f"{type(sampler).__name__}.relabel"
    if not isinstance(batch, Experience):
        raise ConfigError(
            f"{name} must return an Experience, such as batch._replace(time_step=...), not "
            f"{describe(batch)}."
        )
    after = {path: describe(leaf) for path, leaf in flatten_with_names(batch)}
    for path in (path for path in before | after if before.get(path) != after.get(path)):
        raise ConfigError(
            f"{name} must keep the batch's shapes and types, but '{path}' was "
            f"{before.get(path, 'absent')} and is now {after.get(path, 'absent')}."
        )
    return batch._replace(valid=batch.valid & ~batch.time_step.is_last())
