"""`create_environment`, which chooses how a batch of environments is stepped."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from alf_like._config import gin_session
from alf_like.core._configurable import configurable
from alf_like.core.checks import Count, Positive, Range
from alf_like.core.errors import ConfigError, _suggest
from alf_like.environments._agents.pettingzoo import Named
from alf_like.environments._agents.roster import AgentGroups, TeamSettings
from alf_like.environments._batches.backends import VECTOR_BACKENDS
from alf_like.environments._batches.local import LocalEnvironment
from alf_like.environments._batches.vector import VectorEnvironment
from alf_like.environments._batches.workers import WorkerEnvironment
from alf_like.environments._factory import CannotRender, EnvironmentFactory, name_of
from alf_like.environments._tensor_factory import tensor_factory
from alf_like.environments.batched import BatchedEnvironment

_BACKENDS = ("gymnasium", "tensor", "auto", "pettingzoo", *VECTOR_BACKENDS)


@configurable(denylist=["seed", "max_batch_size", "render_mode"])
def create_environment(
    env_name: str | Callable[..., Any],
    num_parallel_environments: Annotated[int, Range(1, 100_000)] = 1,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_env_wrappers: Sequence[Callable[..., Any]] = (),
    max_episode_steps: Count | None = None,
    num_workers: Annotated[int, Range(0, 1024)] = 0,
    step_timeout: Positive = 300.0,
    info_keys: Sequence[str] = (),
    backend: str = "gymnasium",
    agent_groups: AgentGroups = None,
    global_state: bool = False,
    *,
    seed: int = 0,
    max_batch_size: int | None = None,
    render_mode: str | None = None,
) -> BatchedEnvironment:
    """A batch of environments, already reset.

    Args:
        env_name: A registered id, or `module:id` to import the module that registers it. Or a
            class or function that makes a new environment each time it is called. A
            `TensorEnvironment` is given as its class, or as `module:Class`.
        num_parallel_environments: The size of the batch.
        env_kwargs: Arguments for the environment's constructor.
        gym_env_wrappers: Applied in order, each called with the environment, also PettingZoo's.
        max_episode_steps: A time limit in place of the registered one; 0 for none.
        num_workers: How many processes share the batch; with 0 it runs in this one.
        step_timeout: The seconds after which a worker counts as hung.
        info_keys: Numbers in `info` to keep in `TimeStep.env_info` and to log for each episode.
        backend: `'gymnasium'` steps the environments one by one. `'native'` is the id's own vector
            environment and `'envpool'` is EnvPool's; neither takes wrappers or workers.
            `'tensor'` trains on the id's twin in torch, which compiles together with acting.
            `'auto'` does so where there is a twin and no other setting needs Gymnasium.
            With `'pettingzoo'`, `env_name` is a module that has `parallel_env` or `env`.
        agent_groups: Which agents share a policy: all (`'shared'`), none (`'separate'`), or those
            listed under each group's name. Unset, those whose names differ only in a last number.
        global_state: Whether several agents also get the environment's state, for a critic.
        seed: Seeds all the environments.
        max_batch_size: Limits the batch, for a caller that needs few episodes.
        render_mode: Passed to Gymnasium.
    """
    size = min(num_parallel_environments, max_batch_size or num_parallel_environments)
    keys = tuple(info_keys)
    batch: BatchedEnvironment
    with _blaming_this_scope():
        backend = _checked_backend(backend, gym_env_wrappers, num_workers)
        if backend in VECTOR_BACKENDS and callable(env_name):
            raise ConfigError(
                f"the backend '{backend}' needs a registered id. Give one, or use the backend "
                "'gymnasium'.",
                "create_environment.backend",
            )
        # A vector environment only draws frames, so the window is ours.
        has_window = render_mode == "human" and backend in VECTOR_BACKENDS
        mode = "rgb_array" if has_window else render_mode
        arguments = dict(env_kwargs or {}) | ({"render_mode": mode} if mode else {})
        others = max_episode_steps, arguments, gym_env_wrappers
        team = TeamSettings(agent_groups, global_state)
        if backend == "pettingzoo" and isinstance(env_name, str):
            env_name = Named(env_name)
        if make_tensors := tensor_factory(env_name, backend, *others, num_workers, team):
            from alf_like.environments._batches.tensor import TensorBatch  # It loads torch.

            batch = TensorBatch(make_tensors, size, seed, keys)
        elif backend in VECTOR_BACKENDS:
            env, limit = VECTOR_BACKENDS[backend](str(env_name), size, arguments, max_episode_steps)
            batch = VectorEnvironment(env, seed, keys, limit, has_window)
        else:
            make = EnvironmentFactory(env_name, *others, team)
            if num_workers := min(num_workers, size):
                batch = WorkerEnvironment(make, size, seed, keys, num_workers, step_timeout)
            else:
                batch = LocalEnvironment(make, range(size), seed, keys)
            batch._modules = make.modules
        if agent_groups is not None and not batch._interface.groups:
            batch.close()
            key = "create_environment.agent_groups"
            raise ConfigError(f"{name_of(env_name)} has no agents to group. Unset {key}.", key)
    batch._name, batch._whole_size = name_of(env_name), num_parallel_environments
    return batch


def _checked_backend(name: str, wrappers: Sequence[Any], num_workers: int) -> str:
    backend = name.lower()
    if backend not in _BACKENDS:
        raise ConfigError(
            f"create_environment.backend must be {' or '.join(map(repr, _BACKENDS))}, not {name!r}."
            + _suggest(name, _BACKENDS),
            "create_environment.backend",
        )
    if backend in VECTOR_BACKENDS and wrappers:
        raise ConfigError(
            f"the backend '{backend}' has no single environments to wrap. Remove "
            "create_environment.gym_env_wrappers, or use the backend 'gymnasium'.",
            "create_environment.gym_env_wrappers",
        )
    if backend in VECTOR_BACKENDS and num_workers:
        threads = " (its threads are 'num_threads' in env_kwargs)" if backend == "envpool" else ""
        raise ConfigError(
            f"the backend '{backend}' steps the whole batch in this process{threads}. Set "
            "create_environment.num_workers to 0, or use the backend 'gymnasium'.",
            "create_environment.num_workers",
        )
    return backend


@contextlib.contextmanager
def _blaming_this_scope() -> Iterator[None]:
    """A refusal of the evaluation environment points at its line, not at the training one's."""
    try:
        yield
    except ConfigError as error:
        if "eval" in gin_session.scope() and not isinstance(error, CannotRender):
            error.message = (
                f"for evaluation, {error.message} A binding that starts with 'eval/' applies to "
                "evaluation alone."
            )
            error.args = (error.message,)
        if error.parameter and "/" not in error.parameter:
            error.parameter = "/".join([*gin_session.scope(), error.parameter])
        raise
