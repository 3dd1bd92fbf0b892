"""The base class of environments that are written in torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymnasium import Space

from alf_like.core.nest import Nest


class TensorEnvironment:
    """A batch of episodes as functions of a state, which compile together with the policy.

    The platform does the resets, the time limit, the episode statistics and the saving. Draw random
    numbers with torch. docs/extending/tensor_environment.md has examples.

    Attributes:
        max_episode_steps: The time limit, if there is one.
        reward_space: For a reward that is a vector.
        possible_agents: With several agents, their names. Both spaces are then a `Dict` by agent,
            and so are observations and actions. The reward is one too, or one tensor for all.
        state_space: That of `global_state`, if there is one.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    reward_space: Space[Any] | None = None
    possible_agents: Sequence[str] | None = None
    state_space: Space[Any] | None = None

    def reset(self, batch_size: int) -> Nest:
        """The state at the start of `batch_size` episodes: a tensor or a nest of `[B, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define reset")

    def step(self, state: Nest, action: Nest) -> tuple[Any, ...]:
        """The next state, the reward `[B]`, and `[B]` flags for the episodes that have terminated.

        The action is on the scale of `action_space`. A dictionary of `[B]` tensors may come fourth,
        as Gymnasium's `info` does.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def observe(self, state: Nest) -> Nest:
        """What the policy sees, as `observation_space` has it. By default that is the state."""
        return state

    def is_present(self, state: Nest) -> Nest:
        """With several agents, `[B]` flags by agent. One that is absent again has terminated."""
        return True

    def global_state(self, state: Nest) -> Nest:
        """What a central critic sees, as `state_space` has it. By default that is the state."""
        return state
