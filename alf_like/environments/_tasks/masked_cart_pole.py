"""A task that needs memory."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box

_POSITIONS = slice(0, None, 2)  # Each is followed by its velocity.


class MaskedCartPole(CartPoleEnv):
    """CartPole that shows the cart's position and the pole's angle, but neither velocity."""

    def __init__(self, sutton_barto_reward: bool = False, render_mode: str | None = None) -> None:
        super().__init__(sutton_barto_reward, render_mode)
        assert isinstance(self.observation_space, Box)
        high = self.observation_space.high[_POSITIONS]
        self.observation_space = Box(-high, high, dtype=np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[_POSITIONS].copy(), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation[_POSITIONS].copy(), reward, terminated, truncated, info
