"""d3rlpy's IQL and TD3+BC with the settings of our examples, which are mostly its defaults."""

import functools

import d3rlpy
import numpy as np
from d3rlpy.algos.utility import build_scalers_with_transition_picker
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer
from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

CONFIGS = {
    "iql": d3rlpy.algos.IQLConfig,
    "td3_bc": functools.partial(d3rlpy.algos.TD3PlusBCConfig, tau=0.05, alpha=1.0),
}


def episodes_of(path):
    """d3rlpy keeps the final observation of an episode as one more step, unless it terminated."""
    data, start = dict(np.load(path)), 0
    for number, (length, terminated) in enumerate(zip(data["episode_lengths"], data["terminated"])):
        rows = np.arange(start, start + length + (not terminated))
        steps = rows.clip(max=start + length - 1)
        values = data["actions"][steps], data["rewards"][steps, None]
        yield Episode(data["observations"][rows + number], *values, bool(terminated))
        start += length


class Learner:
    """It updates without `fit`, whose logging would only slow it."""

    def __init__(self, method, paths, seed, bound):
        d3rlpy.seed(seed)
        episodes = [episode for path in paths for episode in episodes_of(path)]
        self._data = ReplayBuffer(InfiniteBuffer(), episodes=episodes)
        high = np.full(episodes[0].actions.shape[1], bound, np.float32)
        self.algorithm = CONFIGS[method](
            observation_scaler=StandardObservationScaler(),
            action_scaler=MinMaxActionScaler(-high, high),
        ).create("cpu")
        build_scalers_with_transition_picker(self.algorithm, self._data)
        self.algorithm.build_with_dataset(self._data)

    def update(self, count):
        for _ in range(count):
            self.algorithm.update(self._data.sample_transition_batch(self.algorithm.batch_size))
