"""From an id and its arguments to a vector environment, Gymnasium's own or EnvPool's."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from alf_like.core.errors import ConfigError, _suggest
from alf_like.environments._batches.envpool import Pool
from alf_like.environments._factory import explaining_refusal, missing_package, registered

_BACKEND = "create_environment.backend"
_ENV_NAME = "create_environment.env_name"
_ENV_KWARGS = "create_environment.env_kwargs"
_WAY_OUT = "Use create_environment.backend = 'gymnasium'."
_NO_LIMIT = 2**31 - 1  # Both kinds need a number, and count steps in 32 bits.
_OURS_TO_SET = {
    "num_envs": "set create_environment.num_parallel_environments",
    "batch_size": "all environments step together",
    "seed": "set TrainerConfig.random_seed",
    "env_seed": "set TrainerConfig.random_seed",
    "vectorization_mode": "the backend decides that",
}

_Made = tuple[Any, int | None]  # A vector environment and its time limit.


def _native(env_name: str, size: int, arguments: dict[str, Any], limit: int | None) -> _Made:
    spec = registered(env_name)
    if spec.vector_entry_point is None or spec.additional_wrappers:
        lack = "is registered with wrappers" if spec.vector_entry_point else "has none"
        raise ConfigError(
            f"the backend 'native' needs a bare `vector_entry_point`, and {spec.id} {lack}. "
            + _WAY_OUT,
            _BACKEND,
        )
    _refuse_ours(arguments.keys() & {"num_envs", "vectorization_mode"})
    arguments = arguments | _limit_argument(limit)
    try:
        with explaining_refusal(spec.id, spec.vector_entry_point, arguments):
            env = gymnasium.make_vec(spec, size, "vector_entry_point", **arguments)
    except ConfigError as error:
        if "keyword argument 'max_episode_steps'" not in error.message:
            raise
        raise ConfigError(
            f"the vector environment of {spec.id} takes no `max_episode_steps`. Leave that unset. "
            "Or use create_environment.backend = 'gymnasium'.",
            "create_environment.max_episode_steps",
        ) from None
    declared = getattr(env, "autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(env.metadata.get("autoreset_mode", declared))
    if mode != AutoresetMode.NEXT_STEP or env.num_envs != size:
        env.close()
        raise ConfigError(
            f"the backend 'native' needs {size} environments that reset on the next step, and "
            f"{spec.id} gave {env.num_envs} with {mode}. {_WAY_OUT}",
            _BACKEND,
        )
    limit = (spec.kwargs | arguments).get("max_episode_steps", spec.max_episode_steps)
    return env, None if limit == _NO_LIMIT else limit


def _envpool(env_name: str, size: int, arguments: dict[str, Any], limit: int | None) -> _Made:
    try:
        import envpool
    except ImportError as error:
        raise missing_package(error, _BACKEND) from None
    if env_name not in (known := envpool.list_all_envs()):
        raise ConfigError(
            f"EnvPool has no environment '{env_name}'.{_suggest(env_name, known)} "
            "`envpool.list_all_envs()` has its ids; any other needs "
            "create_environment.backend = 'gymnasium'.",
            _ENV_NAME,
        )
    _refuse_ours(arguments.keys() & {"num_envs", "batch_size", "seed", "env_seed"})
    if isinstance(threads := arguments.get("num_threads"), int) and threads < 0:  # It would abort.
        raise ConfigError(
            f"EnvPool's 'num_threads' cannot be {threads}. Leave it out for a thread on each core.",
            _ENV_KWARGS,
        )
    arguments = arguments | _limit_argument(limit)

    @contextlib.contextmanager
    def building() -> Iterator[None]:
        with explaining_refusal(env_name, "envpool.make", arguments), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # Of EnvPool's own bounds.
            yield

    def make(seeds: list[int]) -> Any:
        with building():
            pool = envpool.make_gymnasium(env_name, num_envs=size, seed=seeds, **arguments)
            _ = pool.observation_space  # It is built on first use, and warns then.
        return pool

    with building():
        spec = envpool.make_spec(env_name, num_envs=size, **arguments)
        limit = (
            None if spec.config.max_episode_steps == _NO_LIMIT else spec.config.max_episode_steps
        )
        pool = Pool(make, spec, limit if "max_episode_steps" in arguments else None)
    if spec.config.max_num_players > 1:
        raise ConfigError(
            f"EnvPool's {env_name} is for several players, and the backend 'envpool' is for one. "
            "Choose another environment.",
            _ENV_NAME,
        )
    return pool, limit


def _limit_argument(limit: int | None) -> dict[str, int]:
    return {} if limit is None else {"max_episode_steps": min(limit or _NO_LIMIT, _NO_LIMIT)}


def _refuse_ours(names: Iterable[str]) -> None:
    for name in sorted(names):
        raise ConfigError(f"{_ENV_KWARGS} cannot have '{name}': {_OURS_TO_SET[name]}.", _ENV_KWARGS)


VECTOR_BACKENDS: dict[str, Callable[[str, int, dict[str, Any], int | None], _Made]] = {
    "native": _native,
    "envpool": _envpool,
}
