"""Environments with unusual spaces, faults and kinds of state. Importing this loads no torch."""

import ctypes
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import gin
import gymnasium
import numpy as np
from gymnasium import spaces

import alf_like


def registered(cls):
    gymnasium.register(f"{cls.__name__}-v0", f"odd_envs:{cls.__name__}", disable_env_checker=True)
    return cls


class Collected(list):
    """Given as a wrapper, it lists the environments of a batch and leaves them as they are."""

    def __call__(self, env):
        self.append(env.unwrapped)
        return env


@registered
class Counting(gymnasium.Env):
    """Observes the index of the step and pays 1. `ending` has the flags of step `length`."""

    def __init__(self, length=3, ending=(True, False)):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(2)
        self.length, self.ending = length, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        flags = self.ending if self.t == self.length else (False, False)
        return self.observe(), self.pay(action), *flags, self.inform()

    def observe(self):
        return np.array([self.t], np.float32)

    def pay(self, action):
        return 1

    def inform(self):
        return {}


@registered
class Scripted(Counting):
    """Has the given spaces, gives the given values after each step, and keeps its actions."""

    def __init__(self, length=3, observation=None, reward=1.0, infos=(), **given_spaces):
        super().__init__(length)
        vars(self).update(given_spaces)
        self.observation, self.reward, self.infos, self.actions = observation, reward, infos, []

    def observe(self):
        if self.t and self.observation is not None:
            return self.observation
        return self.observation_space.sample()

    def pay(self, action):
        self.actions.append(action)
        return self.reward

    def inform(self):
        return self.infos[self.t - 1] if self.infos else {}


@registered
class Texting(Counting):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Text(5)


@registered
class Faulty(Counting):
    """Fails at step 50 in the one environment whose first seed is `culprit`, or in all."""

    def __init__(self, fault, culprit=None):
        super().__init__(length=100)
        self.fault, self.culprit = fault, culprit

    def pay(self, action):
        if self.t == 50 and self.culprit in (None, self.np_random_seed):
            getattr(self, self.fault)()
        return 1.0

    def raises(self):
        self.close = lambda: time.sleep(1000)
        raise ValueError("the gripper fell off")

    def exits(self):
        os._exit(3)

    def is_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def leaves_a_fork(self):
        if os.fork() == 0:
            deadline = time.monotonic() + 60
            while not Path("release").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        os._exit(3)

    def sleeps(self):
        time.sleep(1000)

    def hangs_in_native_code(self):
        Path(f"hanging-{os.getpid()}").touch()
        ctypes.PyDLL(None).sleep(1000)  # Unlike CDLL, this keeps the interpreter's lock.


@registered
@alf_like.configurable
class Paying(Counting):
    def __init__(self, reward=1):
        super().__init__()
        self.reward = reward

    def pay(self, action):
        return self.reward

    def inform(self):
        return {"has_torch": "torch" in sys.modules}


@alf_like.configurable
class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, bonus=0):
        super().__init__(env)
        self.bonus = bonus

    def reward(self, reward):
        return reward + self.bonus


gin.external_configurable(gymnasium.wrappers.ClipReward, "ClippedReward")


def wait_at(gate):
    """Stand still for as long as the file `gate` exists, and say so with `gate.reached`."""
    while os.path.exists(gate):
        Path(f"{gate}.reached").touch()
        time.sleep(0.01)


@registered
class Gated(Counting):
    def __init__(self, gate="rollout"):
        super().__init__()
        self.gate = gate
        wait_at("start")

    def pay(self, action):
        wait_at(self.gate)
        return float(action)


@alf_like.configurable
def gated_loss(target, value):
    """Has a gate in the updates of the run in `run`, but not in its trial ones at start-up."""
    status = Path("run/status.json")
    if os.path.exists("update") and json.loads(status.read_text())["pid"] == os.getpid():
        wait_at("update")
    return (target - value) ** 2


@registered
class Plain(Counting):
    """A random walk whose state is plain data, some of which lasts from episode to episode."""

    def __init__(self):
        super().__init__(length=7)
        self.visits, self.noise = {}, random.Random(1)

    def reset(self, *, seed=None, options=None):
        self.position = np.zeros(1)
        return super().reset(seed=seed)

    def observe(self):
        self.position += self.np_random.normal() + self.drift()
        return self.position.astype(np.float32)

    def drift(self):
        return 0.0

    def pay(self, action):
        self.position += action
        self.visits[self.t, action] = self.visits.get((self.t, action), 0) + 1
        return self.visits[self.t, action] + self.noise.random()


@registered
class Opaque(Plain):
    def __init__(self):
        super().__init__()
        self.handle = threading.Lock()


@registered
class GlobalNoise(Plain):
    def drift(self):
        return np.random.normal()


@registered
class Unrepeatable(Opaque):
    def drift(self):
        return random.SystemRandom().random()


@registered
class UnrepeatableReward(Opaque):
    def pay(self, action):
        return random.SystemRandom().random()


@registered
class TurnsOpaque(Plain):
    def pay(self, action):
        self.handle = threading.Lock()
        return 1.0


@registered
class SavesItself(Counting):
    """A replay could not bring this back. Its state exists only after a reset."""

    def __init__(self):
        super().__init__(length=7)
        self.handle, self.ticks = threading.Lock(), iter(range(10**9))

    def observe(self):
        self.tick = next(self.ticks)
        return np.array([self.tick + self.np_random.normal()], np.float32)

    def state_dict(self):
        return {"t": self.t, "tick": np.int64(self.tick)}

    def load_state_dict(self, state):
        self.t, self.tick = state["t"], state["tick"]
        self.ticks = iter(range(self.tick + 1, 10**9))


@registered
class FailsToLoad(SavesItself):
    def load_state_dict(self, state):
        raise KeyError("checksum")


@registered
class ForgetsToLoad(SavesItself):
    def load_state_dict(self, state):
        self.t = state["t"]


@registered
class Adapter(gymnasium.Env):
    """Keeps a simulator under the name that wrappers use."""

    def __init__(self):
        self.env = Plain()
        self.observation_space, self.action_space = self.env.observation_space, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        return self.env.step(action)


class Player:
    def __init__(self):
        self.score = 0.0


@registered
class Entangled(Plain):
    """Reaches a generator, an array and a helper object by more than one path."""

    def __init__(self):
        super().__init__()
        self.mover = self.white = Player()
        self.black = Player()

    def drift(self):
        self.white.dice = self.np_random
        return self.white.score - self.black.score

    def pay(self, action):
        if self.t == 1:
            self.tracked = {"parts": (self.position,)}
        self.mover.score += self.white.dice.random()
        self.mover = self.black if self.mover is self.white else self.white
        return float(self.tracked["parts"][0][0])


@registered
class Windowed(Opaque):
    """Writes to a simulator's memory through an array, and reads it by another way."""

    def __init__(self):
        super().__init__()
        self.memory = (ctypes.c_double * 1)()
        self.window = np.ctypeslib.as_array(self.memory)

    def drift(self):
        self.window += 1
        return self.memory[0]


@registered
class Hiring(Plain):
    def pay(self, action):
        self.helper = Player()
        return 1.0


def vectorized(name, mode="NextStep"):
    """Register `Vector<name>-v0`, whose vector entry point steps `<name>-v0` one by one."""

    def make(num_envs, **arguments):
        options = {"autoreset_mode": mode}
        return gymnasium.make_vec(f"{name}-v0", num_envs, "sync", options, **arguments)

    gymnasium.register(f"Vector{name}-v0", vector_entry_point=make)


vectorized("Scripted")
vectorized("Opaque")
vectorized("Counting", mode="SameStep")


def normalized_cart_poles(num_envs, max_episode_steps):
    env = gymnasium.make_vec("CartPole-v1", num_envs, max_episode_steps=max_episode_steps)
    env.autoreset_mode = env.metadata["autoreset_mode"]
    return gymnasium.wrappers.vector.NormalizeObservation(env)


gymnasium.register("Normalized-v0", vector_entry_point=normalized_cart_poles, max_episode_steps=9)


class TorchGuess(gymnasium.vector.VectorEnv):
    """Pays for repeating the observation, in episodes of one step. It knows only tensors."""

    metadata = {"torch": True}

    def __init__(self, num_envs):
        import torch

        self.num_envs, self.device, self.dice = num_envs, torch.device("cpu"), torch.Generator()
        self.single_observation_space = self.single_action_space = spaces.Discrete(2)
        self.shown = torch.zeros(num_envs, dtype=torch.int64, device=self.device)

    def reset(self, *, seed=None, options=None):
        self.dice.manual_seed(seed)
        self.has_ended = self.shown < 0
        return self.shown.random_(2, generator=self.dice), {}

    def step(self, actions):
        is_right, self.has_ended = actions.eq(self.shown), ~self.has_ended
        self.shown.random_(2, generator=self.dice)
        rewards = is_right.float().requires_grad_()
        return self.shown, rewards, self.has_ended, self.shown < 0, {"is_success": is_right}


gymnasium.register("TorchGuess-v0", vector_entry_point=TorchGuess)


@registered
class LitCell(Counting):
    """Pays for naming the row of the one cell that is lit."""

    def __init__(self, largest=1):
        super().__init__(length=1)
        self.observation_space = spaces.Box(0, largest, (4, 4), np.uint8)
        self.action_space = spaces.Discrete(4)

    def observe(self):
        self.cell = int(self.np_random.integers(16))
        return np.eye(16, dtype=np.uint8)[self.cell].reshape(4, 4)

    def step(self, action):
        reward = float(action == self.cell // 4)
        return self.observe(), reward, True, False, {}
