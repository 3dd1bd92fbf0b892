"""Finds the tensor environment that `env_name` stands for: a user's own, or an id's twin."""

import contextlib
import functools
import importlib
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from alf_like._config import gin_session
from alf_like.core import _rules
from alf_like.core.errors import ConfigError, _suggest
from alf_like.environments._agents.roster import TeamSettings
from alf_like.environments._factory import (
    CannotRender,
    EnvironmentFactory,
    explaining_refusal,
    import_registrar,
    name_of,
    registered,
)
from alf_like.environments._twins import TWINS, twin_of
from alf_like.environments.tensor import TensorEnvironment

Make = Callable[[], TensorEnvironment]
_BACKEND, _ENV_NAME = "create_environment.backend", "create_environment.env_name"


def tensor_factory(
    env_name: str | Callable[..., Any],
    backend: str,
    limit: int | None,
    arguments: dict[str, Any],
    wrappers: Sequence[Any],
    num_workers: int,
    team: TeamSettings,
) -> Make | None:
    """None where the batch is to be of Gymnasium's environments."""
    settings = {"gym_env_wrappers": wrappers, "num_workers": num_workers}
    obstacle = next((f"create_environment.{name}" for name in settings if settings[name]), None)
    own = _own(env_name, is_sure=backend == "tensor")
    if own is None and (backend not in ("tensor", "auto") or callable(env_name)):
        return None
    if obstacle and (own or backend == "tensor"):
        way_out = "" if own else ", or use the backend 'gymnasium'"
        raise ConfigError(
            f"a tensor environment steps its whole batch in torch, and cannot take {obstacle}. "
            f"Unset that{way_out}.",
            obstacle,
        )
    if own is not None:
        return functools.partial(_built, own, limit, arguments, team)
    spec = registered(str(env_name))
    has_twin = spec.entry_point in TWINS and not spec.additional_wrappers
    if backend == "tensor" and not has_twin:
        ids = [id_ for id_, each in gymnasium.registry.items() if each.entry_point in TWINS]
        raise ConfigError(
            f"{spec.id} has no tensor twin. These have one: {', '.join(ids)}. Use the backend "
            "'auto' or 'gymnasium', or write an alf_like.TensorEnvironment.",
            _BACKEND,
        )
    is_watched = "eval" in gin_session.scope() or arguments.get("render_mode")
    if is_watched or (backend == "auto" and (obstacle or not has_twin or _keeps_to_gymnasium())):
        return None
    original = EnvironmentFactory(env_name, limit, arguments, ())

    def make() -> TensorEnvironment:
        with contextlib.closing(original()) as env:
            return twin_of(str(spec.entry_point), env)

    return make


def _keeps_to_gymnasium() -> bool:
    """A twin has only some of its original's attributes, and earlier runs began without twins."""
    bindings = gin_session.current_configuration().bindings
    has_attributes = any(b.key == "TrainerConfig.env_attributes" and b.value for b in bindings)
    return has_attributes or _rules.version() < 4


def _own(env_name: str | Callable[..., Any], is_sure: bool) -> Callable[..., Any] | None:
    """What makes a user's tensor environment. Of a function, only the backend can say so."""
    found: Any = env_name
    if isinstance(env_name, str):
        module, _, name = env_name.rpartition(":")
        if not module or import_registrar(env_name) in gymnasium.registry:
            return None
        members = vars(importlib.import_module(module))
        tensors = [key for key, member in members.items() if _is_tensor_class(member)]
        if name not in members and (advice := _suggest(name, tensors)):
            raise ConfigError(f"the module '{module}' has no '{name}'.{advice}", _ENV_NAME)
        found = members.get(name)
    is_tensor = _is_tensor_class(getattr(found, "func", found))
    return found if is_tensor or (is_sure and callable(found)) else None


def _is_tensor_class(kind: object) -> bool:
    return inspect.isclass(kind) and issubclass(kind, TensorEnvironment)


def _built(
    make: Callable[..., Any], limit: int | None, arguments: dict[str, Any], team: TeamSettings
) -> Any:
    name = name_of(make)
    if arguments.get("render_mode"):
        raise CannotRender(
            f"{name} is a tensor environment, which draws no picture. Play without showing it."
        )
    with explaining_refusal(name, make, arguments):
        env = make(**arguments)
    if not isinstance(env, TensorEnvironment):
        raise ConfigError(
            f"the backend 'tensor' needs an alf_like.TensorEnvironment, and {name} gave a "
            f"{type(env).__name__}. Use the backend 'gymnasium'.",
            _BACKEND,
        )
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gymnasium.Space):
            raise ConfigError(f"{name} needs an `{space}` from gymnasium.spaces.", _ENV_NAME)
    steps = env.max_episode_steps if limit is None else limit or None
    if steps is not None and not (isinstance(steps, numbers.Integral) and steps > 0):
        raise ConfigError(
            f"{name}.max_episode_steps must be a whole number above 0, or None, not {steps!r}.",
            _ENV_NAME,
        )
    env.max_episode_steps = steps and int(steps)
    if env.possible_agents is None:
        return env
    from alf_like.environments._agents.tensor import TensorTeam  # It loads torch.

    return TensorTeam(env, team)
