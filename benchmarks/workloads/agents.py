"""What the suites for several agents and for structured actions name in their bindings."""

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo.utils import BaseParallelWrapper


class Deaf(BaseParallelWrapper):
    """In `simple_speaker_listener`, the message is the last 3 numbers that the listener sees."""

    def step(self, actions):
        observations, *others = self.env.step(actions)
        observations["listener_0"][-3:] = 0
        return observations, *others


class DirectionAndForce(gymnasium.ActionWrapper):
    """Pendulum's torque as a Dict action."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = Dict(direction=Discrete(3, start=-1), force=Box(0, 2, (1,)))

    def action(self, action):
        return action["direction"] * action["force"]
