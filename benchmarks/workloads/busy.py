"""`Busy-v0` is CartPole with a step that takes 1 ms of CPU time, or `seconds`."""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Busy(CartPoleEnv):
    def __init__(self, seconds=0.001, render_mode=None):
        super().__init__(render_mode=render_mode)
        self._seconds = seconds

    def step(self, action):
        end = time.thread_time() + self._seconds
        result = super().step(action)
        while time.thread_time() < end:
            pass
        return result


gymnasium.register("Busy-v0", f"{__name__}:Busy", max_episode_steps=500)
