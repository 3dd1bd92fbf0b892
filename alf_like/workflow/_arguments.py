"""The keyword arguments of `train`, as a configuration."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import torch

from alf_like._config import gin_names
from alf_like._config.descriptions import is_dataset
from alf_like._config.python import configuration_of
from alf_like._config.statements import Configuration, references
from alf_like.core.errors import ConfigError, _suggest
from alf_like.data.sources.datasets import torch_dataset
from alf_like.environments import TensorEnvironment
from alf_like.trainers._from_python import environment_values

_OWNERS = ("TrainerConfig", "create_environment")
_OF_SB3 = {
    "seed": "random_seed=...",
    "total_timesteps": "num_env_steps=...",
    "n_envs": "num_parallel_environments=...",
    "n_steps": "unroll_length=...",
    "batch_size": "mini_batch_size=...",
    "callback": "callbacks=[...]",
    "learning_rate": "algorithm=functools.partial(PPOAlgorithm, optimizer=Adam(lr=...))",
    "gamma": "algorithm=partial(PPOAlgorithm, loss_class=partial(PPOLoss, gamma=...))",
}


def from_arguments(
    algorithm: Any, env: Any, data: Any, settings: Mapping[str, Any], root_dir: object = None
) -> Configuration:
    values = {} if algorithm is None else {"TrainerConfig.algorithm_ctor": _algorithm(algorithm)}
    values |= {} if env is None else environment_values(_environment(env))
    values |= {} if data is None else {"TrainerConfig.data_ctor": _data(data)}
    keys = {n: f"{o}.{n}" for o in _OWNERS for n in gin_names.parameters(gin_names.lookup(o))}
    for name, value in settings.items():
        if name not in keys:
            advice = f" Write {_OF_SB3[name]}." if name in _OF_SB3 else _suggest(name, keys)
            advice = advice or (
                " A setting of the algorithm or of one of its parts goes with it, as in "
                "algorithm=functools.partial(PPOAlgorithm, optimizer=...)."
            )
            raise ConfigError(f"`{name}` is no setting of {' or '.join(_OWNERS)}.{advice}")
        if keys[name] in values:
            raise ConfigError(f"`{name}` is given twice. Leave one out.")
        values[keys[name]] = value
    return configuration_of(values, root_dir)


def _algorithm(algorithm: Any) -> Any:
    takes_nothing = inspect.isfunction(algorithm) and not inspect.signature(algorithm).parameters
    if isinstance(algorithm, torch.nn.Module) or not callable(algorithm) or takes_nothing:
        raise ConfigError(
            f"`algorithm` takes a class, not a {type(algorithm).__name__}: the run builds it from "
            "two specs. Write algorithm=PPOAlgorithm, or "
            "algorithm=functools.partial(PPOAlgorithm, ...) to give it arguments."
        )
    return algorithm


def _environment(env: Any) -> Any:
    if isinstance(env, str) or callable(env):
        return env
    inner = getattr(env, "unwrapped", env)
    is_registered = isinstance(inner, gymnasium.Env) and inner.spec is not None
    name = type(inner).__name__ if isinstance(inner, gymnasium.Env) else "MyEnv"
    call = f"gymnasium.make({inner.spec.id!r})" if is_registered else f"{name}(...)"
    given = type(env).__name__ if isinstance(env, TensorEnvironment) else f"lambda: {call}"
    raise ConfigError(
        f"`env` takes an id, a class or a function, not a built {type(env).__name__}: the run "
        f"makes several environments of its own. Write env={given}."
    )


def _data(data: Any) -> Any:
    if isinstance(data, torch.utils.data.DataLoader):
        raise ConfigError(
            "`data` takes a Dataset, not a DataLoader: the run draws the batches itself. Write "
            "data=loader.dataset, and set mini_batch_size."
        )
    is_arrays = isinstance(data, tuple) and len(data) == 2 and hasattr(data[0], "shape")
    if not is_arrays and not inspect.isclass(data) and is_dataset(data):
        return functools.partial(torch_dataset, train=data)
    if not callable(data):
        raise ConfigError(
            f"`data` takes a Dataset with __len__ and __getitem__, not a {type(data).__name__}. "
            "For tensors, write data=torch.utils.data.TensorDataset(inputs, targets)."
        )
    return data


def folder_name(given: Configuration) -> str:
    """After the algorithm and the environment. Empty if there is no algorithm."""
    values = {binding.key: binding.value for binding in given.bindings}
    if "TrainerConfig.algorithm_ctor" not in values:
        return ""
    words = []
    for key in ("TrainerConfig.algorithm_ctor", "create_environment.env_name"):
        named = [each.called().name.rpartition(".")[2] for each in references(values.get(key))]
        words += named[:1] or [values.get(key, "")]
    return "_".join(re.sub(r"[^\w-]", "_", word) for word in words if word)
