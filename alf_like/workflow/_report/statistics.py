"""The statistics of Agarwal et al. (2021), with percentile bootstrap intervals over runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.95
NUM_RESAMPLES = 2000
_MOST_NUMBERS = 2**22  # In memory at a time.


class Estimate(NamedTuple):
    """The ends are NaN where there is a single run."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down."""
    count = values.shape[axis]
    middle = np.arange(count // 4, count - count // 4)
    return np.sort(values, axis).take(middle, axis).mean(axis)


def _estimate(value: Any, size: int, draw: Callable[[Any, int], np.ndarray] | None) -> Estimate:
    if draw is None:
        return Estimate(value, value * np.nan, value * np.nan)
    generator, at_a_time = np.random.default_rng(0), max(1, _MOST_NUMBERS // size)
    counts = np.diff([*range(0, NUM_RESAMPLES, at_a_time), NUM_RESAMPLES])
    resampled = np.concatenate([draw(generator, count) for count in counts])
    return Estimate(value, *np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], 0))


def estimated_iqm(values: np.ndarray) -> Estimate:
    """Of `[runs, ...]` values."""
    count, ordered = len(values), np.sort(values, 0)

    def draw(generator: Any, times: int) -> np.ndarray:
        # Sorted places in the sorted values, counted, give each mean as one product.
        places = np.sort(generator.integers(count, size=(times, count)), 1)
        middle = places[:, count // 4 : count - count // 4]
        rows = middle + count * np.arange(times)[:, None]
        weights = np.bincount(rows.ravel(), minlength=times * count).reshape(times, count)
        return weights @ ordered / middle.shape[1]

    return _estimate(interquartile_mean(values), count, draw if count > 1 else None)


def chance_to_beat(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """That a run of ours scores more than one of theirs. A tie counts half."""
    wins = (np.sign(ours[:, None] - theirs) + 1) / 2

    def draw(generator: Any, times: int) -> np.ndarray:
        rows, columns = (generator.multinomial(n, [1 / n] * n, times) / n for n in wins.shape)
        return (rows @ wins * columns).sum(1)

    return _estimate(wins.mean(), sum(wins.shape), draw if min(wins.shape) > 1 else None)
