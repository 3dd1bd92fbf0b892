"""The base class of environments that are written in torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gymnasium import Space

from alf_like.core.nest import Nest

if TYPE_CHECKING:
    from torch import Tensor


class TensorEnvironment:
    """A batch of episodes as functions of a state, which compile together with the policy.

    The platform does the resets, the time limit, the episode statistics and the saving. Draw random
    numbers with torch. docs/extending/tensor_environment.md has examples.

    Attributes:
        max_episode_steps: The time limit, if there is one.
        reward_space: For a reward that is a vector.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    reward_space: Space[Any] | None = None

    def reset(self, batch_size: int) -> Nest:
        """The state at the start of `batch_size` episodes: a tensor or a nest of `[B, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define reset")

    def step(self, state: Nest, action: Tensor) -> tuple[Any, ...]:
        """The next state, the reward `[B]`, and `[B]` flags for the episodes that have terminated.

        The action is on the scale of `action_space`. A dictionary of `[B]` tensors may come fourth,
        as Gymnasium's `info` does.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def observe(self, state: Nest) -> Nest:
        """What the policy sees, as `observation_space` has it. By default that is the state."""
        return state
