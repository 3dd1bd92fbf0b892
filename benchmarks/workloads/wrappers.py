"""Wrappers that suites name in their bindings."""

import os
import time
from pathlib import Path

import gymnasium

_LEAST_SLEEP = 0.005


class EndingIsSuccess(gymnasium.Wrapper):
    """For tasks that only their goal ends before the time limit."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"is_success": terminated}


class SlowInOneProcess(gymnasium.Wrapper):
    """The first process that steps one claims the file, and then sleeps `seconds` for each step."""

    def __init__(self, env, claim, seconds):
        super().__init__(env)
        self._claim, self._seconds = Path(claim), seconds
        self._is_slow, self._owed = None, 0.0

    def step(self, action):
        if self._is_slow is None:
            with self._claim.open("a") as file:
                print(os.getpid(), file=file)
            self._is_slow = int(self._claim.read_text().split()[0]) == os.getpid()
        self._owed += self._seconds * self._is_slow
        if self._owed > _LEAST_SLEEP:
            time.sleep(self._owed)
            self._owed = 0.0
        return self.env.step(action)
