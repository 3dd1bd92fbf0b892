"""Recorded episodes whose best path is known, and their steps as replay would hold them."""

import gymnasium
import numpy as np
from gymnasium import spaces

import alf_like
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.recorded.steps import check_shapes, lay_out
from alf_like.core.nest import map_structure
from alf_like.data import Episode

START, SIDE_DOOR, JUNCTION, END = np.eye(4, dtype=np.float32)


class Fork(gymnasium.Env):
    """Left ends it with 0.3, and right leads to the junction. There left pays 0, and right 1."""

    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 4, (1,)) if continuous else spaces.Discrete(2)
        self._middle = 2 if continuous else 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.has_moved = False
        return START.copy(), {}

    def step(self, action):
        is_right = bool(action > self._middle)
        if is_right and not self.has_moved:
            self.has_moved = True
            return JUNCTION.copy(), 0.0, False, False, {}
        return END.copy(), float(is_right) if self.has_moved else 0.3, True, False, {}


gymnasium.register("Fork-v0", Fork)


def fork_episodes(left, right):
    """No episode from the start earns 1. Only one through the side door shows what would."""
    return [
        *[Episode([START, END], [left], [0.3], True)] * 6,
        *[Episode([START, JUNCTION, END], [right, left], [0, 0], True)] * 4,
        *[Episode([SIDE_DOOR, JUNCTION, END], [right, right], [0, 1], True)] * 3,
    ]


@alf_like.configurable
def discrete_forks():
    return fork_episodes(0, 1)


@alf_like.configurable
def continuous_forks():
    return fork_episodes([1.0], [3.0])


def demonstration_steps(sources, interface, folders):
    recording = Recording(sources, folders, "TrainerConfig.demonstrations")
    check_shapes(recording, interface)
    specs = interface.time_step_spec, interface.action_spec
    arrays = map_structure(lambda s: np.zeros((recording.num_rows, *s.shape), s.dtype), specs)
    lay_out(recording, interface, *arrays)
    return arrays
