"""The statistics of Agarwal et al. (2021), with percentile bootstrap intervals over runs."""

from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.95
NUM_RESAMPLES = 2000


class Estimate(NamedTuple):
    """The ends are NaN where there is a single run."""

    value: Any
    low: Any
    high: Any


def _estimate(value: Any, resampled: np.ndarray, num_runs: int) -> Estimate:
    ends = np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], 0)
    return Estimate(value, *(ends if num_runs > 1 else ends * np.nan))


def estimated_iqm(values: np.ndarray) -> Estimate:
    """The mean of `[runs, ...]` values without the lowest and the highest quarter, rounded down."""
    count, ordered = len(values), np.sort(values, 0)
    middle = slice(count // 4, count - count // 4)
    # Sorted places in the sorted values, counted, give each mean as one product.
    drawn = np.random.default_rng(0).integers(count, size=(NUM_RESAMPLES, count))
    places = np.sort(drawn, 1)[:, middle]
    weights = np.zeros_like(drawn)
    np.add.at(weights, (np.arange(NUM_RESAMPLES)[:, None], places), 1)
    return _estimate(ordered[middle].mean(0), weights @ ordered / places.shape[1], count)


def chance_to_beat(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """That a run of ours scores more than one of theirs. A tie counts half."""
    wins = (np.sign(ours[:, None] - theirs) + 1) / 2
    generator = np.random.default_rng(0)
    rows, columns = (generator.multinomial(n, [1 / n] * n, NUM_RESAMPLES) / n for n in wins.shape)
    return _estimate(wins.mean(), (rows @ wins * columns).sum(1), min(wins.shape))
