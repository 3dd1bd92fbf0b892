"""`busy:Busy-v0` is CartPole with a step that takes 1 ms of CPU time."""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Busy(CartPoleEnv):
    def step(self, action):
        end = time.thread_time() + 0.001
        result = super().step(action)
        while time.thread_time() < end:
            pass
        return result


gymnasium.register("Busy-v0", "busy:Busy", max_episode_steps=500)
