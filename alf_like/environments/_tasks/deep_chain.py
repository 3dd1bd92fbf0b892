"""A task that random actions do not solve."""

import numbers
from typing import Any

import gymnasium
import numpy as np

from alf_like.core.errors import ConfigError

# The first binary digits of pi's fraction. A shorter chain's solution starts a longer one's.
_PATTERN = tuple(map(int, f"{0x243F6A8885A308D313198A2E03707344:0128b}"))


class DeepChain(gymnasium.Env[Any, Any]):
    """A combination lock: the right action moves one position on, and the other back to 0.

    The last position pays 1. An episode has `length` steps, so one mistake loses it.

    Attributes:
        solution: The right action at each position.
    """

    def __init__(self, length: int = 24) -> None:
        is_whole = isinstance(length, numbers.Integral) and not isinstance(length, bool)
        if not (is_whole and 1 <= length <= len(_PATTERN)):
            raise ConfigError(
                f"DeepChain's 'length' must be a whole number from 1 to {len(_PATTERN)}, not "
                f"{length!r}.",
                "create_environment.env_kwargs",
            )
        self.solution = _PATTERN[:length]
        self.observation_space = gymnasium.spaces.Box(0, 1, (length + 1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._position = self._num_steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self._num_steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._position = self._position + 1 if action == self.solution[self._position] else 0
        self._num_steps += 1
        is_open = self._position == len(self.solution)
        is_over = self._num_steps >= len(self.solution)
        info = {"is_success": is_open} if is_over else {}
        return self._observation(), float(is_open), is_open, is_over and not is_open, info

    def _observation(self) -> np.ndarray:
        one_hot = np.zeros(len(self.solution) + 1, np.float32)
        one_hot[self._position] = 1
        return one_hot
