"""From an id or a class, and its arguments, to an environment or an error that says why not."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration

from alf_like.core.errors import ConfigError, _missing_extra, _suggest
from alf_like.environments._agents.adapter import Adapter
from alf_like.environments._agents.pettingzoo import Named, adapted, is_pettingzoo
from alf_like.environments._agents.roster import TeamSettings
from alf_like.environments.tensor import TensorEnvironment

_ENV_NAME = "create_environment.env_name"
_EXTRAS = {
    "envpool": "envpool",
    "mujoco": "mujoco",
    "Box2D": "box2d",
    "pygame": "render",
    "ale_py": "atari",
    "cv2": "atari",
    "minatar": "minatar",
    "minigrid": "minigrid",
    "pettingzoo": "pettingzoo",
    "mpe2": "pettingzoo",
    "popgym": "popgym",
}
_ABOUT_ARGUMENTS = re.compile(
    r"unexpected keyword argument|missing \d+ required|multiple values for|takes no arguments"
)
_ABOUT_API = re.compile(  # As `gymnasium.make` words it.
    r"Gym is incompatible|The environment must (inherit|specify)|\w+ space does not inherit"
)
_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class CannotRender(ConfigError):
    """No binding is at fault."""


def missing_package(cause: Exception, parameter: str = _ENV_NAME) -> ConfigError:
    named = [package for package in _EXTRAS if package.lower() in str(cause).lower()]
    extra = next((_EXTRAS[name] for name in named if not importlib.util.find_spec(name)), None)
    if extra is None:
        return ConfigError(f"the environment needs a module that is missing: {cause}", parameter)
    return _missing_extra("the environment", extra, parameter)


def import_registrar(env_name: str) -> str:
    """Import the module that registers the environment, and return the bare id."""
    module, _, name = env_name.rpartition(":")
    is_atari = name.startswith("ALE/") or "NoFrameskip-v" in name
    if module.startswith(".") or "/" in module or module.endswith(".py"):
        raise ConfigError(
            f"'{module}' is not the name of a module. Write 'my_module:MyEnv-v0' for my_module.py.",
            _ENV_NAME,
        )
    try:
        if module or is_atari:
            importlib.import_module(module or "ale_py")
        if name.lower().startswith("minatar/"):
            importlib.import_module("alf_like.environments._minatar")
        if name.lower().startswith(("minigrid-", "babyai-")):
            importlib.import_module("minigrid")
    except ModuleNotFoundError as error:
        if error.name != module or module in _EXTRAS:
            raise missing_package(error) from None
        raise ConfigError(
            f"there is no module '{module}' on PYTHONPATH, in the working folder or beside the "
            "gin file.",
            _ENV_NAME,
        ) from None
    return name


def registered(env_name: str) -> registration.EnvSpec:
    name = import_registrar(env_name)
    has_atari = importlib.util.find_spec("ale_py") is not None
    if name not in gymnasium.registry and has_atari:
        importlib.import_module("ale_py")  # Nothing marks its older ids, such as 'Breakout-v4'.
    spec = gymnasium.registry.get(name)
    # Gymnasium keeps the ids of some removed environments, to raise an error from them.
    if spec is not None and not getattr(spec.entry_point, "__name__", "").startswith("_raise_"):
        return spec
    bare = name.rpartition("-v")[0] or name
    versions = [spec for id_, spec in gymnasium.registry.items() if id_.rpartition("-v")[0] == bare]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    if newest is not None and bare == name:
        return newest
    if spec is not None and spec is newest:
        return spec
    newest = gymnasium.registry.get(f"ALE/{name}", newest)
    advice = f" Did you mean '{newest.id}'?" if newest else _suggest(name, gymnasium.registry)
    if re.search(r"_v\d+$|parallel_env$|^\w+(\.\w+)+$", name):
        advice = " For PettingZoo, set create_environment.backend = 'pettingzoo'."
    advice = advice or " For one of your own, write 'my_module:MyEnv-v0'."
    if not has_atari and not versions and name.endswith(("-v0", "-v4")):
        advice += f" If it is an Atari game, {_missing_extra('it', 'atari')}"
    raise ConfigError(f"unknown environment '{name}'.{advice}", _ENV_NAME)


def name_of(env: str | Callable[..., Any]) -> str:
    function = getattr(env, "func", env)
    return env if isinstance(env, str) else getattr(function, "__name__", type(function).__name__)


class EnvironmentFactory:
    """Makes one environment, here or in a worker. `modules` is what that is known to import."""

    def __init__(
        self,
        env_name: str | Callable[..., Any],
        limit: int | None,
        arguments: dict[str, Any],
        wrappers: Sequence[Any],
        team: TeamSettings | None = None,
    ) -> None:
        self.team = team or TeamSettings()
        self.env_name, self.arguments, self.wrappers = env_name, arguments, tuple(wrappers)
        self.max_episode_steps = -1 if limit == 0 else limit
        if callable(env_name):
            self.spec = registration.EnvSpec(re.sub(r"\W", "", name_of(env_name)), env_name)
        else:
            self.spec = registered(env_name)
        if self.spec.entry_point is None:
            raise ConfigError(
                f"{self.spec.id} has only a `vector_entry_point`. Use create_environment.backend = "
                "'native'.",
                "create_environment.backend",
            )
        paths = (name for name in (env_name, self.spec.entry_point) if isinstance(name, str))
        self.modules = [path.partition(":")[0] for path in paths if ":" in path]
        self.modules += [env_name.module] if isinstance(env_name, Named) else []

    def _from_function(self, function: Callable[..., Any]) -> Any:
        """Not through `gymnasium.make`, which would hide the `spec` of one that it has made."""
        env, name = function(**self.arguments), name_of(function)
        if isinstance(env, TensorEnvironment):
            key = "create_environment.backend"
            raise ConfigError(f"{name} returned a tensor environment. Set {key} = 'tensor'.", key)
        if not isinstance(env, gymnasium.Env) and not is_pettingzoo(env):
            raise ConfigError(
                f"{name} returned a {type(env).__name__}. It must return one gymnasium.Env, or one "
                "of PettingZoo's. Set num_parallel_environments to train on several.",
                _ENV_NAME,
            )
        if _made.get(id(env.unwrapped)) is env.unwrapped:
            raise ConfigError(
                f"{name} returns the same environment each time, but a run needs several. Make it "
                "inside the function, as in `lambda: MyEnv(size=5)`.",
                _ENV_NAME,
            )
        _made[id(env.unwrapped)] = env.unwrapped
        if is_pettingzoo(env):
            env = adapted(functools.reduce(_wrapped, self.wrappers, env), self.team)
        limit = self.max_episode_steps
        own = env.spec and env.spec.max_episode_steps
        if limit and own and not 0 < limit <= own:
            raise ConfigError(
                f"the environment from {name} ends after {own} steps by itself. Set its time limit "
                "where you make it.",
                "create_environment.max_episode_steps",
            )
        if env.unwrapped.spec is None:  # `TimeLimit` shows its limit there.
            env.unwrapped.spec = registration.EnvSpec(self.spec.id)
        return gymnasium.wrappers.TimeLimit(env, limit) if limit and limit > 0 else env

    def __call__(self) -> Any:
        with explaining_refusal(self.spec.id, self.spec.entry_point, self.arguments):
            if callable(self.env_name):
                env = self._from_function(self.env_name)
            else:
                import_registrar(self.env_name)
                env = gymnasium.make(self.spec, self.max_episode_steps, **self.arguments)
        for wrapper in () if isinstance(env.unwrapped, Adapter) else self.wrappers:
            env = _wrapped(env, wrapper)
        if "minigrid.core.mission" in sys.modules:
            return importlib.import_module("alf_like.environments.minigrid").for_a_network(env)
        return env


@contextlib.contextmanager
def explaining_refusal(name: str, entry_point: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Turns what a constructor raises about its packages or its arguments into a `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except (ImportError, gymnasium.error.DependencyNotInstalled) as missing:
        raise missing_package(missing) from None
    except Exception as raised:
        if _ABOUT_API.match(str(raised)):
            raise ConfigError(
                f"{name} is no Gymnasium environment: {str(raised).partition('. ')[0]}. Derive it "
                "from gymnasium.Env, not from the old Gym's, and set its observation_space and "
                "action_space from gymnasium.spaces.",
                _ENV_NAME,
            ) from None
        # Gymnasium fails to rebuild the exception that gin makes for a configurable class.
        error = (raised.__context__ or raised) if "ExceptionProxy" in str(raised) else raised
        # A fault in the user's own constructor needs its traceback.
        is_stock = str(entry_point).startswith(("gymnasium.", "ale_py.", "envpool."))
        if not (_is_about_arguments(error) or (is_stock and arguments)):
            raise
        cause = str(error).partition(" was raised from")[0].partition("\n  In call")[0].rstrip(".")
        is_for_drawing = "render_mode" in cause or list(arguments) == ["render_mode"]
        if is_for_drawing and "argument" in cause:
            raise CannotRender(
                f"{name} cannot render: {cause}. Give it a `render_mode` argument and a `render` "
                "method, or play without showing it."
            ) from None
        if "incompatible constructor arguments" in cause:  # Pages of C++ types follow.
            cause = f"a value in {arguments} has the wrong type"
        if not isinstance(error, TypeError):
            cause = f"{type(error).__name__}: {cause}"
        raise ConfigError(
            f"{name} cannot be built with create_environment.env_kwargs: {cause}.",
            "create_environment.env_kwargs",
        ) from None


def _is_about_arguments(error: BaseException) -> bool:
    return isinstance(error, TypeError) and bool(_ABOUT_ARGUMENTS.search(str(error)))


def _wrapped(env: Any, wrapper: Callable[..., Any]) -> Any:
    name, parameter = getattr(wrapper, "__name__", wrapper), "create_environment.gym_env_wrappers"
    try:
        result = wrapper(env)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_package(error, parameter) from None
    except TypeError as error:
        if not _is_about_arguments(error):
            raise
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"the wrapper {name} cannot be called with just the environment: {cause}.", parameter
        ) from None
    if not (is_pettingzoo(result) if is_pettingzoo(env) else isinstance(result, gymnasium.Env)):
        raise ConfigError(
            f"the wrapper {name} returned {result!r}. It must return an environment.", parameter
        )
    return result
