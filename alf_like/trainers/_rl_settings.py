"""What an RL run's `TrainerConfig` comes to, once its algorithm and environments are known."""

import dataclasses
from typing import Any

from alf_like._runtime.agent import Agent
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay import ReplaySettings
from alf_like.core import _ranks
from alf_like.core.errors import ConfigError
from alf_like.core.time_step import Window
from alf_like.environments import BatchedEnvironment

_STEPS_PER_EPISODE = 100  # What `planned_work` assumes where there is no time limit.
_DEFAULT_REPLAY_STEPS = 100_000


def replay_settings(config: Any, agent: Agent, num_environments: int) -> ReplaySettings:
    window = agent.algorithm.window
    window = dataclasses.replace(window, length=config.mini_batch_length or window.length)
    if window.num_trained < 1:
        raise ConfigError(
            f"TrainerConfig.mini_batch_length must be at least 2 for "
            f"{type(agent.algorithm).__name__}: a transition takes two time steps.",
            "TrainerConfig.mini_batch_length",
        )
    is_whole, clears = config.whole_replay_buffer_training, config.clear_replay_buffer
    for name in ("priority_replay", "demonstrations") if is_whole else ():
        if getattr(config, name):
            raise ConfigError(
                f"TrainerConfig.{name} changes which windows are drawn, but "
                "whole_replay_buffer_training takes each once. Unset one of them.",
                f"TrainerConfig.{name}",
            )
    layout = agent.algorithm.episode_layout
    ways_to_draw = ("priority_replay", "demonstrations", "whole_replay_buffer_training")
    for name in (*ways_to_draw, "mini_batch_length") if layout and layout.whole else ():
        if getattr(config, name):
            raise ConfigError(
                f"{type(agent.algorithm).__name__} is set to draw whole episodes, each with the "
                f"same chance. Unset TrainerConfig.{name}, or have it draw transitions.",
                f"TrainerConfig.{name}",
            )
    if is_whole and clears and window.look_ahead:
        raise ConfigError(
            f"each step needs the {window.look_ahead + 1} after it, so clearing the replay buffer "
            "would drop the last ones untrained. Set TrainerConfig.clear_replay_buffer = False, or "
            "use one-step returns.",
            "TrainerConfig.clear_replay_buffer",
        )
    # Any stretch of this many more rows has the start of an episode in it.
    extra = layout.max_length if layout and layout.whole else 0
    length = _replay_length(config, window, num_environments, extra)
    priority = PrioritySettings(
        config.priority_replay, config.priority_replay_eta, config.priority_replay_eps
    )
    updates = config.num_updates_per_train_iter
    return ReplaySettings(
        length, window, config.mini_batch_size, updates, is_whole, clears, priority
    )


def _replay_length(config: Any, window: Window, num_environments: int, extra: int) -> int:
    if config.replay_buffer_length == 0:
        if config.demonstrations:
            return 0
        raise ConfigError(
            "TrainerConfig.replay_buffer_length is 0, which leaves nothing to train on. Raise it, "
            "or set TrainerConfig.demonstrations.",
            "TrainerConfig.replay_buffer_length",
        )
    is_whole, clears = config.whole_replay_buffer_training, config.clear_replay_buffer
    rows = 0 if is_whole else window.length + window.look_ahead + extra
    needed = max(config.unroll_length, rows)
    length = config.replay_buffer_length
    if is_whole and clears:  # It never holds more than the initial collection and one unroll.
        initial = -(-config.initial_collect_steps // num_environments)
        length = min(length or needed + initial, needed + initial)
    length = length or max(needed, _DEFAULT_REPLAY_STEPS // num_environments)
    if length < needed:
        raise ConfigError(
            f"TrainerConfig.replay_buffer_length is {length}, too short for one unroll or one "
            f"window. Make it at least {needed}.",
            "TrainerConfig.replay_buffer_length",
        )
    return length


def planned_work(
    config: Any, environment: BatchedEnvironment, replay: ReplaySettings | None
) -> float:
    """The number of updates, an acting step counting as a tenth of one."""
    num_environments = environment._whole_size
    steps = config.unroll_length * num_environments * _ranks.current().size
    episode_length = environment._interface.max_episode_steps or _STEPS_PER_EPISODE
    limits = [
        config.num_iterations,
        config.num_env_steps and config.num_env_steps / steps,
        config.num_episodes and config.num_episodes * episode_length / steps,
    ]
    iterations = min(filter(None, limits), default=float("inf"))
    updates = 1 if replay is None else replay.num_updates_per_train_iter
    if replay is not None and replay.whole_buffer:
        windows = replay.length * num_environments / replay.window.num_trained
        updates *= max(1, round(windows / replay.mini_batch_size))
    return iterations * (updates + config.unroll_length / 10)
