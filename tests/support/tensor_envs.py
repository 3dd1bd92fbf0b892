"""Tensor environments as users write them."""

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import alf_like


class Slider(alf_like.TensorEnvironment):
    observation_space, action_space = Box(-5, 5, (1,)), Box(-1, 1, (1,))
    max_episode_steps = 20

    def reset(self, batch_size):
        return torch.randn(batch_size, 1)

    def step(self, state, action):
        state = state + action
        return state, -state[:, 0].abs(), state[:, 0].abs() > 5

    def observe(self, state):
        return state


class Cue(alf_like.TensorEnvironment):
    """It shows a cue once, and pays for naming it two steps later. Only then is naming legal."""

    observation_space = Dict({"cue": Discrete(3, start=-1), "action_mask": MultiBinary(3)})
    action_space = Discrete(3, start=10)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, batch_size):
        cue = torch.randint(2, (batch_size,))
        return {"cue": cue, "time": torch.zeros_like(cue)}

    def step(self, state, action):
        is_over = state["time"] == 2
        is_right = is_over & (action == 10 + state["cue"])
        is_illegal = is_over == (action == 12)
        info = {"is_success": is_right, "illegal": is_illegal}
        return state | {"time": state["time"] + 1}, self.prize * is_right, is_over, info

    def observe(self, state):
        asks = state["time"] == 2
        cue = torch.where(state["time"] == 0, state["cue"], -1)
        return {"cue": cue, "action_mask": torch.stack([asks, asks, ~asks], 1)}


class Drifting(Slider):
    """It keeps state of its own, outside the state that it is given."""

    def __init__(self, in_python):
        self.settings = torch.zeros(2)
        self.drift = 0.0 if in_python else self.settings[1]

    def step(self, state, action):
        self.drift += 0.01
        return super().step(state + self.drift + self.settings.sum(), action)


class Steady(alf_like.TensorEnvironment):
    """`toy_envs.Constant` in torch: a reward of 1 for ever, cut off by a time limit."""

    observation_space = Box(0, 1, (1,))
    max_episode_steps = 5

    def __init__(self, continuous):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, batch_size):
        return torch.ones(batch_size, 1)

    def step(self, state, action):
        return state, 1.0, False
