"""`create_environment`."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import gymnasium
from gymnasium.envs import registration

from alf_like.core._checks import Count, Positive, Range
from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError, _suggest
from alf_like.environments._local import LocalEnvironment
from alf_like.environments.batched import BatchedEnvironment

_ENV_NAME = "create_environment.env_name"
_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "pygame": "render", "ale_py": "atari"}


@configurable(denylist=["seed", "max_batch_size", "render_mode"])
def create_environment(
    env_name: str,
    num_parallel_environments: Annotated[int, Range(1, 100_000)] = 1,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_env_wrappers: Sequence[Callable[..., Any]] = (),
    max_episode_steps: Count | None = None,
    num_workers: Annotated[int, Range(0, 1024)] = 0,
    step_timeout: Positive = 300.0,
    info_keys: Sequence[str] = (),
    *,
    seed: int = 0,
    max_batch_size: int | None = None,
    render_mode: str | None = None,
) -> BatchedEnvironment:
    """A batch of Gymnasium environments, already reset.

    Args:
        env_name: A registered id, or `module:id` to import the module that registers it.
        num_parallel_environments: The size of the batch.
        env_kwargs: Arguments for the environment's constructor.
        gym_env_wrappers: Applied in order, each called with the environment.
        max_episode_steps: A time limit in place of the registered one; 0 for none.
        num_workers: How many processes share the batch; with 0 it runs in this one.
        step_timeout: The seconds after which a worker counts as hung.
        info_keys: Numbers in `info` to keep in `TimeStep.env_info` and to log for each episode.
        seed: Seeds all the environments.
        max_batch_size: Limits the batch, for a caller that needs few episodes.
        render_mode: Passed to Gymnasium.
    """
    arguments = dict(env_kwargs or {}) | ({"render_mode": render_mode} if render_mode else {})
    limit = -1 if max_episode_steps == 0 else max_episode_steps
    recipe = _Recipe(env_name, _registered(env_name), limit, arguments, tuple(gym_env_wrappers))
    size = min(num_parallel_environments, max_batch_size or num_parallel_environments)
    if not num_workers:
        return LocalEnvironment(recipe, range(size), seed, tuple(info_keys))
    # Imported here because a worker runs that module as its main one.
    from alf_like.environments._workers import WorkerEnvironment

    workers = min(num_workers, size)
    return WorkerEnvironment(recipe, size, seed, tuple(info_keys), workers, step_timeout)


def _missing_package(cause: Exception) -> ConfigError:
    text = str(cause).lower()
    extra = next((extra for package, extra in _EXTRAS.items() if package in text), None)
    if extra is None:
        return ConfigError(f"the environment needs a module that is missing: {cause}", _ENV_NAME)
    return ConfigError(
        f"the environment needs the '{extra}' extra. In alf_like's folder, run: "
        f'pip install -c constraints.txt ".[{extra}]"',
        _ENV_NAME,
    )


def _import_registrar(env_name: str) -> str:
    """Import the module that registers the environment, and return the bare id."""
    module, _, name = env_name.rpartition(":")
    is_atari = name.startswith("ALE/") or "NoFrameskip-v" in name
    try:
        if module or is_atari:
            importlib.import_module(module or "ale_py")
    except ModuleNotFoundError as error:
        if error.name != module or module in _EXTRAS:
            raise _missing_package(error) from None
        raise ConfigError(
            f"there is no module '{module}' on PYTHONPATH, in the working folder or beside the "
            "gin file.",
            _ENV_NAME,
        ) from None
    return name


def _registered(env_name: str) -> registration.EnvSpec:
    name = _import_registrar(env_name)
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    bare = name.rpartition("-v")[0] or name
    versions = [spec for id_, spec in gymnasium.registry.items() if id_.rpartition("-v")[0] == bare]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    if newest is not None and bare == name:
        return newest
    advice = f" Did you mean '{newest.id}'?" if newest else _suggest(name, gymnasium.registry)
    raise ConfigError(
        f"unknown environment '{name}'."
        + (advice or " For one of your own, write 'my_module:MyEnv-v0'."),
        _ENV_NAME,
    )


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Makes one environment, here or in a worker."""

    env_name: str
    spec: registration.EnvSpec
    max_episode_steps: int | None
    arguments: dict[str, Any]
    wrappers: tuple[Callable[..., Any], ...]

    def __call__(self) -> Any:
        _import_registrar(self.env_name)
        try:
            env = gymnasium.make(self.spec, self.max_episode_steps, **self.arguments)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise _missing_package(error) from None
        except TypeError as error:
            if "argument" not in str(error):
                raise
            cause = str(error).partition(" was raised from")[0]
            raise ConfigError(
                f"{self.spec.id} cannot be built with create_environment.env_kwargs: {cause}.",
                "create_environment.env_kwargs",
            ) from None
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env
