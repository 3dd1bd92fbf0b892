"""Tiny tasks whose values and best actions are known."""

import gymnasium
import numpy as np
from gymnasium import spaces


def _action_space(continuous):
    return spaces.Box(0, 4, (1,)) if continuous else spaces.Discrete(2)


class Constant(gymnasium.Env):
    """One observation and a reward of 1. It ends after `length` steps, truly or by a time limit."""

    def __init__(self, continuous=False, length=5, terminates=False, offset=0.0, noise=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = _action_space(continuous)
        self.length, self.terminates, self.offset, self.noise = length, terminates, offset, noise

    def _observe(self):
        return np.array([1 + self.offset + self.noise * self.np_random.normal()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        ends = self.t == self.length
        return self._observe(), 1.0, ends and self.terminates, ends and not self.terminates, {}


class Cue(gymnasium.Env):
    """A cue of -1 or 1 says which action pays, `delay` steps later. The best return is 1.

    The right continuous action is 1 or 3. With `hidden`, the cue shows on the first step alone.
    """

    def __init__(self, continuous=False, delay=0, hidden=False, offset=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = _action_space(continuous)
        self.continuous, self.delay, self.hidden, self.offset = continuous, delay, hidden, offset

    def _observe(self):
        cue = 0 if self.hidden and self.t else self.cue
        return np.array([cue, self.t], np.float32) + np.float32(self.offset)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.choice([-1, 1]))
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        if self.t <= self.delay:
            return self._observe(), 0.0, False, False, {}
        miss = abs(float(action[0]) - 2 - self.cue) if self.continuous else action != (self.cue > 0)
        return self._observe(), 1.0 - miss**2, True, False, {"is_success": miss < 0.5}


class Masked(gymnasium.Env):
    """Of four actions, 0 and 2 are legal in even steps and 1 and 3 in odd ones. All pay 1."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            {"step": spaces.Discrete(5), "action_mask": spaces.MultiBinary(4)}
        )
        self.action_space = spaces.Discrete(4)

    def _observe(self):
        return {"step": self.t, "action_mask": np.int8(np.arange(4) % 2 == self.t % 2)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        if action % 2 != self.t % 2:
            raise ValueError(f"action {action} is illegal at step {self.t}")
        self.t += 1
        return self._observe(), 1.0, self.t == 4, False, {}


class ShortOrLong(Constant):
    """Lasts 1 or 100 steps, with equal chance."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.choice([1, 100]))
        return result


class Wage(Constant):
    """Action 0 pays 1 and action 1 pays 4, for ever."""

    def step(self, action):
        return self._observe(), 1.0 + 3 * action, False, False, {}


class TwoPeaks(Constant):
    """One step. Action 0 pays 0. Action 1 pays about -2 three times in ten, and else about 3."""

    def step(self, action):
        peak = -2 if self.np_random.random() < 0.3 else 3
        return self._observe(), action * self.np_random.normal(peak, 0.5), True, False, {}


class Everything(gymnasium.Env):
    """Random observations of every kind of space, and the action space that is asked for."""

    def __init__(self, actions="multi_discrete"):
        self.observation_space = spaces.Dict(
            {
                "image": spaces.Box(0, 255, (6, 6, 3), np.uint8),
                "parts": spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
                "vector": spaces.Box(-1, 1, (2,), np.float64),
            }
        )
        self.action_space = {
            "multi_discrete": spaces.MultiDiscrete([2, 3]),
            "multi_binary": spaces.MultiBinary(3),
            "matrix": spaces.Box(-2, 1, (2, 2)),
            "discrete": spaces.Discrete(3, start=-1),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        ends = self.np_random.random() < 0.2
        return self.observation_space.sample(), float(np.sum(action)), ends, False, {}


class Dial(Constant):
    """Episodes of one step, whose reward is the attribute `dial`."""

    def __init__(self):
        super().__init__(length=1, terminates=True)
        self.dial = 0.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.dial, *rest


for _kind in (Constant, Dial, Cue, Masked, ShortOrLong, Wage, TwoPeaks, Everything):
    gymnasium.register(f"{_kind.__name__}-v0", _kind)
