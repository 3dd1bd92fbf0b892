"""Where an RL run collects: in the learner's process, in one of its own, or on Ray's actors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from alf_like._distributed.actors.player import Recipe
from alf_like._distributed.actors.rollouts import RemoteSettings
from alf_like._runtime.agent import Agent
from alf_like._runtime.rollout import RolloutSettings
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.environments import BatchedEnvironment

_STEPS_PER_PUBLICATION = 32  # Of each environment.


def is_remote(config: Any) -> bool:
    if config.ray_address is not None and not config.num_actors:
        raise ConfigError(
            "TrainerConfig.ray_address needs TrainerConfig.num_actors. Say how many.",
            "TrainerConfig.ray_address",
        )
    return config.async_unroll or config.num_actors > 0


def rollout_settings(config: Any) -> RolloutSettings:
    return RolloutSettings(config.unroll_length, config.use_rollout_state, config.unroll_with_grad)


def remote_settings(config: Any, agent: Agent) -> RemoteSettings:
    key = f"TrainerConfig.{'num_actors' if config.num_actors else 'async_unroll'}"
    if agent.algorithm.is_on_policy or not isinstance(agent.algorithm, OffPolicyAlgorithm):
        raise ConfigError(
            f"with {key}, steps are collected by older weights, and "
            f"{type(agent.algorithm).__name__} takes them for those of its present policy, so its "
            "gradients would be biased. Use `train --nproc` or create_environment.num_workers, or "
            "an off-policy algorithm.",
            key,
        )
    if config.unroll_with_grad:
        raise ConfigError(
            f"a gradient cannot come from another process. Unset {key} or unroll_with_grad.", key
        )
    interval = config.publish_interval or math.ceil(_STEPS_PER_PUBLICATION / config.unroll_length)
    return RemoteSettings(
        config.num_actors,
        config.ray_address,
        interval,
        config.unroll_queue_size,
        config.actor_timeout,
    )


def recipe(
    config: Any, agent: Agent, environment_ctor: Callable[..., BatchedEnvironment], compiles: bool
) -> Recipe:
    """Actors compute on the CPU."""
    agent_ctor = functools.partial(
        Agent,
        agent.interface,
        config.algorithm_ctor,
        config._transformer_ctors,
        torch.device("cpu"),
        env_attributes=config.env_attributes,
    )
    defaults = dict(config._algorithm_defaults)
    return Recipe(agent_ctor, environment_ctor, defaults, rollout_settings(config), compiles)
