"""The settings of replay, and the window and the length that they come to."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from alf_like._config.settings import by_algorithm
from alf_like.algorithms.base import Algorithm
from alf_like.core.checks import Count, PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.core.time_step import Window
from alf_like.data.sampler import Sampler

_DEFAULT_STEPS = 100_000

_Demonstrations = str | Callable[[], Any]


@dataclasses.dataclass(kw_only=True)
class ReplaySettings:
    initial_collect_steps: Count = by_algorithm(0)
    num_updates_per_train_iter: PositiveCount = by_algorithm(1)
    mini_batch_length: Annotated[int, Range(1, 100_000)] | None = by_algorithm(None)
    whole_replay_buffer_training: bool = by_algorithm(False)
    clear_replay_buffer: bool | None = by_algorithm(None)
    replay_buffer_length: Count | None = by_algorithm(None)
    priority_replay: bool = False
    sampler_ctor: Callable[..., Sampler] | None = by_algorithm(None)
    demonstrations: _Demonstrations | Sequence[_Demonstrations] = ()
    offline_data: _Demonstrations | Sequence[_Demonstrations] = ()


def replay_window(settings: ReplaySettings, algorithm: Algorithm) -> Window:
    """Also refuses the ways of drawing that do not go together."""
    window, kind, layout = algorithm.window, type(algorithm).__name__, algorithm.episode_layout
    window = dataclasses.replace(window, length=settings.mini_batch_length or window.length)
    if window.num_trained < 1:
        raise ConfigError(
            f"TrainerConfig.mini_batch_length must be at least 2 for {kind}: a transition takes "
            "two time steps.",
            "TrainerConfig.mini_batch_length",
        )
    is_whole = settings.whole_replay_buffer_training
    ways = (
        "priority_replay",
        "demonstrations",
        "whole_replay_buffer_training",
        "mini_batch_length",
    )
    chosen = next((f"TrainerConfig.{name}" for name in ways if getattr(settings, name)), None)
    if is_whole and settings.sampler_ctor:
        raise ConfigError(
            f"a sampler draws windows, but {kind} is set to take each once. Unset "
            "TrainerConfig.sampler_ctor, or set whole_replay_buffer_training = False.",
            "TrainerConfig.sampler_ctor",
        )
    if is_whole and (settings.priority_replay or settings.demonstrations):
        raise ConfigError(
            f"{chosen} changes which windows are drawn, but whole_replay_buffer_training takes "
            "each once. Unset one of them.",
            chosen,
        )
    if layout and layout.whole and chosen:
        raise ConfigError(
            f"{kind} is set to draw whole episodes, each with the same chance. Unset {chosen}, or "
            "have it draw transitions.",
            chosen,
        )
    ahead = window.bootstraps + window.look_ahead  # An unroll has one step after its last action.
    if is_whole and settings.clear_replay_buffer and ahead > 1:
        raise ConfigError(
            f"each step needs the {ahead} after it, so clearing the replay buffer "
            "would drop the last ones untrained. Set TrainerConfig.clear_replay_buffer = False, or "
            "use one-step returns.",
            "TrainerConfig.clear_replay_buffer",
        )
    return window


def replay_length(
    settings: ReplaySettings, algorithm: Algorithm, window: Window, unroll_length: int
) -> int:
    """Steps for each environment. With 0, every batch is of demonstrations."""
    length, layout = settings.replay_buffer_length, algorithm.episode_layout
    if length == 0:
        if settings.demonstrations:
            return 0
        raise ConfigError(
            "TrainerConfig.replay_buffer_length is 0, which leaves nothing to train on. Raise it, "
            "or set TrainerConfig.demonstrations.",
            "TrainerConfig.replay_buffer_length",
        )
    # Any stretch of this many more rows has the start of an episode in it.
    extra = layout.max_length if layout and layout.whole else 0
    needed = unroll_length
    if not settings.whole_replay_buffer_training:
        needed = max(needed, window.length + window.look_ahead + extra)
    elif settings.clear_replay_buffer:  # It never holds more than the first steps and one unroll.
        most = needed - (-settings.initial_collect_steps // algorithm.num_environments)
        length = min(length or most, most)
    length = length or max(needed, _DEFAULT_STEPS // algorithm.num_environments)
    if length < needed:
        raise ConfigError(
            f"TrainerConfig.replay_buffer_length is {length}, too short for one unroll or one "
            f"window. Make it at least {needed}.",
            "TrainerConfig.replay_buffer_length",
        )
    return length
