"""A whole training in RLtools, on its C++ Pendulum or on Gymnasium's. It must not meet torch.

The two sides share the rates, discounts, clipping, entropy bonus, first deviation and temperature,
warm-up, and the initialisation of hidden layers. Neither clips gradients. These differ:

- Our policy's last layer starts a hundred times smaller.
- Its Adam keeps the second moment above 1e-7.
- Its PPO keeps the log-probabilities from acting, and ours computes them again in one batch. At a
  time limit it takes the TD error to be 0, and ours bootstraps.
- Its SAC steps the critics and then the actor, and ours takes all gradients first.
"""

import itertools
import os
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.workloads.whole_loop import TRAININGS

OWN_PENDULUM = {
    "path": str(Path(__file__).with_name("rltools_pendulum")),
    "action_dim": 1,
    "observation_dim": 3,
}


class UnitActions:
    """RLtools acts in [-1, 1]. This costs one product a step, and `RescaleAction` far more."""

    def __init__(self, env_name, seed):
        env = gymnasium.make(env_name)
        env.reset(seed=seed)
        self.spec, self.observation_space, self.reset = env.spec, env.observation_space, env.reset
        self.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape, np.float32)
        self._step, self.scale = env.step, env.action_space.high

    def step(self, action):
        return self._step(action * self.scale)


class Trainer:
    """Compiles the training, unless RLtools has it in its cache."""

    def __init__(self, name, backend, products):
        if products != "mkl":
            os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
        import rltools  # It reads that variable now.

        training = TRAININGS[name]
        self._env_seeds = itertools.count()
        self._scale = UnitActions(training.env_name, 0).scale

        def make_env():
            return UnitActions(training.env_name, next(self._env_seeds))

        self._module = getattr(rltools, training.algorithm)(
            make_env if backend == "gymnasium" else OWN_PENDULUM,
            interface_name=f"{name}_{backend}_{products}",  # Each has its own place in the cache.
            enable_evaluation=False,
            enable_blas=products != "loops",
            force_blas=products != "loops",
            **training.settings,
        )

    def train(self, seed, clock):
        """Returns the greedy policy."""
        self._env_seeds = itertools.count(1000 * seed)
        state = self._module.State(seed)
        with clock:
            while not state.step():
                pass
        return lambda observation: state.action(observation) * self._scale
