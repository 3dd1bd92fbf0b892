"""Which settings a sweep tries. They follow from the JSON and the scores alone."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.workflow._sweep.space import Choices, Interval, Setting, Space

_TRIES_FOR_A_NEW_ONE = 100
_RANDOM_AT_FIRST = 5


def fixed_settings(space: Space) -> list[Setting]:
    """Those of a grid or a random search. More of the latter begin with the same ones."""
    if space.search == "grid":
        lists: Any = space.parameters.values()
        return [dict(zip(space.parameters, values)) for values in itertools.product(*lists)]
    generator = np.random.default_rng(space.search_seed)
    found: dict[tuple[str, ...], Setting] = {}
    for _ in range(_TRIES_FOR_A_NEW_ONE * space.num_settings):
        if len(found) < space.num_settings:
            setting = {name: _drawn(values, generator) for name, values in space.parameters.items()}
            found.setdefault(tuple(setting.values()), setting)
    return list(found.values())


def _drawn(values: Choices | Interval, generator: np.random.Generator) -> str:
    if isinstance(values, list):
        return values[generator.integers(len(values))]
    low, high = values.min - 0.5 * values.is_whole, values.max + 0.5 * values.is_whole
    share = generator.random()
    return _text(values, low * (high / low) ** share if values.log else low + (high - low) * share)


def _text(interval: Interval, number: float) -> str:
    rounded = round(number) if interval.is_whole else float(f"{number:.4g}")
    return repr(min(max(rounded, interval.min), interval.max))


def samples_to_check(space: Space) -> Iterator[Setting]:
    """Before Optuna has chosen any: each value and each end of an interval, once."""
    options = {
        name: values if isinstance(values, list) else [repr(values.min), repr(values.max)]
        for name, values in space.parameters.items()
    }
    yield (first := {name: texts[0] for name, texts in options.items()})
    yield from (first | {name: text} for name, texts in options.items() for text in texts[1:])


def suggested(space: Space, tried: Sequence[tuple[Setting, float | None]]) -> Setting | None:
    """A new setting by Optuna's TPE, given merits that are to be high. None if none is left.

    A merit of None stands for a setting that is still to run, and NaN for one that has failed.
    """
    import optuna
    from optuna import distributions

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds: dict[str, Any] = {
        name: distributions.CategoricalDistribution(v)
        if isinstance(v, list)
        else distributions.IntDistribution(int(v.min), int(v.max), v.log)
        if v.is_whole
        else distributions.FloatDistribution(v.min, v.max, v.log)
        for name, v in space.parameters.items()
    }
    seed = derive_seed(space.search_seed, len(tried))
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_AT_FIRST, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        done = [(setting, merit) for setting, merit in tried if merit is not None]
        worst = min((merit for _, merit in done if not math.isnan(merit)), default=0.0)
        for setting, merit in done:
            values = {n: _value(space.parameters[n], text) for n, text in setting.items()}
            merit = worst if math.isnan(merit) else merit
            study.add_trial(optuna.create_trial(params=values, distributions=kinds, value=merit))
        drawn = study.ask(kinds).params
    setting = {
        name: drawn[name] if isinstance(values, list) else _text(values, drawn[name])
        for name, values in space.parameters.items()
    }
    known, generator = [setting for setting, _ in tried], np.random.default_rng(seed)
    for _ in range(_TRIES_FOR_A_NEW_ONE * len(tried) + 1):
        if setting not in known:
            return setting
        setting = {name: _drawn(values, generator) for name, values in space.parameters.items()}
    return None


def _value(values: Choices | Interval, text: str) -> Any:
    return text if isinstance(values, list) else int(text) if values.is_whole else float(text)
