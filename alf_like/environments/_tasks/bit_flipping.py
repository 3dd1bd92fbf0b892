"""A goal that chance never reaches (Andrychowicz et al., 2017)."""

import numbers
from typing import Any

import gymnasium
import numpy as np

from alf_like.core.errors import ConfigError

_MOST_BITS = 1000


class BitFlipping(gymnasium.Env[Any, Any]):
    """Each action flips one bit, and costs 1 unless the bits then equal the goal's.

    That ends the episode, which otherwise has `n_bits` steps. Both patterns start at random.
    """

    def __init__(self, n_bits: int = 25) -> None:
        is_whole = isinstance(n_bits, numbers.Integral) and not isinstance(n_bits, bool)
        if not (is_whole and 1 <= n_bits <= _MOST_BITS):
            raise ConfigError(
                f"BitFlipping's 'n_bits' must be a whole number from 1 to {_MOST_BITS}, not "
                f"{n_bits!r}.",
                "create_environment.env_kwargs",
            )
        self.n_bits, keys = int(n_bits), ("observation", "achieved_goal", "desired_goal")
        bits = {key: gymnasium.spaces.MultiBinary(self.n_bits) for key in keys}
        self.observation_space = gymnasium.spaces.Dict(dict[str, Any](bits))
        self.action_space = gymnasium.spaces.Discrete(self.n_bits)
        self._bits, self._goal = np.zeros((2, self.n_bits), np.int8)
        self._num_steps = 0

    @staticmethod
    def compute_terminated(achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    @staticmethod
    def compute_reward(achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1) * 1.0 - 1.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self.n_bits), dtype=np.int8)
        self._goal[0] ^= (self._bits == self._goal).all()  # No episode starts at its goal.
        self._num_steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._num_steps += 1
        is_reached = bool((self._bits == self._goal).all())
        is_late = self._num_steps >= self.n_bits and not is_reached
        info = {"is_success": is_reached} if is_reached or is_late else {}
        return self._observation(), is_reached - 1.0, is_reached, is_late, info

    def _observation(self) -> dict[str, np.ndarray]:
        parts = {"observation": self._bits, "achieved_goal": self._bits, "desired_goal": self._goal}
        return {key: bits.copy() for key, bits in parts.items()}
