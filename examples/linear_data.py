"""Seeded data for `hypernet_regression`: a linear function of correlated inputs, with noise."""

import numpy as np

import alf_like
from alf_like.data.samples import Data
from alf_like.data.sources.arrays import arrays


@alf_like.configurable
def linear_data(count: int = 200, noise_std: float = 1.0, seed: int = 0) -> Data:
    rng = np.random.default_rng(seed)
    covariance = [[1.0, 0.8, 0.5], [0.8, 1.0, 0.7], [0.5, 0.7, 1.0]]
    inputs = 0.5 + rng.standard_normal((count, 3)) @ np.linalg.cholesky(covariance).T
    targets = inputs @ [1.5, -1.0, 0.5] + 0.7 + noise_std * rng.standard_normal(count)
    return arrays(inputs, targets)
