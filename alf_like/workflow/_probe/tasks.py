"""Tiny tasks with one interface, so that an algorithm compiles once for all of them.

An observation is a cue and the step of the episode, each one-hot.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

ENV_NAME = f"{__name__}:alf_like/Probe-v0"
NUM_CUES, NUM_STEPS, NUM_ACTIONS = 4, 3, 3


def observation(cue: int | None, step: int) -> Any:
    return np.array([*(np.arange(NUM_CUES) == cue), *(np.arange(NUM_STEPS) == step)], np.float32)


def merit(cue: int, action: Any) -> float:
    """1 for the cue's best action. Others have 0 if discrete, and down to -1 if continuous."""
    if np.ndim(action):
        return float(action[0]) * (-1) ** cue
    return float(action == cue % NUM_ACTIONS)


class Task(gymnasium.Env[Any, Any]):
    """
    | `kind` | Steps | Reward |
    | constant | 1 | 1 |
    | observation | 1 | the cue, 0 or 1 |
    | delayed | 3 | the cue, 0 or 1, at the end |
    | action | 1 | the action's merit |
    | time_limit | cut off after each with the chance 1/2 | the cue, 0 or 1, at each |
    | memory | 2, and the second hides the cue | the second action's merit |
    """

    def __init__(self, kind: str, is_discrete: bool) -> None:
        self.observation_space = spaces.Box(0, 1, (NUM_CUES + NUM_STEPS,))
        self.action_space = spaces.Discrete(NUM_ACTIONS) if is_discrete else spaces.Box(-1, 1, (1,))
        self.kind, self.cue, self.time = kind, 0, 0

    def _observation(self) -> Any:
        is_hidden = self.kind == "memory" and self.time > 0
        step = 0 if self.kind == "time_limit" else self.time
        return observation(None if is_hidden else self.cue, step)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        count = {"constant": 1, "action": NUM_CUES, "memory": NUM_CUES}.get(self.kind, 2)
        self.cue, self.time = int(self.np_random.integers(count)), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        if self.kind == "time_limit":
            return self._observation(), float(self.cue), False, self.np_random.random() < 0.5, {}
        ends = self.time == {"delayed": NUM_STEPS, "memory": 2}.get(self.kind, 1)
        reward = float(self.cue or self.kind == "constant")
        if self.kind in ("action", "memory"):
            # Doubled, a continuous action's reward outweighs a first temperature of 1.
            reward = merit(self.cue, action) * (1 + np.ndim(action))
        return self._observation(), reward * ends, ends, False, {}


gymnasium.register(ENV_NAME.partition(":")[2], f"{__name__}:Task")
